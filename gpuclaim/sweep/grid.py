"""A sweep's definition, and the trials that follow from it. Any one can be worked out alone."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gpuclaim.base.checks import checked, whole_number, words
from gpuclaim.base.errors import RequestError

MAX_TRIALS = 1_000_000
_LONGEST_NAME = 200
Value = str | list[str]


class Parameter(NamedTuple):
    name: str
    values: list[Value]
    label: str | None


class Trial(NamedTuple):
    name: str
    parameters: dict[str, Value]
    command: list[str]


class Grid:
    def __init__(
        self, command: Sequence[str], parameters: Sequence[Parameter], repeats: int
    ) -> None:
        self.command, self.parameters, self.repeats = list(command), list(parameters), repeats
        self._axes = [*parameters]
        if repeats > 1:
            self._axes.append(Parameter("repeat", [str(n + 1) for n in range(repeats)], "-r"))
        self._labels = [_label(axis) for axis in self._axes]
        self._parts = [
            ["" if label is None else label + _token(value) for value in axis.values]
            for axis, label in zip(self._axes, self._labels, strict=True)
        ]
        self._numbered = not self._names_are_distinct()
        known = "|".join(["name", "repeat", *(re.escape(p.name) for p in parameters)])
        self._placeholder = re.compile(rf"\{{({known})\}}")
        self._placed = {name for word in command for name in self._placeholder.findall(word)}

    def __len__(self) -> int:
        return math.prod(len(axis.values) for axis in self._axes)

    def __iter__(self) -> Iterator[Trial]:
        return map(self.trial, range(len(self)))

    def names(self) -> Iterator[str]:
        return itertools.starmap(self._name, enumerate(itertools.product(*self._parts)))

    def trial(self, number: int) -> Trial:
        positions: list[int] = []
        rest = number
        for axis in reversed(self._axes):
            rest, position = divmod(rest, len(axis.values))
            positions.insert(0, position)
        name = self._name(
            number, [parts[n] for parts, n in zip(self._parts, positions, strict=True)]
        )
        chosen = {axis.name: axis.values[n] for axis, n in zip(self._axes, positions, strict=True)}
        return Trial(name, chosen, self._fill({"repeat": "1", **chosen, "name": name}))

    def definition(self) -> dict[str, Any]:
        parameters = [parameter._asdict() for parameter in self.parameters]
        return {"command": self.command, "parameters": parameters, "repeats": self.repeats}

    def _fill(self, values: Mapping[str, Value]) -> list[str]:
        command = []
        for word in self.command:
            if whole := self._placeholder.fullmatch(word):
                command += _items(values[whole[1]])
            else:
                command.append(
                    self._placeholder.sub(lambda m: ",".join(_items(values[m[1]])), word)
                )
        for name, _, _ in self.parameters:
            if name not in self._placed:
                command += [f"--{name}", *_items(values[name])]
        return command

    def _name(self, number: int, parts: Iterable[str]) -> str:
        name = "".join(parts)
        if self._numbered:
            name = f"{name[:_LONGEST_NAME]}-{number}"
        return name if name[:1].isalnum() else f"trial{name}"

    def _names_are_distinct(self) -> bool:
        """They are if, read from the left, no part could be the start of another. Case does not
        count, since it does not on every file system."""
        if sum(max(map(len, parts)) for parts in self._parts) > _LONGEST_NAME:
            return False
        shown = [
            (p, label)
            for p, label in zip(self._parts, self._labels, strict=True)
            if label is not None
        ]
        if shown and not all(part[:1].isalnum() for part in shown[0][0]) and shown[0][1] != "-r":
            return False
        for (parts, _), following in zip(
            shown, [*(label for _, label in shown[1:]), "\0"], strict=False
        ):
            ordered = sorted(f"{part}{following}".lower() for part in parts)
            if any(longer.startswith(shorter) for shorter, longer in itertools.pairwise(ordered)):
                return False
        return True


def _items(value: Value) -> list[str]:
    return [value] if isinstance(value, str) else value


def _label(parameter: Parameter) -> str | None:
    if parameter.label is not None:
        return _safe(parameter.label)
    return parameter.name if len(parameter.values) > 1 else None


def _token(value: Value) -> str:
    return _safe("-".join(_items(value)).rjust(2, "0"))


def _safe(text: str) -> str:
    return re.sub(r"[^A-Za-z0-9_.+=-]", "_", text)


def parse(command: Sequence[str], parameters: Mapping[str, Any], repeats: int) -> Grid:
    """A parameter is its values, or {"values": ..., "label": ...}."""
    if not (program := checked("command", words, command)):
        raise RequestError("command: give a program to run")
    if not isinstance(parameters, Mapping):
        raise RequestError("parameters: it must map each name to its values")
    total = repeats = checked("repeats", whole_number(1, MAX_TRIALS), repeats)
    parsed = []
    for name, given in parameters.items():
        parsed.append(_parameter(str(name), given, most=MAX_TRIALS // total))
        total *= len(parsed[-1].values)
    return Grid(program, parsed, repeats)


def _parameter(name: str, given: Any, most: int) -> Parameter:
    if not re.fullmatch(r"[A-Za-z_][\w.-]*", name, re.ASCII) or name in ("name", "repeat"):
        raise RequestError(
            f"{name!r} cannot name a parameter: use letters, digits and _.-, but not name or repeat"
        )
    label = None
    if isinstance(given, Mapping):
        if "values" not in given or given.keys() - {"values", "label"}:
            raise RequestError(f"{name}: a table takes `values` and `label`, not {list(given)}")
        given, label = given["values"], None if given.get("label") is None else str(given["label"])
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
    items = list(value) if _is_list(value) else [value]
    if isinstance(value, Mapping) or any(map(_is_list, items)):
        raise ValueError(f"{value!r} is neither a plain value nor a list of them")
    texts = list(words(items))
    return texts if _is_list(value) else texts[0]
