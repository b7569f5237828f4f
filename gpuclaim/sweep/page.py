"""The page that `results --html` writes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Point(NamedTuple):
    """One trial, or the mean of several, as the plots show it."""

    parameters: Mapping[str, str]
    value: float
    spread: float | None
    succeeded: bool


class Content(NamedTuple):
    """All that the page says."""

    title: str
    summary: str
    facts: Sequence[tuple[str, str]]
    notes: Sequence[str]
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    result: str | None
    points: Sequence[Point]
    is_ranked: bool
    failures: Sequence[tuple[str, str, Sequence[str]]]


def check_library() -> None:
    raise NotImplementedError


def write(path: str, content: Content) -> None:
    raise NotImplementedError
