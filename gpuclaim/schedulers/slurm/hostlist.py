"""Slurm's shorthand for lists of names, such as `n[01-04,7],login` or `/dev/nvidia[0-3]`."""

import re
from collections.abc import Iterator

_RANGES = re.compile(r"\[([0-9]{1,9}(?:-[0-9]{1,9})?(?:,[0-9]{1,9}(?:-[0-9]{1,9})?)*)\]")


def _items(text: str) -> list[str]:
    """Splits a list at the commas outside brackets."""
    return re.findall(r"(?:[^,\[]|\[[^\[\]]*\])+", text)


def _ranges(text: str) -> Iterator[tuple[range, int]]:
    """Yields each range in text such as "01-04,7", with the width of its padded numbers."""
    for part in text.split(","):
        first, _, last = part.partition("-")
        yield range(int(first), int(last or first) + 1), len(first)


def expand(text: str) -> Iterator[str]:
    """Yields every name in the list, in order."""
    for item in _items(text):
        if not (match := _RANGES.search(item)):
            yield item
            continue
        for numbers, width in _ranges(match[1]):
            for number in numbers:
                yield from expand(f"{item[: match.start()]}{number:0{width}}{item[match.end() :]}")


def contains(text: str, name: str) -> bool:
    """Returns whether the list has `name`, without expanding what may be a billion names."""
    return any(_matches(item, name) for item in _items(text))


def _matches(item: str, name: str) -> bool:
    """Returns whether one item of a list, such as `n[01-04]`, covers `name`."""
    if not (match := _RANGES.search(item)):
        return item == name
    if not name.startswith(item[: match.start()]):
        return False
    rest, ranges = name[match.start() :], list(_ranges(match[1]))
    for length in range(1, len(rest) - len(rest.lstrip("0123456789")) + 1):
        digits, number = rest[:length], int(rest[:length])
        listed = any(number in span and f"{number:0{width}}" == digits for span, width in ranges)
        if listed and _matches(item[match.end() :], rest[length:]):
            return True
    return False
