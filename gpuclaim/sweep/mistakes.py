"""Refuses trials that would not do what was meant. Each refusal says how to mean it.

Only new trials are checked, so a folder that exists can always be resumed.
"""

import contextlib
import os
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from typing import Any

from gpuclaim.base.errors import RequestError
from gpuclaim.base.text import suggestion
from gpuclaim.sweep import shells
from gpuclaim.sweep.grid import Grid, Parameter, looks_like_option
from gpuclaim.sweep.placeholders import Value, items_of
from gpuclaim.sweep.trials import Trials

_LIKE_A_PLACEHOLDER = r"(?<![$%])(\{ *([A-Za-z_][\w.-]*) *([:!][^{}\0]*)?\})"
_NUMBER_FORMAT = r"(?::[0-9.]*[defg%])?"
_HOME = r"^~$|(?:^|(?<=[=,]))~[\w.-]*/"
_LIKE_A_VERSION = r"[1-9][0-9]*\.[1-9][0-9]*0"


class DoubtfulCommand(list[str]):
    """A command that was written in a way which is refused."""

    def __init__(self, words: Iterable[str], objection: str) -> None:
        super().__init__(words)
        self.objection = objection


class DoubtfulParameter(dict[str, Any]):
    """A parameter that was written in a way which is refused."""

    def __init__(self, values: object, objection: str) -> None:
        super().__init__(values=values)
        self.objection = objection


def refuse(
    grid: Grid, as_written: Iterable[object], earlier: Trials | None, home: str, workdir: str
) -> None:
    """Raises RequestError for the first mistake.

    `as_written` has the command and the parameters before they were read. The command of an
    extension is that of the `earlier` trials, and has to stay as it is. `home` will hold the
    trials' folders.
    """
    for each in as_written:
        is_fixed = earlier and isinstance(each, DoubtfulCommand)
        if isinstance(each, DoubtfulCommand | DoubtfulParameter) and not is_fixed:
            raise RequestError(each.objection)
    if not earlier:
        _check_placeholders(grid)
        _check_words(grid.command)
    for parameter in grid.parameters:
        _check_values(parameter, grid)
        _check_repeats(parameter, earlier.parameters_named(parameter.name) if earlier else [])
    shells.check_parameters_arrive(grid, home, workdir)


def _check_placeholders(grid: Grid) -> None:
    known = grid.placeholders.names
    for word in map(grid.placeholders.removed_from, grid.command):
        for text, name, form in re.findall(_LIKE_A_PLACEHOLDER, word):
            escape = f"to pass the braces on, write {{{text}}}"
            if name in known:
                raise RequestError(f"command: {text} is not filled in, only {{{name}}}", escape)
            if " " not in text and re.fullmatch(_NUMBER_FORMAT, form):
                hint = suggestion(name, known)
                raise RequestError(f"command: {text} names no parameter; {escape}{hint}")


def _check_words(command: Sequence[str]) -> None:
    for word in shells.outside_shell_lines(command):
        if _has_home(word):
            raise _not_expanded("command", word)
        if shells.is_operator(word) or shells.has_variable(word):
            raise RequestError(
                f"command: no shell runs it, so {word!r} would be passed on as text",
                "for a shell, write sh -c '...', and for text, give it as a parameter's [value]",
            )


def _has_home(text: str) -> bool:
    """Hydra's ~trainer/logger names no user, and so no home."""
    return any(os.path.expanduser(home) != home for home in re.findall(_HOME, text))


def _not_expanded(subject: str, text: str) -> RequestError:
    return RequestError(
        f"{subject}: the ~ in {text!r} has not been expanded, and no shell will do so",
        "write the whole path, or ./~ for a folder of that name",
    )


def _check_values(parameter: Parameter, grid: Grid) -> None:
    name, values = parameter.name, parameter.values
    if values == [[]]:
        raise RequestError(f"{name}: it has nothing to try but []", "give a value, or leave it out")
    for value in values:
        if home := next((text for text in items_of(value) if _has_home(text)), None):
            raise _not_expanded(name, home)
        if isinstance(value, str) and not value.strip():
            raise RequestError(
                f"{name}: it has an empty value",
                'write [] for no argument, or in a file [""] for an empty one',
            )
        if isinstance(value, str) and shells.has_variable(value):
            raise RequestError(
                f"{name}: the variable in {value!r} has not been expanded",
                f"write its value, or [{value}] to pass it on as it is",
            )
        if grid.appended.get(name) is False and _is_odd_to_append(value):
            raise RequestError(
                f"{name}: {value!r} would be added after --{name}",
                f"in the command, write {{{name}}} to pass it alone, or --{name} {{{name}}}",
            )


def _is_odd_to_append(value: Value) -> bool:
    if isinstance(value, str):
        return value.startswith("--")
    return not value or any(map(looks_like_option, value))


def _check_repeats(parameter: Parameter, earlier: Sequence[Parameter]) -> None:
    """An extension may give earlier values again, as long as it spells them as before."""
    known = {_meaning(value): value for each in earlier for value in each.values}
    spellings = {str(value) for each in earlier for value in each.values}
    for value in (value for value in parameter.values if str(value) not in spellings):
        if (twin := known.get(_meaning(value))) == value:
            raise RequestError(
                f"{parameter.name}: the value {value!r} is repeated",
                "to run each trial more than once, use --repeats",
            )
        if twin is not None:
            raise RequestError(
                f"{parameter.name}: {value} repeats {twin}",
                f"if the program tells them apart, write [{value}]",
            )
        known[_meaning(value)] = value


def _meaning(value: Value) -> object:
    """Returns the value so that 0.001 and 1e-3 are equal, but not the versions 3.1 and 3.10."""
    if not isinstance(value, str):
        return tuple(value)
    with contextlib.suppress(ArithmeticError):
        if (number := Decimal(value)).is_finite() and not re.fullmatch(_LIKE_A_VERSION, value):
            return number
    return value
