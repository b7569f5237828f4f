"""Writes text into a bash script so that it stays text."""

import os
import re
from collections.abc import Iterable

from gpuclaim.base.errors import RequestError

_WIDTH = 88
_ESCAPES = {"\\": r"\\", "'": r"\'", "\n": r"\n", "\t": r"\t"}
_CURLY_QUOTES = "\u2018\u2019\u201c\u201d"


def word(text: object) -> str:
    """Returns the text as one word of bash, on one line.

    qsub obeys a `#$` at the start of any line, even inside quotes.
    """
    text = str(text)
    if re.fullmatch(r"[\w@%+=:,./-]+", text, re.ASCII):
        return text
    if text.isprintable() and not re.search(rf"^~|[$`\\'{_CURLY_QUOTES}]", text):
        return f"'{text}'"
    return f"$'{''.join(map(_escaped, text))}'"


def _escaped(character: str) -> str:
    if character.isprintable() and character not in _CURLY_QUOTES:
        return _ESCAPES.get(character, character)
    return _ESCAPES.get(character) or "".join(f"\\x{byte:02x}" for byte in os.fsencode(character))


def words(texts: Iterable[object]) -> str:
    """Returns a command, folded where it is long, and by preference before an option."""
    phrases: list[str] = []
    for text in map(word, texts):
        if phrases and not text.startswith("-") and len(phrases[-1]) + len(text) < _WIDTH:
            phrases[-1] += f" {text}"
        else:
            phrases.append(text)
    lines: list[str] = []
    for phrase in phrases:
        if lines and len(lines[-1]) + len(phrase) < _WIDTH:
            lines[-1] += f" {phrase}"
        else:
            lines.append(phrase)
    return " \\\n    ".join(lines)


def directive(text: str) -> str:
    """Returns a value for a `#$` or `#SBATCH` line, where there is no escaping."""
    if not text.isprintable() or re.search(r"""["'\\#]""", text):
        raise RequestError(f"{text!r} has a quote, backslash or #, which no directive can hold")
    return f'"{text}"' if " " in text else text
