"""Slurm's shorthand for lists of names, such as `n[01-04,7],login` or `/dev/nvidia[0-3]`."""

import re
from collections.abc import Iterator

_RANGES = re.compile(r"\[([0-9]{1,9}(?:-[0-9]{1,9})?(?:,[0-9]{1,9}(?:-[0-9]{1,9})?)*)\]")


def _items(text: str) -> list[str]:
    return re.findall(r"(?:[^,\[]|\[[^\[\]]*\])+", text)


def _ranges(text: str) -> Iterator[tuple[range, int]]:
    """Each range, with the width to which its numbers are padded."""
    for part in text.split(","):
        first, _, last = part.partition("-")
        yield range(int(first), int(last or first) + 1), len(first)


def expand(text: str) -> Iterator[str]:
    for item in _items(text):
        if not (match := _RANGES.search(item)):
            yield item
            continue
        for numbers, width in _ranges(match[1]):
            for number in numbers:
                yield from expand(f"{item[: match.start()]}{number:0{width}}{item[match.end() :]}")


def contains(text: str, name: str) -> bool:
    """It expands nothing, so a list of a billion names costs no more than a list of two."""
    return any(_matches(item, name) for item in _items(text))


def _matches(item: str, name: str) -> bool:
    if not (match := _RANGES.search(item)):
        return item == name
    if not name.startswith(item[: match.start()]):
        return False
    rest, ranges = name[match.start() :], list(_ranges(match[1]))
    for length in range(1, len(rest) - len(rest.lstrip("0123456789")) + 1):
        digits = rest[:length]
        listed = any(int(digits) in r and f"{int(digits):0{w}}" == digits for r, w in ranges)
        if listed and _matches(item[match.end() :], rest[length:]):
            return True
    return False
