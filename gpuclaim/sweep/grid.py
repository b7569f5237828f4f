"""A sweep's definition, and the trials that follow from it."""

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
    """One axis of a sweep. `label`, if given, stands for it in the trials' names."""

    name: str
    values: list[Value]
    label: str | None


class Trial(NamedTuple):
    """One combination of the parameters' values, with the command that runs it."""

    name: str
    parameters: dict[str, Value]
    command: list[str]


class Grid:
    """Every combination of the parameters' values, `repeats` times. The last axis varies fastest.

    Any trial can be worked out from its number alone, so the trials are never all in memory.
    """

    def __init__(
        self, command: Sequence[str], parameters: Sequence[Parameter], repeats: int
    ) -> None:
        self.command, self.parameters, self.repeats = list(command), list(parameters), repeats
        self._axes = [*parameters]
        if repeats > 1:
            self._axes.append(Parameter("repeat", [str(n + 1) for n in range(repeats)], "-r"))
        self._labels = [label_of(axis) for axis in self._axes]
        self._parts = [
            ["" if label is None else label + _token(value) for value in axis.values]
            for axis, label in zip(self._axes, self._labels, strict=True)
        ]
        self._numbered = not self._names_are_distinct()
        self.placeholders = ["name", "repeat", "trial_dir", *(p.name for p in parameters)]
        # ${...} is Hydra's, or a shell's.
        self._placeholder = re.compile(
            rf"(?<!\$)\{{({'|'.join(map(re.escape, self.placeholders))})\}}"
        )
        placed = {name for word in command for name in self._placeholder.findall(word)}
        self.appended = {p.name: _are_flags(p.values) for p in parameters if p.name not in placed}
        """For each parameter with no placeholder, whether its values are flags."""
        self.size = math.prod(len(axis.values) for axis in self._axes)

    def names(self) -> Iterator[str]:
        """Yields the trials' names in order, without working out their commands."""
        return itertools.starmap(self._name, enumerate(itertools.product(*self._parts)))

    def name(self, number: int) -> str:
        own = zip(self._parts, self._positions(number), strict=True)
        return self._name(number, (parts[position] for parts, position in own))

    def values(self, number: int) -> dict[str, Value]:
        own = zip(self._axes, self._positions(number), strict=True)
        return {axis.name: axis.values[position] for axis, position in own}

    def trial(self, number: int, suffix: str = "", home: str | None = None) -> Trial:
        """Returns the trial with that number, counted from 0. Its folder will be in `home`."""
        name, chosen = self.name(number) + suffix, self.values(number)
        own = {
            "repeat": "1",
            "name": name,
            "trial_dir": f"{home}/{name}" if home else "{trial_dir}",
        }
        return Trial(name, chosen, self._fill({**own, **chosen}))

    def definition(self) -> dict[str, Any]:
        """Returns the command, the parameters and the repeats in a form that JSON can store."""
        parameters = [parameter._asdict() for parameter in self.parameters]
        return {"command": self.command, "parameters": parameters, "repeats": self.repeats}

    def _fill(self, values: Mapping[str, Value]) -> list[str]:
        """Returns the command with each `{parameter}` replaced, and the others added as options."""
        command = []
        for word in self.command:
            if whole := self._placeholder.fullmatch(word):
                command += items_of(values[whole[1]])
            else:
                filled = self._placeholder.sub(lambda m: ",".join(items_of(values[m[1]])), word)
                command.append(filled)
        for name, are_flags in self.appended.items():
            command += items_of(values[name]) if are_flags else _option(name, values[name])
        return command

    def _positions(self, number: int) -> list[int]:
        """Returns the trial's place along each axis."""
        positions: list[int] = []
        for axis in reversed(self._axes):
            number, position = divmod(number, len(axis.values))
            positions.insert(0, position)
        return positions

    def _name(self, number: int, parts: Iterable[str]) -> str:
        """Returns a trial's name: its parts joined, and its number if names could collide."""
        name = "".join(parts)
        if self._numbered:
            name = f"{name[:_LONGEST_NAME]}-{number}"
        return name if name[:1].isalnum() else f"trial{name}"

    def _names_are_distinct(self) -> bool:
        """Returns whether the parts alone are sure to give each trial a name of its own.

        A name has a part for each labelled axis, which is the label and then the value: "z05" and
        "lr0.1" make "z05lr0.1". The check looks at one axis at a time, never at all the names, so
        it may say no although they are distinct. Names are stored as the trials' folders: changing
        any answer would keep existing sweeps from resuming.
        """
        if sum(max(map(len, parts)) for parts in self._parts) > _LONGEST_NAME:
            return False
        axes = zip(self._parts, self._labels, strict=True)
        shown = [(parts, label) for parts, label in axes if label is not None]
        # A name that starts with no letter or digit gets the prefix "trial", and could then equal
        # another. That cannot happen to repeats, whose names all start with "-r".
        if shown and not all(part[:1].isalnum() for part in shown[0][0]) and shown[0][1] != "-r":
            return False
        # A name can be read from the left in only one way if no part, followed by the next label,
        # is the start of another. "\0" marks the name's end. Some file systems ignore case.
        next_labels = [label for _, label in shown[1:]] + ["\0"]
        for (parts, _), following in zip(shown, next_labels, strict=False):
            ordered = sorted(f"{part}{following}".lower() for part in parts)
            if any(longer.startswith(shorter) for shorter, longer in itertools.pairwise(ordered)):
                return False
        return True


def items_of(value: Value) -> list[str]:
    return [value] if isinstance(value, str) else value


def _are_flags(values: Sequence[Value]) -> bool:
    """Whether the values are options themselves, as [] and ["--amp"] are."""
    if any(isinstance(value, str) for value in values) or not any(values):
        return False
    return all(re.match(r"--?[A-Za-z]", value[0]) for value in values if value)


def looks_like_option(text: str) -> bool:
    """Whether argparse would read the text as an option. It does for -1e-3, but not for -0.5."""
    return bool(re.match(r"-(?![0-9]*\.?[0-9]+$).", text))


def _option(name: str, value: Value) -> list[str]:
    """Returns --NAME VALUE, or --NAME=VALUE if the value could be taken for an option."""
    if isinstance(value, str) and looks_like_option(value):
        return [f"--{name}={value}"]
    return [f"--{name}", *items_of(value)]


def label_of(parameter: Parameter) -> str | None:
    """Returns what stands for a parameter in names, or None if names leave it out."""
    if parameter.label is not None:
        return _safe(parameter.label)
    return parameter.name if len(parameter.values) > 1 else None


def _token(value: Value) -> str:
    """Returns a value as names show it, padded with zeros to two characters."""
    return _safe("-".join(items_of(value)).rjust(2, "0"))


def _safe(text: str) -> str:
    """Returns the text with "_" for each character that could be awkward in a file's name."""
    return re.sub(r"[^A-Za-z0-9_.+=-]", "_", text)


def parse(
    command: Sequence[str], parameters: Mapping[str, Any], repeats: int, is_sampled: bool = False
) -> Grid:
    """Checks a sweep's definition and returns its grid.

    `parameters` maps each name to its values, or to {"values": ..., "label": ...}. A grid from
    which only samples are drawn may be of any size.
    """
    if not (program := checked("command", words, command)):
        raise RequestError("command: give a program to run")
    if not isinstance(parameters, Mapping):
        raise RequestError("parameters: it must map each name to its values")
    total = repeats = checked("repeats", whole_number(1, MAX_TRIALS), repeats)
    parsed = []
    for name, given in parameters.items():
        parsed.append(_parameter(str(name), given, most=MAX_TRIALS // (1 if is_sampled else total)))
        total *= len(parsed[-1].values)
    return Grid(program, parsed, repeats)


def _parameter(name: str, given: Any, most: int) -> Parameter:
    """Checks and returns one parameter, which may have at most `most` values."""
    if not re.fullmatch(r"[A-Za-z_][\w.-]*", name, re.ASCII) or name in ("name", "repeat"):
        raise RequestError(
            f"{name!r} cannot name a parameter: use letters, digits and _.-, but not name or repeat"
        )
    label = None
    if isinstance(given, Mapping):
        if "values" not in given or given.keys() - {"values", "label"}:
            raise RequestError(f"{name}: a table takes `values` and `label`, not {list(given)}")
        label = None if given.get("label") is None else str(given["label"])
        given = given["values"]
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
