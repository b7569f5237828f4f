"""Grid Engine's configuration, through qconf."""

import re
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

    @property
    def counted_per(self) -> str | None:
        """Returns "job", "slot" or "host", or None if it is not consumable."""
        return {"JOB": "job", "YES": "slot", "HOST": "host"}.get(self.consumable)


def is_denied() -> bool:
    """Whether this is no admin host. Grid Engine 8.1.9 then lets qconf show nothing at all."""
    done = commands.run(["qconf", "-sh"])
    return bool(done.returncode) and "admin host" in done.stdout + done.stderr


def lines(*arguments: str) -> list[str]:
    """Returns qconf's lines without comments, and with those that it folded joined again."""
    first, *rest = commands.output("qconf", *arguments).split("\\\n")
    unfolded = "".join([first, *(part.lstrip() for part in rest)])
    return [line for line in unfolded.splitlines() if line.strip() and not line.startswith("#")]


def show(*arguments: str) -> dict[str, str]:
    """Returns the settings of one object, such as `show("-sq", "all.q")`."""
    return _settings(lines(*arguments))


def show_instances(pattern: str) -> dict[tuple[str, str], dict[str, str]]:
    """Returns the settings of each matching queue instance, by its queue and host."""
    texts = re.split(r"(?m)^(?=qname\s)", "\n".join(lines("-sq", pattern)))
    shown = (_settings(text.splitlines()) for text in texts if text)
    return {(each["qname"], each["hostname"]): each for each in shown}


def _settings(shown: list[str]) -> dict[str, str]:
    pairs = (line.split(None, 1) for line in shown)
    return {pair[0]: pair[1].strip() for pair in pairs if len(pair) == 2}


def complexes() -> dict[str, Complex]:
    rows = (line.split()[: len(Complex._fields)] for line in lines("-sc"))
    return {row[0]: Complex(*row) for row in rows if len(row) == len(Complex._fields)}


def find_complex(name: str) -> Complex | None:
    """Returns the complex that has this name or this shortcut."""
    return next((each for each in complexes().values() if name in (each.name, each.shortcut)), None)
