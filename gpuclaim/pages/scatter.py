"""Draws points, with error bars, between two axes."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from gpuclaim.pages import drawing, labels, scales
from gpuclaim.pages.document import Key
from gpuclaim.pages.drawing import FONT_SIZE

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Places run from 0 to 1, and the plot reaches this far beyond them.
MARGIN = 0.08
LABEL_ROOM = 13  # The widest that a tick's label should be, in units of the font's size.

_WIDTH, _HEIGHT = 270, 195
_LINE = 1.35 * FONT_SIZE
# More points than this are drawn as a picture inside the SVG, whose size does not grow with them.
_MOST_SHAPES = 500

Place = tuple[float, float]


class Axis(NamedTuple):
    name: str
    ticks: Mapping[float, str]  # Labels by their places, in rising order.


class Marker(NamedTuple):
    shape: str  # As matplotlib names it.
    size: float
    outline: str
    fill: str


class Series(NamedTuple):
    marker: Marker
    places: Sequence[Place]
    bars: Sequence[tuple[Place, Place]] = ()


def fits_across(ticks: Mapping[float, str]) -> bool:
    """Whether the labels have room side by side, below a plot."""
    length = 0.8 * _WIDTH / (1 + 2 * MARGIN) / FONT_SIZE
    sizes = [(labels.width(label) + 0.5) / length for label in ticks.values()]
    return not scales.is_crowded(list(ticks), sizes)


def plot(x: Axis, y: Axis, series: Sequence[Series], description: str) -> str:
    """Returns the plot as SVG. Later series lie on top of earlier ones."""
    # matplotlib cannot measure text in fonts that it lacks, so the margins are worked out here.
    height = max(_HEIGHT, 1.3 * _LINE * len(y.ticks) + 3 * _LINE)
    left = FONT_SIZE * max(map(labels.width, y.ticks.values())) + 9 + (_LINE + 2 if y.name else 0)
    right, top, bottom = 10, 8, 2 * _LINE + 10
    across, up = _WIDTH - left - right, height - top - bottom
    x_ticks = _thinned(x.ticks, across)

    def draw(figure: "Figure") -> None:
        axes = figure.add_axes((left / _WIDTH, bottom / height, across / _WIDTH, up / height))
        axes.set(xlim=(-MARGIN, 1 + MARGIN), ylim=(-MARGIN, 1 + MARGIN))
        axes.set_xticks(list(x_ticks), list(x_ticks.values()))
        axes.set_yticks(list(y.ticks), list(y.ticks.values()))
        axes.set_xlabel(labels.shorten(x.name, across / FONT_SIZE))
        axes.set_ylabel(labels.shorten(y.name, up / FONT_SIZE))
        axes.xaxis.set_label_coords(0.5, -(_LINE + 9) / up)
        axes.yaxis.set_label_coords((_LINE - left) / across, 0.5)
        for one in series:
            _draw_series(axes, one)

    return drawing.svg(_WIDTH, height, labels.showable(description), draw)


def key(series: Series, meaning: str) -> Key:
    """Returns a legend's entry, which shows the series within places from 0 to 1."""

    def draw(figure: "Figure") -> None:
        axes = figure.add_axes((0, 0, 1, 1), xlim=(0, 1), ylim=(0, 1))
        axes.set_axis_off()
        _draw_series(axes, series)

    return Key(drawing.svg(14, 14, meaning, draw), meaning)


def _thinned(ticks: Mapping[float, str], across: float) -> dict[float, str]:
    """Leaves out the labels that would touch the one before them."""
    length = across / (1 + 2 * MARGIN) / FONT_SIZE
    kept, free_from = {}, -1.0
    for place, label in ticks.items():
        half = labels.width(label) / 2 / length
        if place - half >= free_from:
            kept[place], free_from = label, place + half
    return kept


def _draw_series(axes: "Axes", series: Series) -> None:
    from matplotlib.collections import LineCollection

    marker, is_dense = series.marker, len(series.places) > _MOST_SHAPES
    if series.bars:
        bars = LineCollection(series.bars, colors=marker.outline, linewidths=1, alpha=0.55)
        bars.set_rasterized(is_dense)
        axes.add_collection(bars, autolim=False)
    axes.plot(
        [x for x, _ in series.places],
        [y for _, y in series.places],
        linestyle="none",
        marker=marker.shape,
        markersize=marker.size / 2 if is_dense else marker.size,
        markeredgecolor=marker.outline,
        markerfacecolor=marker.fill,
        markeredgewidth=0.5 if is_dense else 1,
        clip_on=False,
        rasterized=is_dense,
    )
