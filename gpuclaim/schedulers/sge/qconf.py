"""Grid Engine's configuration, through qconf."""

from typing import NamedTuple

from gpuclaim.base import commands

CONSUMABLE = {"job": "JOB", "slot": "YES"}


class Complex(NamedTuple):
    """A row of `qconf -sc`."""

    name: str
    shortcut: str
    type: str
    relation: str
    requestable: str
    consumable: str
    """NO, YES (per slot), JOB or HOST."""
    default: str
    urgency: str


def lines(*arguments: str) -> list[str]:
    """Returns qconf's lines without comments, and with those that it folded joined again."""
    first, *rest = commands.output("qconf", *arguments).split("\\\n")
    unfolded = "".join([first, *(part.lstrip() for part in rest)])
    return [line for line in unfolded.splitlines() if line.strip() and not line.startswith("#")]


def show(*arguments: str) -> dict[str, str]:
    """Returns the settings of one object, such as `show("-sq", "all.q")`."""
    pairs = (line.split(None, 1) for line in lines(*arguments))
    return {pair[0]: pair[1].strip() for pair in pairs if len(pair) == 2}


def complexes() -> dict[str, Complex]:
    rows = (line.split()[: len(Complex._fields)] for line in lines("-sc"))
    return {row[0]: Complex(*row) for row in rows if len(row) == len(Complex._fields)}
