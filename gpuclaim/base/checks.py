"""Checks of arguments and settings. Each raises ValueError, which `checked` gives a name."""

import operator
import os
import re
import shutil
from collections.abc import Callable, Collection, Iterable
from typing import Any, TypeVar

from gpuclaim.base.errors import RequestError
from gpuclaim.base.text import suggestion

T = TypeVar("T")


def checked(name: str, parser: Callable[[Any], T], value: object) -> T:
    """Returns the parsed value, or raises a RequestError that starts with its name."""
    try:
        return parser(value)
    except (TypeError, ValueError) as error:
        raise RequestError(f"{name}: {error}") from None


def optional(name: str, parser: Callable[[Any], T], value: object) -> T | None:
    """Does what `checked` does, but lets None through."""
    return None if value is None else checked(name, parser, value)


def refuse_unknown(given: Iterable[str], known: Collection[str]) -> None:
    """Raises RequestError for the first of the given options that is not known."""
    for key in given:
        if key not in known:
            raise RequestError(f"unknown option {key!r}{suggestion(key, known)}")


def is_whole_number(value: object) -> bool:
    """Whether the value is an int or one of NumPy's, and not True or False."""
    return hasattr(value, "__index__") and not isinstance(value, bool)


def whole_number(least: int, most: int) -> Callable[[Any], int]:
    """Returns a parser of whole numbers in this range."""

    def parse(value: Any) -> int:
        if not is_whole_number(value) or not least <= value <= most:
            raise ValueError(f"{value!r} is not a whole number from {least} to {most}")
        return operator.index(value)

    return parse


def one_of(*choices: str) -> Callable[[object], str]:
    """Returns a parser that takes only these texts."""

    def parse(value: object) -> str:
        if value not in choices:
            options = ", ".join(map(repr, choices))
            raise ValueError(f"{value!r} is not one of {options}{suggestion(str(value), choices)}")
        return str(value)

    return parse


def switch(value: object) -> bool:
    """Parses a setting that is on or off."""
    if not isinstance(value, bool):
        raise ValueError(f"{value!r} is not true or false (without quotes)")
    return value


def words(value: Any) -> tuple[str, ...]:
    """Parses a command or its arguments. One string is refused, since no shell will split it."""
    if isinstance(value, str | bytes):
        raise ValueError(f"{value!r} must be a list of words, such as ['python', 'train.py']")
    result = tuple(map(str, value))
    if any("\0" in word for word in result):
        raise ValueError("no argument can hold a NUL character")
    return result


def how_to_run(program: str) -> str:
    """Returns what to write in place of a program that no shell would find, if that is plain."""
    if shutil.which(program):
        return ""
    if re.match(r"\w+=", program):
        return "to set a variable, begin the command with `env`"
    if "/" not in program and os.path.isfile(program):
        runner = (
            "python "
            if program.endswith(".py")
            else "./"
            if os.access(program, os.X_OK)
            else "bash "
        )
        return f"write `{runner}{program}`"
    return "leave out the quotes around the command" if re.match(r"[\w.-]+ ", program) else ""
