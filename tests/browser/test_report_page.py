"""What the browser makes of `report --html`."""

import json
import subprocess
import sys

import pytest

from tests.browser.test_results_page import AWKWARD, ELEMENTS
from tests.unit import made_up
from tests.unit.page_contents import MARKUP, SCRIPTS

JANUARY = list(made_up.january())
PLOTS = [f"GPU-hours {what}" for what in ("in each day", "by user", "by project", "by model")]


def report(tab, *options):
    command = [sys.executable, "-m", "gpuclaim", "report", "history", *options]
    return subprocess.run(command, cwd=tab.folder, capture_output=True, text=True)


def show(tab, lines, *options, status=0):
    made_up.write_history(tab.folder / "history", lines)
    done = report(tab, "--html", "page.html", *options)
    assert done.returncode == status, done.stderr
    tab.open(tab.folder / "page.html")


def named(*texts):
    """Lines in which each text that a user or a node supplies is one of these."""
    for line, text in zip(JANUARY, texts, strict=False):
        fault = {**made_up.XID, "cause": text, "count": 1, "time": line["start"]}
        gpus = [{**line["gpus"][0], "model": text, "index": text, "faults": [fault]}]
        fields = ("host", "user", "shown_as", "name", "project")
        yield {**line, **dict.fromkeys(fields, text), "gpus": gpus}


def test_the_page_has_the_reports_figures(tab):
    show(tab, JANUARY, "--month", "2026-01")
    assert tab.window.title() == "GPU use, 1 Jan 2026 to 31 Jan 2026"
    assert list(tab.plots()) == PLOTS
    assert "Jobs that wasted most" in tab.texts("h2")
    assert made_up.XID["cause"] in tab.texts("td")
    rows = json.loads(report(tab, "--month", "2026-01", "--json").stdout)["rows"]
    shown = [row[:3] for row in tab.table()]
    for row in rows:
        assert [row["user"], str(row["claims"]), f"{row['gpu_hours']:.2f}"] in shown
    booked = sum(row["gpu_hours"] for row in rows)
    summary = f"{booked:,.0f} GPU-hours, which is {booked / (24 * 24 * 31):.0%} of what 24 GPUs"
    assert summary in tab.window.inner_text("body")
    assert set(made_up.USERS) <= set(tab.labels("GPU-hours by user"))


def test_users_text_stays_text(tab):
    show(tab, named("one", "two"), "--by", "job")
    harmless = tab.window.evaluate(ELEMENTS)
    show(tab, named(*MARKUP, *SCRIPTS), "--by", "job")
    assert tab.window.evaluate(ELEMENTS) == harmless
    assert tab.window.evaluate("window.ran") is None
    assert {*MARKUP, *SCRIPTS} <= set(tab.texts("td"))


@pytest.mark.parametrize("lines", [JANUARY, list(named(*AWKWARD))], ids=["typical", "awkward"])
def test_the_page_fits_a_desktop_a_phone_and_paper(tab, lines):
    show(tab, lines)
    for medium, width in [("screen", 1280), ("screen", 375), ("print", 700)]:
        tab.window.emulate_media(media=medium)
        tab.resize(width)
        assert not tab.scrolls_sideways()
        assert tab.misplaced_labels() == []
        assert [svg.bounding_box()["width"] > 300 for svg in tab.plots().values()] == [True] * 4


def test_a_page_that_lacks_something_says_so(tab):
    show(tab, [*JANUARY, "torn"], status=1)
    assert tab.texts(".warning") == [
        "This report is incomplete: history: skipped 1 unreadable line."
    ]


def test_a_period_without_jobs(tab):
    show(tab, JANUARY, "--month", "2025-01")
    assert "No job had a GPU in this period." in tab.window.inner_text("body")
