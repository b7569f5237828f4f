"""What the browser makes of a sweep's page."""

import itertools
import math

import pytest

from gpuclaim.sweep.page import Point
from tests.browser.tab import BLUE, GOLD, ORANGE
from tests.unit.page_contents import MARKUP, SCRIPTS, against, content, everywhere, sampled, typical

AWKWARD = [*MARKUP, *SCRIPTS, "W" * 500, "学" * 200, "two\nlines"]
ELEMENTS = "() => [...new Set([...document.querySelectorAll('*')].map(e => e.localName))].sort()"


def gaps(marks, along="x"):
    return [abs(second[along] - first[along]) for first, second in itertools.pairwise(marks)]


def test_the_page_has_the_table_and_a_plot_for_each_parameter_that_varies(tab):
    sweep = typical()
    tab.show(sweep)
    assert tab.window.title() == "runs"
    assert tab.table() == [sweep.headers, *sweep.rows]
    assert list(zip(tab.texts("dt"), tab.texts("dd"), strict=True)) == sweep.facts
    assert tab.texts(".warning") == sweep.notes
    assert tab.texts("pre") == ["Traceback:\n  RuntimeError: out of memory"]
    assert list(tab.plots()) == ["lr", "optimizer", "batch"]
    assert [len(tab.marks(name)) for name in tab.plots()] == [24, 24, 24]


def test_only_numbers_are_aligned_to_the_right(tab):
    tab.show(typical())
    sides = "cells => cells.map(cell => getComputedStyle(cell).textAlign)"
    found = tab.window.locator("tbody tr:first-child td").evaluate_all(sides)
    assert found == ["left", "right", "left", "right", "right", "right"]


def test_plots_share_no_id_and_refer_only_to_their_own(tab):
    tab.show(content([Point({"a": v, "b": v}, float(v), 0.1, True) for v in "123"]))
    ids = tab.window.locator("[id]").evaluate_all("all => all.map(element => element.id)")
    assert len(ids) == len(set(ids)) > 6
    is_own = "use => use.closest('svg').getElementById(use.href.baseVal.slice(1)) !== null"
    assert set(tab.window.locator("use").evaluate_all(f"all => all.map({is_own})")) == {True}


@pytest.mark.parametrize("text", [*MARKUP, *SCRIPTS], ids=range(len(MARKUP) + len(SCRIPTS)))
def test_text_stays_text(tab, text):
    tab.show(everywhere(["one", "two"]))
    harmless = tab.window.evaluate(ELEMENTS)
    tab.show(everywhere([text, "two"]))
    assert tab.window.evaluate(ELEMENTS) == harmless
    assert tab.window.evaluate("window.ran") is None
    name = f"{text} two"
    assert tab.window.title() == name
    assert tab.table() == [[name], [text], ["two"]]
    for selector in ("dt", "dd", ".warning", "h3", "article p", "pre"):
        assert tab.texts(selector) == [text, "two"]
    assert text in tab.labels(name) or any(
        label.startswith(text[:5]) and label.endswith(text[-5:]) for label in tab.labels(name)
    )


def test_what_cannot_be_shown_is_spelled_out(tab):
    tab.show(everywhere(["a\0\x1b[1m", "\udc80\u202eb"]))
    spelled = [r"a\x00\x1b[1m", r"\udc80\u202eb"]
    assert tab.texts("td") == spelled
    assert set(spelled) <= set(tab.labels(" ".join(spelled)))


def test_the_policy_stops_a_script_that_was_added_to_the_file(tab, tmp_path):
    tab.show(typical())
    changed = tmp_path / "changed.html"
    changed.write_text((tmp_path / "page.html").read_text().replace("<main>", f"{MARKUP[0]}<main>"))
    tab.window.goto(changed.as_uri())
    assert tab.texts("script") == ["window.ran = 1"]
    assert tab.window.evaluate("window.ran") is None


@pytest.mark.parametrize(
    "sweep", [typical(), everywhere(AWKWARD), sampled(60, 12)], ids=["typical", "awkward", "wide"]
)
def test_the_page_fits_a_desktop_a_phone_and_paper(tab, sweep):
    tab.show(sweep)
    for medium, width in [("screen", 1280), ("screen", 375), ("print", 700)]:
        tab.window.emulate_media(media=medium)
        tab.resize(width)
        assert not tab.scrolls_sideways()
        assert tab.misplaced_labels() == []
        assert min(svg.bounding_box()["width"] for svg in tab.plots().values()) > 300
    is_whole = "box => box.scrollWidth <= box.clientWidth && box.scrollHeight <= box.clientHeight"
    assert tab.window.locator(".table").evaluate(is_whole)


@pytest.mark.parametrize(
    ("values", "name"),
    [
        (["1e-4", "1e-3", "0.01", "0.1"], "x (log scale)"),
        (["0", "1e-5", "1e-4", "1e-3", "1e-2"], "x (log scale)"),
        (["16", "32", "64", "128"], "x (log scale)"),
        (["1", "101", "201", "301"], "x"),
        (["-1e308", "0", "1e308"], "x"),
        (["3.1", "3.9", "3.10"], "x"),
        (["8", "64,64", "auto"], "x"),
    ],
)
def test_the_axis_suits_the_values(tab, values, name):
    tab.show(against(values[::-1]))
    assert tab.labels("x")[: len(values) + 1] == [*values, name]
    steps = gaps(tab.marks("x"))
    assert steps == pytest.approx([steps[0]] * (len(values) - 1), abs=1)


def test_numbers_lie_as_far_apart_as_they_are(tab):
    tab.show(against(["1", "2", "5"], [10.0, 13.0, 14.0], is_ranked=False))
    marks = tab.marks("x")
    across, up = gaps(marks), gaps(marks, "y")
    assert (across[1] / across[0], up[0] / up[1]) == pytest.approx((3, 3), rel=0.01)
    assert marks[0]["y"] > marks[1]["y"]


@pytest.mark.parametrize(("is_ranked", "first"), [(True, GOLD), (False, BLUE)])
def test_the_best_and_the_unsuccessful_stand_out(tab, is_ranked, first):
    points = [Point({"x": x}, float(x), None, x != "3") for x in "123"]
    tab.show(content(points, is_ranked=is_ranked))
    assert [mark["fill"] for mark in tab.marks("x")] == [first, BLUE, ORANGE]
    assert tab.texts(".legend li") == ["best"] * is_ranked + ["succeeded", "failed or incomplete"]


def test_a_failure_is_never_the_best(tab):
    tab.show(content([Point({"x": x}, float(x), None, False) for x in "12"]))
    assert [mark["fill"] for mark in tab.marks("x")] == [ORANGE, ORANGE]


def test_an_error_bar_reaches_one_deviation_each_way(tab):
    tab.show(against(["1", "2"], [1.0, 2.0], spread=0.25, is_ranked=False))
    heights = "bars => bars.map(bar => bar.getBoundingClientRect().height)"
    bars = tab.plots()["x"].locator("path[style*='stroke-opacity']").evaluate_all(heights)
    (one,) = gaps(tab.marks("x"), "y")
    assert bars == pytest.approx([one / 2, one / 2], abs=1)


@pytest.mark.parametrize("diverged", [[1e30], [-1e308], [1e12, 1e20, 1e25, 1e30]])
def test_diverged_results_do_not_flatten_the_others(tab, diverged):
    tab.show(against("1234567", [0.3, 0.4, 0.5, *diverged]))
    marks = tab.marks("x")
    assert len(marks) == 3 + len(diverged)
    assert min(gaps(marks[:3], "y")) > 50
    (note,) = tab.texts(".note")
    assert f"at its edge: {len(diverged)} result" in note


def test_results_that_cannot_be_drawn_are_counted(tab):
    tab.show(against("12345", [1.0, 2.0, math.inf, -math.inf, math.nan]))
    assert len(tab.marks("x")) == 2
    assert tab.texts(".note") == ["Not drawn: 3 of 5 results (1 NaN, 2 infinite)."]


@pytest.mark.parametrize(
    ("sweep", "note"),
    [
        (against("12", result=None), "No trial has reported a number"),
        (against("12", [math.nan, math.nan]), "Not drawn: 2 of 2 results"),
        (against("1"), "No parameter varies"),
    ],
)
def test_a_page_without_plots_says_why(tab, sweep, note):
    tab.show(sweep)
    assert tab.plots() == {}
    assert tab.texts(".note")[0].startswith(note)
    assert tab.table()[1:] == sweep.rows


def test_long_values_can_be_told_apart(tab):
    tab.show(against([f"/scratch/alice/data/v{n}/imagenet/train/shards" for n in (1, 2)]))
    assert [label[:5] for label in tab.labels("x") if "…" in label] == ["…a/v2", "…a/v1"]


def test_a_trial_that_lacks_the_parameter_is_drawn(tab):
    tab.show(content([Point({"x": "1"}, 1.0, None, True), Point({}, 2.0, None, True)]))
    assert tab.labels("x")[:2] == ["(not set)", "1"]
    assert len(tab.marks("x")) == 2


def test_of_a_thousand_categories_the_first_are_named(tab):
    tab.show(against([f"run{number}" for number in range(1000)]))
    assert {"run0", "run14", "(985 others)"} <= set(tab.labels("x"))
    assert tab.misplaced_labels() == []
    assert tab.plots()["x"].locator("image").first.is_visible()
    assert tab.window.locator("tbody tr").count() == 1000
