"""The page that `results --html` writes."""

import shlex
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gpuclaim.pages import document
from gpuclaim.pages.document import Excerpt, Page, Section, Table
from gpuclaim.sweep import plots, views
from gpuclaim.sweep.results import Results
from gpuclaim.sweep.views import Point


class Content(NamedTuple):
    """All that the page says."""

    title: str
    summary: str
    facts: Sequence[tuple[str, str]]
    notes: Sequence[str]
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    result: str | None
    """The name of the plotted result, or None if no trial has reported a number."""
    points: Sequence[Point]
    """Those that have reported it, with the best first if `is_ranked`."""
    is_ranked: bool
    failures: Sequence[tuple[str, str, Sequence[str]]]
    """A trial, its cause, and its log's last lines."""


def content_of(results: Results, top: int | None, title: str, summary: str) -> Content:
    view = views.of(results, top)
    table, is_ranked = view.table(), results.is_ranked_by_outcome
    key = results.key if is_ranked else results.first_number
    points = view.points(key) if key else []
    cut = f"The table has only the best {top}; the plots have all." if top else ""
    # The plotted result comes right after a row's name, where a phone shows it too.
    order = sorted(
        range(len(table.headers)), key=lambda n: (n >= table.keys, table.headers[n] != key)
    )
    return Content(
        title=title,
        summary=summary,
        facts=list(_facts(results)),
        notes=list(filter(None, [*results.notes, table.remark, cut])),
        headers=[table.headers[n] for n in order],
        rows=[["-" if row[n] is None else str(row[n]) for n in order] for row in table.rows],
        result=key if points else None,
        points=points,
        is_ranked=is_ranked,
        failures=[(row["name"], row["cause"], row["last_lines"]) for row in table.failures],
    )


def _facts(results: Results) -> Iterator[tuple[str, str]]:
    about = results.about or {}
    if about:
        yield "Command", shlex.join(about["command"])
    if about.get("workdir"):
        yield "Working folder", about["workdir"]
    if about.get("created"):
        began = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(about["created"]))
        yield "Begun", f"{began}, with gpuclaim {about['gpuclaim']}"
    if len(results.commits) == 1:
        yield "Commit", next(iter(results.commits))
    if results.mean_over:
        yield (
            "Means over",
            ", ".join(sorted(results.mean_over - {"repeat", "repeats"})) or "repeats",
        )


def write(path: str, content: Content) -> None:
    sections = [
        plots.section(content.result, content.points, content.is_ranked),
        Section("Results", tables=[Table(content.headers, content.rows)]),
    ]
    if content.failures:
        sections.append(Section("Failures", excerpts=[Excerpt(*one) for one in content.failures]))
    page = Page(content.title, content.summary, content.facts, content.notes, sections)
    document.write(path, page)
