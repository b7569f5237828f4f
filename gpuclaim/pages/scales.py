"""Says where numbers lie along an axis, and which ticks it has.

matplotlib's own scales overflow near 1e308, and its logarithmic one has no place for a zero.
So it is given places from 0 to 1.
"""

import itertools
import math
from collections.abc import Collection, Sequence
from decimal import Decimal

_MOST_TICKS = 6


class Scale:
    """An axis for some finite numbers. It is logarithmic if that spreads them more evenly.

    It also makes room for `wishes`, such as the ends of error bars, up to the numbers' own span.
    """

    def __init__(self, numbers: Collection[float], wishes: Collection[float] = ()) -> None:
        self._numbers = sorted(set(numbers))
        positive = [number for number in self._numbers if number > 0]
        self.is_logarithmic = self._numbers[0] >= 0 and _span_decades(positive)
        self._unit = max(map(abs, self._numbers)) or 1.0
        if self.is_logarithmic:
            # A zero, as in weight decays of 0, 1e-5 and 1e-4, stands apart below the others.
            least, most = math.log10(positive[0]), math.log10(positive[-1])
            self._least, self._zero = least, least - (most - least) / 3
        low, high = self._measure(self._numbers[0]), self._measure(self._numbers[-1])
        if low == high:
            low, high = low - 0.1, high + 0.1
        span = high - low
        ends = [low, high, *map(self._measure, wishes)]
        self._low, self._high = max(min(ends), low - span), min(max(ends), high + span)

    def place(self, number: float) -> float:
        """Returns 0 at the axis's start and 1 at its end. Other numbers may lie beyond them."""
        return (self._measure(number) - self._low) / (self._high - self._low)

    def round_ticks(self) -> dict[float, str]:
        """Returns the labels of a few round numbers, by their places."""
        numbers = self._powers_of_ten() if self.is_logarithmic else self._round_numbers()
        shown = [number for number in numbers if -0.05 <= self.place(number) <= 1.05]
        if len(shown) < 2:
            shown = sorted({self._numbers[0], self._numbers[-1]})
        return dict(zip(map(self.place, shown), _format(shown), strict=True))

    def _measure(self, number: float) -> float:
        if self.is_logarithmic:
            return math.log10(number) if number > 0 else self._zero
        return number / self._unit

    def _powers_of_ten(self) -> list[float]:
        has_zero = self._numbers[0] == 0
        first = math.floor(self._least if has_zero else self._low)
        last = math.ceil(self._high)
        span = self._high - self._low
        powers = range(first, last + 1, math.ceil(span / (_MOST_TICKS - 1)))
        digits = (1, 2, 5) if span < 1.7 else (1, 3) if span < 2.7 else (1,)
        numbers = [float(f"{digit}e{power}") for power in powers for digit in digits]
        if has_zero:
            return [0.0, *(number for number in numbers if self.place(number) > 0.15)]
        return [number for number in numbers if number > 0]

    def _round_numbers(self) -> list[float]:
        # Decimals neither overflow nor give 0.30000000000000004.
        low, high = (Decimal(end) * Decimal(self._unit) for end in (self._low, self._high))
        least_step = (high - low) / (_MOST_TICKS - Decimal("0.5"))
        if all(n % 1 == 0 and abs(n) < 1e15 for n in self._numbers):
            least_step = max(least_step, Decimal(1))
        steps = (Decimal(digit).scaleb(least_step.adjusted()) for digit in (1, 2, 5, 10))
        step = next(step for step in steps if step >= least_step)
        counts = range(math.floor(low / step), math.ceil(high / step) + 1)
        return sorted({float(count * step) for count in counts})


def is_crowded(places: Sequence[float], sizes: Sequence[float]) -> bool:
    """Whether labels of these sizes would touch, if they were centred on these rising places."""
    pairs = itertools.pairwise(zip(places, sizes, strict=True))
    return any(second - first < (one + other) / 2 for (first, one), (second, other) in pairs)


def _span_decades(numbers: Sequence[float]) -> bool:
    """Whether rising, positive numbers are spread like 1, 10 and 100, rather than 1, 50 and 100."""
    if len(numbers) < 3:
        return len(numbers) == 2 and numbers[1] / numbers[0] >= 100
    low, high = numbers[0], numbers[-1]
    if high / low < 8:
        return False

    def unevenness(values: Sequence[float]) -> float:
        span, last = values[-1] - values[0], len(values) - 1
        return sum(abs((v - values[0]) / span - index / last) for index, v in enumerate(values))

    return unevenness([math.log10(number) for number in numbers]) < unevenness(numbers)


def _format(numbers: Sequence[float]) -> list[str]:
    """Writes the numbers in full, and all with an exponent if some would be long without one."""
    decimals = [Decimal(repr(number + 0.0)).normalize() for number in numbers]
    style = "f" if all(-4 <= number.adjusted() < 6 for number in decimals) else "e"
    return [format(number, style).replace("e+", "e") if number else "0" for number in decimals]
