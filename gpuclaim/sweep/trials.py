"""All the trials of a sweep's folder: those of its first grid, and those that were added later."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gpuclaim.base.errors import RequestError
from gpuclaim.base.text import counted
from gpuclaim.sweep import ranges
from gpuclaim.sweep.grid import MAX_TRIALS, Grid, Parameter, RandomGrid, Trial, label_of


class Stage(NamedTuple):
    """The trials that one command has put into a folder."""

    grid: Grid
    samples: int | None = None
    seed: int | None = None
    numbers: Sequence[int] | None = None
    """Which of the grid's trials, unless it is all of them."""
    suffix: str = ""
    """Ends each trial's name, if an earlier stage has the same names."""

    @staticmethod
    def drawn(grid: Grid, samples: int, seed: int) -> "Stage":
        """Draws combinations, each with its repeats. A larger draw begins with the same ones."""
        if samples * grid.repeats > MAX_TRIALS:
            raise RequestError(f"samples: a sweep can have at most {MAX_TRIALS:,} trials")
        if grid.has_ranges:
            return Stage(RandomGrid(grid, samples, seed), samples, seed)
        combinations = grid.size // grid.repeats
        if samples > combinations:
            raise RequestError(f"samples: the grid has only {counted(combinations, 'combination')}")
        drawn: dict[int, None] = {}
        tries = itertools.count()
        while len(drawn) < samples:
            drawn[ranges.draw(f"{seed} {next(tries)}", combinations)] = None
        numbers = [n * grid.repeats + repeat for n in drawn for repeat in range(grid.repeats)]
        return Stage(grid, samples, seed, numbers)

    @staticmethod
    def decode(stored: dict[str, Any], has_escapes: bool) -> "Stage":
        parameters = list(map(Parameter.decode, stored["parameters"]))
        grid = Grid(stored["command"], parameters, stored["repeats"], has_escapes)
        if grid.has_ranges:
            grid = RandomGrid(grid, stored["samples"], stored["seed"])
        return Stage(grid, **{key: stored[key] for key in Stage._fields[1:] if key in stored})

    def encode(self) -> dict[str, Any]:
        details = {key: getattr(self, key) for key in Stage._fields[1:]}
        return {
            **self.grid.definition(),
            **{k: v for k, v in details.items() if v not in (None, "")},
        }

    def request(self) -> dict[str, Any]:
        """Returns what the user asked for."""
        return {**self.grid.definition(), "samples": self.samples, "seed": self.seed}

    @property
    def chosen(self) -> Sequence[int]:
        return range(self.grid.size) if self.numbers is None else self.numbers

    def names(self) -> Iterator[str]:
        grid = self.grid
        names = grid.names() if self.numbers is None else map(grid.name, self.numbers)
        return (name + self.suffix for name in names) if self.suffix else names

    def identities(self) -> Iterator[str]:
        """Yields what tells each trial from the others, whatever its name: values and repeat."""
        for number in self.chosen:
            yield json.dumps({"repeat": "1", **self.grid.values(number)}, sort_keys=True)


class Trials:
    """The stages' trials in a row. Stages are only ever added, so a trial keeps its number."""

    def __init__(self, stages: Sequence[Stage], home: str | None = None) -> None:
        self.stages = list(stages)
        self._home = home
        """The folder that holds the trials' folders, if there is one yet."""

    def __len__(self) -> int:
        return sum(len(stage.chosen) for stage in self.stages)

    def __iter__(self) -> Iterator[Trial]:
        return map(self.trial, range(len(self)))

    def names(self) -> Iterator[str]:
        return itertools.chain.from_iterable(stage.names() for stage in self.stages)

    def trial(self, number: int) -> Trial:
        for stage in self.stages:
            if number < len(stage.chosen):
                return stage.grid.trial(stage.chosen[number], stage.suffix, self._home)
            number -= len(stage.chosen)
        raise IndexError(number)

    def differences(self, wanted: Stage) -> list[str]:
        """Returns the parts of the request that differ from the closest of the stages'."""
        request = wanted.request()
        stored = (stage.request() for stage in self.stages)
        return min(([key for key in request if s[key] != request[key]] for s in stored), key=len)

    def extended(self, wanted: Stage) -> "Trials":
        """Returns these trials, followed by those of `wanted` that are not among them."""
        first, grid = self.stages[0].grid, wanted.grid
        if grid.command != first.command:
            raise RequestError("extend: the command must stay the same (see the sweep.json)")
        names = sorted(parameter.name for parameter in first.parameters)
        if sorted(parameter.name for parameter in grid.parameters) != names:
            raise RequestError(f"extend: give the same parameters as before: {', '.join(names)}")
        known = {identity for stage in self.stages for identity in stage.identities()}
        pairs = zip(wanted.chosen, wanted.identities(), strict=True)
        if not (new := [number for number, identity in pairs if identity not in known]):
            return self
        if len(self) + len(new) > MAX_TRIALS:
            raise RequestError(f"extend: a sweep can have at most {MAX_TRIALS:,} trials")
        grid = grid.with_parameters([self._labelled(p) for p in grid.parameters])
        stage, taken = wanted._replace(grid=grid, numbers=new), set(map(str.lower, self.names()))
        while not taken.isdisjoint(map(str.lower, stage.names())):
            stage = stage._replace(suffix=f"{stage.suffix}+{len(self.stages) + 1}")
        return Trials([*self.stages, stage], self._home)

    def _labelled(self, added: Parameter) -> Parameter:
        """Returns the parameter with a label, unless it has one and the same value everywhere."""
        if added.label is not None:
            return added
        earlier = self.parameters_named(added.name)
        labels = [label for label in map(label_of, earlier) if label is not None]
        varies = any(each.values != added.values for each in earlier)
        return added._replace(label=next(iter(labels), added.name if varies else None))

    def parameter_names(self) -> list[str]:
        """Returns the names that the trials' `parameters` have, with any `repeat`."""
        return list(dict.fromkeys(name for stage in self.stages for name in stage.grid.values(0)))

    def parameters_named(self, name: str) -> list[Parameter]:
        return [p for stage in self.stages for p in stage.grid.parameters if p.name == name]
