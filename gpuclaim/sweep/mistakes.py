"""Warns of things in a sweep's definition that are allowed, but seldom meant."""

import contextlib
import logging
import os
import re
from collections import Counter
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Any

from gpuclaim.base.text import suggestion
from gpuclaim.sweep.folder import SweepFolder
from gpuclaim.sweep.grid import Grid, Value, items_of, looks_like_option

_OPTIONS_WITH_LISTS = ("command", "setup", "directives", "include", "exclude")
_ONLY_ON_THE_COMMAND_LINE = ("dry_run", "pe", "directive")


def warn_of_grid(grid: Grid) -> None:
    _warn_of_placeholders(grid)
    for name, values, _ in grid.parameters:
        ((value, times),) = Counter(map(_meaning, values)).most_common(1)
        if times > 1:
            _warn(f"{name}: the value {str(value)!r} is repeated, so its trials run {times} times")
        texts = (text for each in values for text in items_of(each))
        if torn := next(filter(_looks_torn, texts), None):
            _warn(f"{name}: {torn!r} has an odd bracket or an outer space; is a comma astray?")
        if grid.appended.get(name) is False and (odd := list(filter(_is_odd_to_append, values))):
            _warn(f"{name}: {odd[0]!r} is added after --{name}; to pass it alone, write {{{name}}}")


def warn_of_extension(folder: SweepFolder, added: Grid) -> None:
    if not os.path.exists(f"{folder.path}/sweep.json"):
        _warn(f"{folder.path} has no sweep to extend, so this is a new one")
        return
    stored = folder.trials()
    for name, values, _ in added.parameters:
        known = [value for each in stored.parameters_named(name) for value in each.values]
        spellings, meanings = set(map(str, known)), {_meaning(value): value for value in known}
        for value in (v for v in values if str(v) not in spellings and _meaning(v) in meanings):
            _warn(f"{name}: {value} counts as new, although there is {meanings[_meaning(value)]}")


def warn_of_file(path: str, parameters: Mapping[str, Any], options: Collection[str]) -> None:
    """Warns of options that TOML has made parameters, since they stand below [parameters]."""
    for name, value in parameters.items():
        key = name.replace("-", "_")
        is_like_option = not isinstance(value, list) or key in _OPTIONS_WITH_LISTS
        is_known = key in options or key in _ONLY_ON_THE_COMMAND_LINE
        if is_known and is_like_option and not isinstance(value, dict):
            _warn(
                f"{path}: {name} stands below [parameters], so it is passed to the command. "
                f"If you mean the option, move it up. If not, write {name} = {{ values = ... }}"
            )


def _warn_of_placeholders(grid: Grid) -> None:
    pattern = r"(?<![$%])(\{ *([A-Za-z_][\w.-]*) *(?:[:!][^{}]*)?\})"
    written = dict(found for word in grid.command for found in re.findall(pattern, word))
    for text, name in written.items():
        is_plain, is_known = text == f"{{{name}}}", name in grid.placeholders
        if is_plain and not is_known:
            hint = suggestion(name, grid.placeholders)
            _warn(f"{text} names no parameter, and stays as it is{hint}")
        elif is_known and not is_plain:
            _warn(f"{text} stays as it is; only {{{name}}} is filled in")


def _looks_torn(text: str) -> bool:
    """Whether the text may be a piece of a value that was split at a comma."""
    is_unbalanced = any(text.count(pair[0]) != text.count(pair[1]) for pair in ("()", "[]", "{}"))
    return is_unbalanced or text != text.strip()


def _is_odd_to_append(value: Value) -> bool:
    if isinstance(value, str):
        return value.startswith("--")
    return not value or any(map(looks_like_option, value))


def _warn(message: str) -> None:
    logging.getLogger("gpuclaim").warning("gpuclaim: %s", message)


def _meaning(value: Value) -> object:
    """Returns the value so that 0.001 and 1e-3 are equal."""
    if not isinstance(value, str):
        return tuple(value)
    with contextlib.suppress(ArithmeticError):
        if (number := Decimal(value)).is_finite():
            return number
    return value
