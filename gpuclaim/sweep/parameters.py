"""Reads a sweep's parameters, from Python's values or from the text after -p."""

import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any

from gpuclaim.base.checks import checked, words
from gpuclaim.base.errors import RequestError
from gpuclaim.sweep import ranges
from gpuclaim.sweep.grid import MAX_TRIALS, Parameter
from gpuclaim.sweep.mistakes import DoubtfulParameter
from gpuclaim.sweep.placeholders import Value, items_of
from gpuclaim.sweep.ranges import Range

RANGE = r"(log[-_]?uniform|uniform)\(([^()\\]*)\)"
"""A range as it is written after -p."""
SEVERAL_NUMBERS = r"[-+.0-9eE]+([; ]+[-+.0-9eE]+)+"


def parse(parameters: Mapping[str, Any], repeats: int, is_sampled: bool) -> list[Parameter]:
    """Checks the parameters. A grid from which only samples are drawn may be of any size.

    Each name has its values, or a table with `values`, `uniform` or `loguniform`, and a `label`.
    """
    if not isinstance(parameters, Mapping):
        raise RequestError("parameters: it must map each name to its values")
    parsed, total = [], repeats
    for name, given in parameters.items():
        parsed.append(_parameter(str(name), given, most=MAX_TRIALS // (1 if is_sampled else total)))
        if parsed[-1].range and not is_sampled:
            raise RequestError(f"samples: say how many to draw, since {name} is a range")
        total *= len(parsed[-1].values)
    return parsed


def as_argument(parameter: Parameter) -> dict[str, Any]:
    """Returns the table that `parse` makes this parameter of."""
    _, values, label, span = parameter
    return {**({span.kind: span[1:]} if span else {"values": values}), "label": label}


def _parameter(name: str, given: Any, most: int) -> Parameter:
    """Checks and returns one parameter, which may have at most `most` values."""
    if not re.fullmatch(r"[A-Za-z_][\w.-]*", name, re.ASCII) or name in ("name", "repeat"):
        raise RequestError(
            f"{name!r} cannot name a parameter: use letters, digits and _.-, but not name or repeat"
        )
    label = None
    if isinstance(given, Mapping):
        kinds = [key for key in given if key != "label"]
        if len(kinds) != 1 or kinds[0] not in ("values", *ranges.KINDS):
            raise RequestError(
                f"{name}: a table takes one of `values`, `uniform` and `loguniform`, and a "
                f'`label`, not {list(given)}; in TOML, a name with a dot needs quotes: "{name}.x"'
            )
        label = None if given.get("label") is None else str(given["label"])
        kind, given = kinds[0], given[kinds[0]]
        if kind != "values":
            return Parameter(name, [], label, checked(name, lambda e: Range.parse(kind, e), given))
    if isinstance(given, set | frozenset):
        raise RequestError(f"{name}: a set has no order, so its trials could not be resumed")
    values = list(itertools.islice(given, most + 1)) if _is_list(given) else [given]
    if len(values) > most:
        raise RequestError(f"{name}: with it, the sweep has more than {MAX_TRIALS:,} trials")
    if not values:
        raise RequestError(f"{name}: it has no values")
    return Parameter(name, [checked(name, _value, value) for value in values], label)


def _is_list(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def _value(value: Any) -> Value:
    """Returns one value as text, or as a list of texts if it is a list."""
    items = list(value) if _is_list(value) else [value]
    if isinstance(value, Mapping) or any(map(_is_list, items)):
        raise ValueError(f"{value!r} is neither a plain value nor a list of them")
    texts = list(words(items))
    return texts if _is_list(value) else texts[0]


def from_options(texts: Iterable[str]) -> dict[str, Any]:
    """Returns the parameters for `parse` that the texts after -p give."""
    parameters: dict[str, Any] = {}
    for text in texts:
        head, equals, tail = text.partition("=")
        name, colon, label = head.partition(":")
        if not equals or not tail:
            raise RequestError(f"{text!r} is not NAME=VALUE,VALUE")
        if name in parameters:
            raise RequestError(f"the parameter {name} is given twice")
        parameters[name] = _table(name, tail)
        parameters[name]["label"] = label if colon else None
    return parameters


def _table(name: str, text: str) -> dict[str, Any]:
    if span := re.fullmatch(RANGE, text):
        return {re.sub("[-_]", "", span[1]): span[2].split(",")}
    values = _split(text)
    pairs = ("()", "{}") if r"\[" in text else ("()", "{}", "[]")
    texts = (each for value in values for each in items_of(value))
    if torn := next((each for each in texts if _looks_torn(each, pairs)), None):
        return DoubtfulParameter(
            values,
            f"{name}: {torn!r} seems to be a piece of a value, or several; values are split at "
            r"commas alone, so write \, for one within a value, or put the value in a sweep's file",
        )
    return {"values": values}


def _split(text: str) -> list[Any]:
    """Splits values at commas, except in ${...} or after a backslash. Brackets make a list."""
    values: list[Any] = []
    for item in re.findall(r"(\[[^\[\]]*\]|(?:\\[,\[]|\$\{[^{}]*\}|[^,])*),", f"{text},"):
        if not item:
            raise RequestError(f"{text!r} has an empty value", "write [] for no argument")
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


def _looks_torn(text: str, brackets: Iterable[str]) -> bool:
    """Whether the text may be a piece of a value, or several values that were not split."""
    is_unbalanced = any(text.count(pair[0]) != text.count(pair[1]) for pair in brackets)
    is_several = "\n" in text or bool(re.fullmatch(SEVERAL_NUMBERS, text))
    return is_unbalanced or text != text.strip() or is_several
