"""Ranges of numbers, and the random draws of a sweep that has samples."""

import contextlib
import decimal
import hashlib
from decimal import Decimal
from typing import NamedTuple

KINDS = ("uniform", "loguniform")
_DIGITS = 4
_STEPS = 1 << 64
_LARGEST_EXPONENT = 30


def draw(key: str, choices: int) -> int:
    """Returns a number below `choices`, which is always the same for one key.

    It does not use `random`, whose draws may differ between versions of Python.
    """
    digest = block = hashlib.sha512(key.encode()).digest()
    while 8 * len(digest) < choices.bit_length():
        digest += (block := hashlib.sha512(block).digest())
    return int.from_bytes(digest, "big") % choices


class Range(NamedTuple):
    """The numbers from `low` to `high`. Under loguniform, each power of ten is equally likely."""

    kind: str
    low: str
    high: str

    @staticmethod
    def parse(kind: str, ends: object) -> "Range":
        if not isinstance(ends, list | tuple) or len(ends) != 2:
            raise ValueError(f"{kind} takes two numbers, the lowest and the highest")
        low, high = map(_number, ends)
        if low >= high:
            raise ValueError(f"{kind} takes the lower number first, but has {ends[0]}, {ends[1]}")
        if kind == "loguniform" and low <= 0:
            raise ValueError("loguniform takes the ends themselves, above 0, as in 1e-5 and 1e-2")
        return Range(kind, _text(low), _text(high))

    def draw(self, key: str) -> str:
        """Returns a value of four digits, or more if the range is narrow.

        Decimals are used since they give the same value on every machine.
        """
        with decimal.localcontext(decimal.Context()) as context:
            low, high = Decimal(self.low), Decimal(self.high)
            part = Decimal(draw(key, _STEPS)) / _STEPS
            if self.kind == "uniform":
                value = low + part * (high - low)
            else:
                value = low * (part * (high / low).ln()).exp()
            shared_digits = max(abs(low), abs(high)).adjusted() - (high - low).adjusted() - 1
            context.prec = _DIGITS + max(0, shared_digits)
            return _text(min(max(+value, low), high))


def _number(value: object) -> Decimal:
    with contextlib.suppress(ArithmeticError):
        number = Decimal(str(value))
        if number.is_finite() and abs(number.adjusted()) <= _LARGEST_EXPONENT:
            return number
    raise ValueError(f"{value!r} is not a number whose size is from 1e-30 to 1e30, or 0")


def _text(number: Decimal) -> str:
    """Returns it with no exponent, which YAML would read as text and argparse as an option."""
    return f"{number.normalize(decimal.Context()):f}"
