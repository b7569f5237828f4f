"""The page that `results --html` writes."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuclaim.pages import document, drawing
from gpuclaim.pages.document import Excerpt, Page, Section, Table
from gpuclaim.sweep import plots
from gpuclaim.sweep.plots import Point

__all__ = ["Content", "Point", "check_library", "write"]


class Content(NamedTuple):
    title: str
    summary: str
    facts: Sequence[tuple[str, str]]
    notes: Sequence[str]  # What the reader must know, such as that trials ran different commits.
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    result: str | None  # The name of the plotted result, or None if no trial reported a number.
    points: Sequence[Point]  # Those that reported it, with the best first if `is_ranked`.
    is_ranked: bool
    failures: Sequence[tuple[str, str, Sequence[str]]]  # A trial, its cause, and its log's end.


def check_library() -> None:
    """Raises RequestError, with what to install, if plots cannot be drawn."""
    drawing.check_library()


def write(path: str, content: Content) -> None:
    check_library()
    sections = [
        plots.section(content.result, content.points, content.is_ranked),
        Section("Results", tables=[Table(content.headers, content.rows)]),
    ]
    if content.failures:
        sections.append(Section("Failures", excerpts=[Excerpt(*one) for one in content.failures]))
    page = Page(content.title, content.summary, content.facts, content.notes, sections)
    document.write(path, page)
