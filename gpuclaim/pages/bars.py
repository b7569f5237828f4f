"""Draws bars that show a whole, and the part of it that was put to use."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from gpuclaim.pages import drawing, labels
from gpuclaim.pages.document import Key
from gpuclaim.pages.drawing import BLUE, FONT_SIZE, INK
from gpuclaim.pages.scales import Scale

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PALE = "#b9d4ec"
_WIDTH, _WIDE, _HEIGHT = 270, 300, 150
_LINE, _ROW, _LABEL_ROOM = 1.35 * FONT_SIZE, 16, 9
_MOST_DATES = 5


class Bar(NamedTuple):
    label: str
    whole: float
    part: float


def over_time(bars: Sequence[Bar], limits: Sequence[float], description: str) -> str:
    """Returns upright bars side by side, below a line that shows each one's limit."""
    ticks, top = _ticks(max([*limits, *(bar.whole for bar in bars)]))
    left = FONT_SIZE * max(map(labels.width, ticks.values())) + 9
    places = range(len(bars))
    named = places[:: -(-len(bars) // _MOST_DATES)]

    def draw(figure: "Figure") -> None:
        axes = _axes(figure, _WIDE, _HEIGHT, left, right=20)
        axes.bar(places, [bar.whole for bar in bars], color=PALE)
        axes.bar(places, [bar.part for bar in bars], color=BLUE)
        edges = [place - 0.5 for place in range(len(bars) + 1)]
        axes.stairs(limits, edges, baseline=None, color=INK, linewidth=1, linestyle="--")
        axes.set(xlim=(edges[0], edges[-1]), ylim=(0, top))
        axes.set_xticks(named, [bars[place].label for place in named])
        axes.set_yticks(list(ticks), list(ticks.values()))
        axes.xaxis.grid(False)

    return drawing.svg(_WIDE, _HEIGHT, description, draw)


def ranking(bars: Sequence[Bar], description: str) -> str:
    """Returns bars that lie below each other, with the first at the top."""
    names = labels.shorten_all([bar.label for bar in bars], _LABEL_ROOM)
    ticks, top = _ticks(max(bar.whole for bar in bars))
    if max(map(len, ticks.values())) > 4:
        ticks = dict(list(ticks.items())[::2])
    left = FONT_SIZE * max(map(labels.width, names)) + 9
    height, places = _ROW * max(len(bars), 3) + _LINE + 16, range(len(bars))

    def draw(figure: "Figure") -> None:
        axes = _axes(figure, _WIDTH, height, left, right=20)
        axes.barh(places, [bar.whole for bar in bars], height=0.7, color=PALE)
        axes.barh(places, [bar.part for bar in bars], height=0.7, color=BLUE)
        axes.set(xlim=(0, top), ylim=(len(bars) - 0.4, -0.6))
        axes.set_xticks(list(ticks), list(ticks.values()))
        axes.set_yticks(places, names)
        axes.yaxis.grid(False)

    return drawing.svg(_WIDTH, height, description, draw)


def key(colour: str | None, meaning: str) -> Key:
    """Returns a legend's entry for bars of that colour, or with None for the limit's line."""

    def draw(figure: "Figure") -> None:
        axes = figure.add_axes((0, 0, 1, 1), xlim=(0, 1), ylim=(0, 1))
        axes.set_axis_off()
        if colour:
            axes.bar(0.5, 0.7, width=0.7, bottom=0.15, color=colour)
        else:
            axes.axhline(0.5, color=INK, linewidth=1, linestyle="--")

    return Key(drawing.svg(14, 14, meaning, draw), meaning)


def _ticks(largest: float) -> tuple[dict[float, str], float]:
    """Returns the labels of round numbers from 0, and where the axis ends."""
    largest = largest or 1.0
    ticks = {place * largest: label for place, label in Scale([0, largest]).round_ticks().items()}
    return ticks, 1.06 * largest


def _axes(figure: "Figure", width: float, height: float, left: float, right: float) -> "Axes":
    bottom, top = _LINE + 8, 8
    across, up = width - left - right, height - top - bottom
    return figure.add_axes((left / width, bottom / height, across / width, up / height))
