"""Reads the #$ lines of a script, and the defaults that the site and the user have for them."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from gpuclaim.base.units import parse_duration, parse_size
from gpuclaim.config import Config
from gpuclaim.schedulers.directives import Directive, lines_of, number
from gpuclaim.schedulers.sge import cell, resources

_TOPICS = {"-N": "name", "-hold_jid": "after", "-t": "array", "-wd": "chdir"}
_IN_PATHS = {
    "$JOB_ID": "{job}",
    "$TASK_ID": "{task}",
    "$JOB_NAME": "{name}",
    "$USER": "{user}",
    "$HOME": "~",
}


def read(script: str, site: Config) -> list[Directive]:
    """Returns the script's directives on what `submit` has options for."""
    return _read(lines_of(script, "#$"), site)


def defaults(site: Config) -> list[Directive]:
    """Returns those in the files that qsub reads first."""
    lines = []
    for path in (f"{cell.common_folder()}/sge_request", "~/.sge_request", ".sge_request"):
        with contextlib.suppress(OSError):
            lines += lines_of(Path(os.path.expanduser(path)).read_text(errors="replace"), "")
    return _read(lines, site)


def _read(lines: list[list[str]], site: Config) -> list[Directive]:
    found: list[Directive] = []
    for words in lines:
        is_hard = True  # -soft holds to the end of its line.
        for place, option in enumerate(words):
            value, second = [*words[place + 1 : place + 3], "", ""][:2]
            text = f"{option} {value}"
            if option in ("-hard", "-soft"):
                is_hard = option == "-hard"
            elif option == "-clear":
                found += [each._replace(value=None, text=option) for each in found]
            elif option == "-l" and is_hard:
                found += (each for entry in value.split(",") for each in _resource(entry, site))
            elif option == "-q" and is_hard:
                found.append(Directive("queue", value, value, text))  # Queues add up.
            elif option == "-pe":
                shape, text = (value, number(second)), f"{text} {second}"
                found += (Directive(topic, option, shape, text) for topic in ("cpus", "nodes"))
            elif option == "-o":
                path = re.sub(r"\$[A-Z_]*[A-Z]", lambda v: _IN_PATHS.get(v[0], v[0]), value)
                found.append(Directive("log", option, path, text))
            elif option in _TOPICS:
                found.append(Directive(_TOPICS[option], option, value, text))
    return found


def _resource(entry: str, site: Config) -> Iterator[Directive]:
    (name, _, value), text = entry.partition("="), f"-l {entry}"
    if resources.consumable(name, site):
        yield Directive("gpus", name, number(value) if name == site.complex else entry, text)
    elif name in resources.ATTRIBUTES:
        yield Directive("kind", name, value, text)
    elif name == "h_rt":
        yield Directive("time", name, _seconds(value), text)
    elif name in ("mem_free", "mf"):
        yield Directive("memory", "mem_free", _bytes(value), text)
    elif name in ("qname", "q"):
        yield Directive("queue", "qname", value, text)


def _seconds(text: str) -> float | None:
    with contextlib.suppress(ValueError):
        return parse_duration(text)
    return None


def _bytes(text: str) -> object:
    with contextlib.suppress(ValueError):
        return parse_size(text)
    return text
