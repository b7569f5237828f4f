"""Plots a sweep's result against each of its parameters."""

import collections
import math
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuclaim.base.text import counted
from gpuclaim.pages import labels, scatter
from gpuclaim.pages.document import Figure, Key, Section
from gpuclaim.pages.drawing import BLUE, GOLD, INK, ORANGE
from gpuclaim.pages.scales import Scale
from gpuclaim.pages.scatter import MARGIN, Axis, Marker, Place, Series
from gpuclaim.sweep.views import Point

_SUCCEEDED = Marker("o", 5, BLUE, f"{BLUE}80")
_UNSUCCESSFUL = Marker("x", 5.5, ORANGE, f"{ORANGE}80")
_BEST = Marker("*", 12, INK, GOLD)

_MOST_CATEGORIES = 16
# A result that is this many times as large as the next smaller one has diverged.
_DIVERGED = 100
_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?", re.ASCII | re.IGNORECASE)


class _Mark(NamedTuple):
    """A point, and where it lies along the result's axis."""

    point: Point
    place: float
    bar: tuple[float, float] | None
    is_off_scale: bool
    is_best: bool


class _Layout(NamedTuple):
    """Where a parameter's values lie along their axis."""

    axis: Axis
    places: Mapping[str | None, float]  # None stands for a trial that lacks the parameter.
    is_sideways: bool = False  # The values are listed down the side, where labels have more room.
    note: str = ""


def section(result: str | None, points: Sequence[Point], is_ranked: bool) -> Section:
    """Returns a plot for each parameter that varies, with notes on what they cannot show."""
    if result is None or not points:
        return Section("Plots", ["No trial has reported a number, so there is nothing to plot."])
    heading = f"{result} against each parameter"
    finite = [point for point in points if math.isfinite(point.value)]
    notes = _not_drawn(points)
    if not finite:
        return Section(heading, notes)
    names = dict.fromkeys(name for point in points for name in point.parameters)
    values = {name: list(dict.fromkeys(p.parameters.get(name) for p in points)) for name in names}
    varying = [name for name in names if len(values[name]) > 1]
    if not varying:
        return Section(heading, [*notes, "No parameter varies, so there is nothing to plot."])

    best = points[0] if is_ranked and points[0].succeeded and points[0] is finite[0] else None
    axis, marks = _place_results(result, finite, best)
    if off_scale := [mark.point.value for mark in marks if mark.is_off_scale]:
        notes.append(
            f"Off the scale, and drawn at its edge: {counted(len(off_scale), 'result')}, "
            f"reaching {max(off_scale, key=abs):.3g}."
        )
    figures = [_figure(name, _lay_out(name, values[name]), axis, marks) for name in varying]
    return Section(heading, notes, _legend(marks), figures)


def _not_drawn(points: Sequence[Point]) -> list[str]:
    nans = sum(math.isnan(point.value) for point in points)
    infinities = sum(math.isinf(point.value) for point in points)
    kinds = [f"{n} {kind}" for n, kind in [(nans, "NaN"), (infinities, "infinite")] if n]
    if not kinds:
        return []
    total = counted(len(points), "result")
    return [f"Not drawn: {nans + infinities} of {total} ({', '.join(kinds)})."]


def _place_results(
    result: str, points: Sequence[Point], best: Point | None
) -> tuple[Axis, list[_Mark]]:
    limit = _largest_on_scale(points, best)
    shown = [point for point in points if abs(point.value) <= limit]
    scale = Scale([p.value for p in shown], [end for p in shown for end in _bar_ends(p)])

    def place(number: float) -> float:
        return min(max(scale.place(number), -MARGIN), 1 + MARGIN)

    marks = []
    for point in points:
        if abs(point.value) > limit:
            edge = 1 + MARGIN if point.value > 0 else -MARGIN
            marks.append(_Mark(point, edge, None, True, point is best))
        else:
            ends = _bar_ends(point)
            bar = (place(ends[0]), place(ends[1])) if ends else None
            marks.append(_Mark(point, place(point.value), bar, False, point is best))
    return Axis(_axis_name(result, scale), scale.round_ticks()), marks


def _largest_on_scale(points: Sequence[Point], best: Point | None) -> float:
    """Returns the size above which results have diverged, and would flatten the others.

    Most results may be that large only if the best is not among them.
    """
    sizes = sorted(abs(point.value) for point in points)
    for count, size in enumerate(sizes[1:-1], 2):
        keeps_enough = 2 * count >= len(sizes) or (best is not None and abs(best.value) <= size)
        if size and keeps_enough and sizes[count] / size >= _DIVERGED:
            return size
    return sizes[-1]


def _bar_ends(point: Point) -> list[float]:
    if point.spread is None or not point.spread > 0:
        return []
    return [point.value - point.spread, point.value + point.spread]


def _axis_name(name: str, scale: Scale) -> str:
    return f"{name} (log scale)" if scale.is_logarithmic else name


def _lay_out(name: str, values: Sequence[str | None]) -> _Layout:
    numbers = {value: float(value) for value in values if value and _NUMBER.fullmatch(value)}
    # 3.1 and 3.10 are one number, so such values are names.
    if len({number for number in numbers.values() if math.isfinite(number)}) < len(values):
        return _lay_out_categories(name, values)
    scale = Scale(numbers.values())
    places = {value: scale.place(numbers[value]) for value in sorted(numbers, key=float)}
    typed = {place: value for value, place in places.items()}
    is_legible = scatter.fits_across(typed) and max(map(len, numbers)) <= 8
    axis = Axis(_axis_name(name, scale), typed if is_legible else scale.round_ticks())
    return _Layout(axis, dict(places.items()))


def _lay_out_categories(name: str, values: Sequence[str | None]) -> _Layout:
    """Gives each value a place. If there are too many, the later ones share the last place."""
    has_rest = len(values) > _MOST_CATEGORIES
    named = sorted(values[: _MOST_CATEGORIES - 1] if has_rest else values, key=_natural_order)
    texts = ["(not set)" if value is None else value or "(empty)" for value in named]
    texts = labels.shorten_all(texts, scatter.LABEL_ROOM)
    note = ""
    if has_rest:
        texts.append(f"({len(values) - len(named):,} others)")
        note = f"Of {len(values):,} values, only the first {len(named)} are named."
    spots = [(index + 0.5) / len(texts) for index in range(len(texts))]
    is_sideways = not scatter.fits_across(dict(zip(spots, texts, strict=True)))
    if is_sideways:
        spots.reverse()
    places = dict.fromkeys(values, spots[-1]) | dict(zip(named, spots, strict=False))
    axis = Axis("" if is_sideways else name, dict(sorted(zip(spots, texts, strict=True))))
    return _Layout(axis, places, is_sideways, note)


def _natural_order(value: str | None) -> list[tuple[int, str]]:
    """Puts 3.9 before 3.10, and resnet50 before resnet101."""
    parts = re.split(r"([0-9]+)", value or "")
    return [(len(part) if index % 2 else 0, part) for index, part in enumerate(parts)]


def _figure(name: str, layout: _Layout, result: Axis, marks: Sequence[_Mark]) -> Figure:
    def at(mark: _Mark, place: float) -> Place:
        along = layout.places[mark.point.parameters.get(name)]
        return (place, along) if layout.is_sideways else (along, place)

    groups = collections.defaultdict(list)
    for mark in sorted(marks, key=lambda mark: (mark.is_best, not mark.point.succeeded)):
        groups[_marker(mark, layout.is_sideways)].append(mark)
    series = [
        Series(
            marker,
            [at(mark, mark.place) for mark in group],
            [(at(mark, mark.bar[0]), at(mark, mark.bar[1])) for mark in group if mark.bar],
        )
        for marker, group in groups.items()
    ]
    x, y = (result, layout.axis) if layout.is_sideways else (layout.axis, result)
    return Figure(name, scatter.plot(x, y, series, f"{result.name} against {name}"), layout.note)


def _marker(mark: _Mark, is_sideways: bool) -> Marker:
    marker = _BEST if mark.is_best else _SUCCEEDED if mark.point.succeeded else _UNSUCCESSFUL
    if not mark.is_off_scale:
        return marker
    lower, higher = "<>" if is_sideways else "v^"
    return marker._replace(shape=higher if mark.place > 1 else lower, size=7)


def _legend(marks: Sequence[_Mark]) -> list[Key]:
    meanings: dict[str, _Mark] = {}
    for mark in sorted(marks, key=lambda m: (m.is_off_scale, not m.is_best, not m.point.succeeded)):
        meaning = "succeeded" if mark.point.succeeded else "failed or incomplete"
        meaning = "best" if mark.is_best else meaning
        meanings.setdefault(f"{meaning}, off the scale" if mark.is_off_scale else meaning, mark)
    middle = [(0.5, 0.5)]
    keys = [scatter.key(Series(_marker(m, False), middle), text) for text, m in meanings.items()]
    if any(mark.bar for mark in marks):
        bar = Series(_SUCCEEDED, middle, [((0.5, 0.0), (0.5, 1.0))])
        keys.append(scatter.key(bar, "mean ± standard deviation"))
    return keys
