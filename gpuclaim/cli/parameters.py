"""Reads a sweep's parameters as they are written after -p."""

import re
from collections.abc import Iterable
from typing import Any

from gpuclaim.base.errors import RequestError


def parse(texts: Iterable[str]) -> dict[str, Any]:
    parameters = {}
    for text in texts:
        head, equals, tail = text.partition("=")
        name, colon, label = head.partition(":")
        if not equals or not tail:
            raise RequestError(f"{text!r} is not NAME=VALUE,VALUE")
        if name in parameters:
            raise RequestError(f"the parameter {name} is given twice")
        parameters[name] = {"values": _split(tail), "label": label if colon else None}
    return parameters


def _split(text: str) -> list[Any]:
    """Splits values at commas, except in ${...} or after a backslash. Brackets make a list."""
    values: list[Any] = []
    for item in re.findall(r"(\[[^\[\]]*\]|(?:\\[,\[]|\$\{[^{}]*\}|[^,])*),", f"{text},"):
        if not item:
            raise RequestError(f"{text!r} has an empty value")
        if len(re.findall(r"(?<!\\)\[", item)) > item.count("]"):
            raise RequestError(
                f"{text!r} has a list that is not closed, at {item!r}; "
                r"as plain text, write \[ for a bracket and \, for a comma"
            )
        if re.fullmatch(r"\[[^\[\]]*\]", item):
            values.append(_split(item[1:-1]) if item != "[]" else [])
        else:
            values.append(re.sub(r"\\([,\[])", r"\1", item))
    return values
