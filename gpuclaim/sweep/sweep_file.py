"""Reads a sweep's TOML file."""

import re
import shlex
from collections.abc import Collection, Mapping
from typing import Any

import tomlkit
import tomlkit.exceptions

from gpuclaim.base import toml
from gpuclaim.base.errors import ConfigError
from gpuclaim.base.text import suggestion
from gpuclaim.sweep import shells
from gpuclaim.sweep.mistakes import DoubtfulCommand, DoubtfulParameter
from gpuclaim.sweep.parameters import RANGE

_OPTIONS_WITH_LISTS = ("command", "setup", "directive", "directives", "include", "exclude")
_ONLY_ON_THE_COMMAND_LINE = ("dry_run", "pe", "directive")
_SEVERAL_VALUES = r"[^\s,\[({]+(,[^\s,]+)+|[-+.0-9eE]+([,; ]+[-+.0-9eE]+)+"


class Literal(str):
    """A number, a date, true or false, as it was typed."""

    pythons_spelling: str
    """Such as 3.1 for 3.10. Folders of versions 1 and 2 have that."""


def load(path: str, keys: Collection[str]) -> dict[str, Any]:
    """Returns the file's keys, each of which must be among those given."""
    document = toml.load(path, _parse)
    given = {"parameters": {}, **tomlkit.item(document).unwrap()}
    for key in given:
        if key not in keys:
            raise ConfigError(f"{path}: unknown key {key!r}{suggestion(key, keys)}")
    if not isinstance(given["parameters"], dict):
        raise ConfigError(f"{path}: parameters: it must be a table, such as [parameters]")
    if isinstance(given.get("time"), int | float):
        raise ConfigError(f'{path}: time: {given["time"]} needs a unit, as in "30m" or "2h"')
    if "command" in given:
        given["command"] = _command(path, _as_typed(document["command"]))
    for name in given["parameters"]:
        values = _as_typed(document["parameters"][name])
        doubt = _doubt(name, values, [*keys, *_ONLY_ON_THE_COMMAND_LINE])
        given["parameters"][name] = (
            DoubtfulParameter(values, f"{name}: in {path}, {doubt}") if doubt else values
        )
    return given


def _parse(text: str) -> Any:
    try:
        return tomlkit.parse(text)
    except tomlkit.exceptions.TOMLKitError as error:
        raise ValueError(error) from None


def _as_typed(item: Any) -> Any:
    """Returns a TOML value with nothing but text in its lists and tables."""
    if isinstance(item, Mapping):
        return {key: _as_typed(item[key]) for key in item}
    if isinstance(item, list):
        return list(map(_as_typed, item))
    item = tomlkit.item(item)
    if isinstance(value := item.unwrap(), str):
        return value
    literal = Literal(item.as_string())
    literal.pythons_spelling = str(value)
    return literal


def _command(path: str, command: Any) -> Any:
    """Splits a command that is one string into words, as a shell would."""
    if not isinstance(command, str):
        return command
    try:
        words = shlex.split(command.replace("\\\n", ""))
    except ValueError as error:
        raise ConfigError(f"{path}: command: {error}") from None
    if syntax := shells.syntax_in_line(command):
        return DoubtfulCommand(
            words,
            f"{path}: command: no shell runs it, so {syntax!r} would be passed on as text; "
            """for a shell, write command = ["sh", "-c", "..."], and for text, use 'quotes'""",
        )
    return words


def _doubt(name: str, values: object, options: Collection[str]) -> str | None:
    """Says how a parameter may have been meant otherwise."""
    key = name.replace("-", "_")
    if key in options and isinstance(values, str | list if key in _OPTIONS_WITH_LISTS else str):
        return (
            "it stands below [parameters], so it would be passed to the command; "
            f"if you mean the option, move it up, and if not, write {name} = {{ values = [...] }}"
        )
    if not isinstance(values, str) or isinstance(values, Literal):
        return None
    if re.fullmatch(RANGE, values):
        meant = f"for a range, write {name} = {{ loguniform = [1e-5, 1e-2] }} or the like"
    elif re.fullmatch(_SEVERAL_VALUES, values):
        meant = f"for several, write {name} = [A, B]"
    else:
        return None
    return f"{values!r} is one value; {meant}, and for this one, put it in [brackets]"
