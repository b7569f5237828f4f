"""Wording shared by messages, logs and tables."""

import re
from collections.abc import Iterable

_CONTROLS = r"\x00-\x1f\x7f-\x9f\ud800-\udfff"
# These break a line, or turn the text that follows around.
_LAYOUT = r"\u2028-\u202e\u2066-\u2069"


def printable(text: str, keep_layout: bool = False) -> str:
    """Spells out control characters, so that the text cannot forge a line or a colour.

    The spaces and joiners of any script stay. Where no terminal shows it, `keep_layout`.
    """
    if text.isprintable():
        return text
    return spelled_out(text, _CONTROLS if keep_layout else _CONTROLS + _LAYOUT)


def spelled_out(text: str, characters: str) -> str:
    """Writes the characters as escapes. They are given as within a pattern's brackets."""
    return re.sub(f"[{characters}]", lambda found: found[0].encode("unicode_escape").decode(), text)


def counted(count: int, noun: str) -> str:
    """Returns "1 GPU" or "2 GPUs"."""
    return f"{count} {noun}" if count == 1 else f"{count} {noun}s"


def comma_list(items: Iterable[object]) -> str:
    return ",".join(map(str, items))


def short_host(name: str) -> str:
    """Returns "node1" for "Node1.example.org"."""
    return name.partition(".")[0].lower()


def closest(word: str, choices: Iterable[str]) -> str | None:
    """Returns the choice that the word is most likely a misspelling of, if any is close."""
    import difflib

    close = difflib.get_close_matches(word.lower().replace("-", "_"), list(choices), 1, cutoff=0.7)
    return close[0] if close else None


def suggestion(word: str, choices: Iterable[str]) -> str:
    """Returns "; did you mean 'CHOICE'?" if one of the choices is close, and otherwise nothing."""
    return f"; did you mean {choice!r}?" if (choice := closest(word, choices)) else ""


def describe_exception(error: BaseException) -> str:
    """Returns the error's type and text on one line, as in "KeyError: 'name'"."""
    return " ".join(f"{type(error).__name__}: {error}".split())
