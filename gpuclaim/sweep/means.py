"""The mean of each result over trials that differ only in a seed, or in nothing."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from gpuclaim.sweep.columns import number


class Mean(NamedTuple):
    """One result, over the trials that have succeeded and reported it."""

    mean: float
    spread: float | None
    """The sample's standard deviation, if there are two values or more."""
    trials: int


class Sum:
    """Adds up numbers without keeping them, by Welford's method."""

    def __init__(self) -> None:
        self._count, self._total, self._mean, self._squares = 0, 0.0, 0.0, 0.0

    def add(self, value: float) -> None:
        self._count += 1
        self._total += value
        step = value - self._mean
        self._mean += step / self._count
        self._squares += step * (value - self._mean)

    def mean(self) -> Mean:
        """A value that is NaN or infinite makes the mean so too."""
        spread = math.sqrt(abs(self._squares) / (self._count - 1)) if self._count > 1 else None
        return Mean(self._total / self._count, spread, self._count)


def means_of(results: Iterable[Mapping[str, Any]]) -> dict[str, Mean]:
    """Returns a mean for each key under which there are numbers."""
    sums = defaultdict[str, Sum](Sum)
    for values in results:
        for key, value in values.items():
            if (amount := number(value)) is not None:
                sums[key].add(amount)
    return {key: each.mean() for key, each in sums.items()}
