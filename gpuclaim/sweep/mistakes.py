"""Warns of things in a sweep's definition that are allowed, but seldom meant."""

import contextlib
import logging
import re
from collections import Counter
from collections.abc import Collection, Mapping
from decimal import Decimal
from typing import Any

from gpuclaim.base.text import suggestion
from gpuclaim.sweep.grid import Grid, Value

log = logging.getLogger("gpuclaim")

_OPTIONS_WITH_LISTS = ("command", "setup", "directives")


def warn_of_grid(grid: Grid) -> None:
    written = (re.findall(r"(?<![$%])\{([A-Za-z_][\w.-]*)\}", word) for word in grid.command)
    for name in dict.fromkeys(name for names in written for name in names):
        if name not in grid.placeholders:
            message = "gpuclaim: {%s} names no parameter, and stays as it is%s"
            log.warning(message, name, suggestion(name, grid.placeholders))
    for name, values, _ in grid.parameters:
        ((value, times),) = Counter(map(_meaning, values)).most_common(1)
        if times > 1:
            message = "gpuclaim: %s: the value %r is repeated, so its trials run %d times"
            log.warning(message, name, str(value), times)


def warn_of_file(path: str, parameters: Mapping[str, Any], options: Collection[str]) -> None:
    """Warns of options that TOML has made parameters, since they stand below [parameters]."""
    for name, value in parameters.items():
        is_like_option = not isinstance(value, list) or name in _OPTIONS_WITH_LISTS
        if name in options and is_like_option and not isinstance(value, dict):
            log.warning(
                "gpuclaim: %s: %s stands below [parameters], so it is passed to the command. "
                "If you mean the option, move it up. If not, write %s = { values = ... }",
                *(path, name, name),
            )


def _meaning(value: Value) -> object:
    """Returns the value so that 0.001 and 1e-3 are equal."""
    if not isinstance(value, str):
        return tuple(value)
    with contextlib.suppress(ArithmeticError):
        if (number := Decimal(value)).is_finite():
            return number
    return value
