"""Checks of arguments and settings. Each raises ValueError, which `checked` gives a name."""

import operator
from collections.abc import Callable
from typing import Any, TypeVar

from gpuclaim.base.errors import RequestError
from gpuclaim.base.text import nearest

T = TypeVar("T")


def checked(name: str, parser: Callable[[Any], T], value: object) -> T:
    try:
        return parser(value)
    except (TypeError, ValueError) as error:
        raise RequestError(f"{name}: {error}") from None


def optional(name: str, parser: Callable[[Any], T], value: object) -> T | None:
    return None if value is None else checked(name, parser, value)


def whole_number(least: int, most: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        whole = hasattr(value, "__index__") and not isinstance(value, bool)
        if not whole or not least <= value <= most:
            raise ValueError(f"{value!r} is not a whole number from {least} to {most}")
        return operator.index(value)

    return parse


def one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if value not in choices:
            options = ", ".join(map(repr, choices))
            guess = nearest(str(value), choices)
            raise ValueError(f"{value!r} is not one of {options}; did you mean {guess!r}?")
        return str(value)

    return parse


def switch(value: object) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{value!r} is not true or false (without quotes)")
    return value


def words(value: Any) -> tuple[str, ...]:
    """A command or its arguments. No shell is there to split a string."""
    if isinstance(value, str | bytes):
        raise ValueError(f"{value!r} must be a list of words, such as ['python', 'train.py']")
    result = tuple(map(str, value))
    if any("\0" in word for word in result):
        raise ValueError("no argument can hold a NUL character")
    return result
