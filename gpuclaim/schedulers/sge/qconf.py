"""Grid Engine's configuration, through qconf."""

import re
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from gpuclaim.base import commands
from gpuclaim.base.errors import SchedulerError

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
    """Returns qconf's lines without comments. Where nothing is defined, there are none."""
    return [line for line in _unfolded(*arguments) if not line.startswith("#")]


def show(*arguments: str) -> dict[str, str]:
    """Returns the settings of one object, such as `show("-sq", "all.q")`."""
    return _settings(lines(*arguments))


def show_each(first_key: str, *arguments: str) -> dict[str, dict[str, str]]:
    """Returns the settings of several objects, by name. Each begins with `first_key` and that."""
    texts = re.split(rf"(?m)^(?={first_key}\s)", "\n".join(lines(*arguments)))
    shown = (_settings(text.splitlines()) for text in texts if text)
    return {each[first_key]: each for each in shown}


def configurations() -> dict[str, dict[str, str]]:
    """Returns the "global" configuration, and that of each host which has its own."""
    shown = _unfolded("-sconf", ",".join(["global", *lines("-sconfl")]))
    _, *parts = re.split(r"(?m)^#(\S+):$", "\n".join(shown))
    texts = dict(zip(parts[::2], parts[1::2], strict=True))
    return {host: _settings(text.splitlines()) for host, text in texts.items()}


def load(
    option: str, shown: Iterable[str], name: str = "object", arguments: Iterable[str] = ()
) -> None:
    """Gives the lines to an option that reads a file. -Mconf takes its `name` for the host's."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_text("".join(f"{line}\n" for line in shown))
        commands.output("qconf", option, f"{folder}/{name}", *arguments)


def unless_none(value: str | None) -> str | None:
    """Turns Grid Engine's NONE into None."""
    return None if value is None or value.lower() == "none" else value


def pairs(text: str | None) -> dict[str, str]:
    """Reads a list of NAME=VALUE."""
    return dict(re.findall(r"([^\s,=]+)=([^\s,]+)", text or ""))


def pairs_text(*settings: dict[str, str]) -> str:
    """Writes a list of NAME=VALUE. Later settings outrank earlier ones."""
    merged = {name: value for each in settings for name, value in each.items()}
    return ",".join(f"{name}={value}" for name, value in merged.items())


def _unfolded(*arguments: str) -> list[str]:
    try:
        shown = commands.output("qconf", *arguments)
    except SchedulerError as error:
        if re.search(r"(?i)failed: no .*(defined|matches the phrase|found)", str(error)):
            return []
        if "cell directory" in str(error):
            raise SchedulerError(str(error), "source your cell's settings.sh") from None
        raise
    # Where qconf folds a long list, it adds a space after the comma.
    unfolded = re.sub(r"(?:(?<=,) )?\\\n\s*", "", shown)
    return [line for line in unfolded.splitlines() if line.strip()]


def _settings(shown: list[str]) -> dict[str, str]:
    pairs = (line.split(None, 1) for line in shown)
    return {pair[0]: pair[1].strip() for pair in pairs if len(pair) == 2}


def complexes(rows: Iterable[str] | None = None) -> dict[str, Complex]:
    """Returns the cell's complexes by name, or those in these rows of `qconf -sc`."""
    width = len(Complex._fields)  # Newer flavours have more columns.
    split = (row.split()[:width] for row in (lines("-sc") if rows is None else rows))
    return {row[0]: Complex(*row) for row in split if len(row) == width}
