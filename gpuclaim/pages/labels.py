"""Makes any text fit to be shown, on a page or in a plot."""

import itertools
import unicodedata
from collections.abc import Sequence

from gpuclaim.base.text import spelled_out

# Control characters, marks that reorder the text after them, and what UTF-8 or XML cannot hold.
_UNSHOWABLE = r"\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff"


def showable(text: str) -> str:
    """Spells out the characters that cannot be shown. Tabs and line breaks stay."""
    return spelled_out(text, _UNSHOWABLE)


def width(text: str) -> float:
    """Estimates how wide a browser draws the text, in units of the font's size."""
    return sum(map(_character_width, text))


def shorten(text: str, room: float) -> str:
    """Returns the text on one line, without its middle if it is wider than `room`."""
    text = showable(text).replace("\n", r"\n").replace("\t", r"\t")
    if _start(text, room) == text:
        return text
    half = (room - 1) / 2
    return f"{_start(text, half)}…{_start(text[::-1], half)[::-1]}"


def shorten_all(texts: Sequence[str], room: float) -> list[str]:
    """Shortens each text. If some would then look alike, the start that they share goes first."""
    short = [shorten(text, room) for text in texts]
    for label in set(short):
        alike = [index for index, other in enumerate(short) if other == label]
        if len(alike) > 1:
            columns = zip(*(texts[index] for index in alike), strict=False)
            shared = len(list(itertools.takewhile(lambda column: len(set(column)) == 1, columns)))
            for index in alike:
                short[index] = shorten(f"…{texts[index][max(shared - 3, 0) :]}", room)
    return short


def _start(text: str, room: float) -> str:
    for index, character in enumerate(text):
        room -= _character_width(character)
        if room < 0:
            return text[:index]
    return text


def _character_width(character: str) -> float:
    if unicodedata.east_asian_width(character) in "WF":
        return 1.25
    if character in "mwMW@%…":
        return 1.0
    return 0.75 if character.isupper() else 0.6
