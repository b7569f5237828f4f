"""The combinations of a sweep's parameters, and the name and command of each."""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from gpuclaim.sweep import ranges
from gpuclaim.sweep.placeholders import Placeholders, Value, items_of
from gpuclaim.sweep.ranges import Range

MAX_TRIALS = 1_000_000
_LONGEST_NAME = 200


class Parameter(NamedTuple):
    """One axis of a sweep. `label`, if given, stands for it in the trials' names."""

    name: str
    values: list[Value]
    label: str | None
    range: Range | None = None
    """What its values are drawn from, if it has no list of them."""

    @staticmethod
    def decode(stored: dict[str, Any]) -> "Parameter":
        span = Range.parse(stored["range"][0], stored["range"][1:]) if "range" in stored else None
        return Parameter(stored["name"], stored["values"], stored["label"], span)

    def encode(self) -> dict[str, Any]:
        return {key: value for key, value in self._asdict().items() if value or key != "range"}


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
        self,
        command: Sequence[str],
        parameters: Sequence[Parameter],
        repeats: int,
        has_escapes: bool = True,
    ) -> None:
        self.command, self.parameters, self.repeats = list(command), list(parameters), repeats
        self.has_escapes = has_escapes
        self._axes = [*parameters]
        if repeats > 1:
            self._axes.append(Parameter("repeat", [str(n + 1) for n in range(repeats)], "-r"))
        self._labels = [label_of(axis) for axis in self._axes]
        self._parts = [
            [_part(label, value) for value in axis.values]
            for axis, label in zip(self._axes, self._labels, strict=True)
        ]
        self.has_ranges = any(parameter.range for parameter in parameters)
        self._numbered = self.has_ranges or not self._names_are_distinct()
        self.placeholders = Placeholders((p.name for p in parameters), has_escapes)
        placed = {name for word in command for _, name in self.placeholders.within(word)}
        self.appended = {p.name: _are_flags(p.values) for p in parameters if p.name not in placed}
        """For each parameter with no placeholder, whether its values are flags."""
        self.size = math.prod(len(axis.values) for axis in self._axes)

    def with_parameters(self, parameters: Sequence[Parameter]) -> "Grid":
        return Grid(self.command, parameters, self.repeats, self.has_escapes)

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
        parameters = [parameter.encode() for parameter in self.parameters]
        return {"command": self.command, "parameters": parameters, "repeats": self.repeats}

    def _fill(self, values: Mapping[str, Value]) -> list[str]:
        """Returns the command with each `{parameter}` replaced, and the others added as options."""
        command = [each for word in self.command for each in self.placeholders.fill(word, values)]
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


class RandomGrid(Grid):
    """A grid with ranges. Each sample draws a value of its own for each parameter."""

    def __init__(self, grid: Grid, samples: int, seed: int) -> None:
        super().__init__(grid.command, grid.parameters, grid.repeats, grid.has_escapes)
        self._samples, self._seed, self.size = samples, seed, samples * grid.repeats

    def with_parameters(self, parameters: Sequence[Parameter]) -> Grid:
        return RandomGrid(super().with_parameters(parameters), self._samples, self._seed)

    def names(self) -> Iterator[str]:
        return map(self.name, range(self.size))

    def name(self, number: int) -> str:
        return self._name(number, map(_part, self._labels, self.values(number).values()))

    def values(self, number: int) -> dict[str, Value]:
        sample, repeat = divmod(number, self.repeats)
        drawn: dict[str, Value] = {}
        for name, values, _, span in self.parameters:
            key = f"{self._seed} {sample} {name}"
            drawn[name] = span.draw(key) if span else values[ranges.draw(key, len(values))]
        return {**drawn, "repeat": str(repeat + 1)} if self.repeats > 1 else drawn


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
    return parameter.name if parameter.range or len(parameter.values) > 1 else None


def _part(label: str | None, value: Value) -> str:
    """Returns a value as names show it: after its label, and padded to two characters."""
    return "" if label is None else label + _safe("-".join(items_of(value)).rjust(2, "0"))


def _safe(text: str) -> str:
    """Returns the text with "_" for each character that could be awkward in a file's name."""
    return re.sub(r"[^A-Za-z0-9_.+=-]", "_", text)
