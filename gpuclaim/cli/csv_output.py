"""CSV in which users' text stays text."""

import csv
import itertools
import re
import sys
from collections.abc import Iterable, Sequence

from gpuclaim.base.text import printable

_NEGATIVE_NUMBER = r"-[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?"


def print_csv(headers: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerows(map(_inert, row) for row in itertools.chain([headers], rows))


def _inert(value: object) -> object:
    """Returns the value with a quote before any text that a spreadsheet would run as a formula."""
    if not isinstance(value, str) or re.fullmatch(_NEGATIVE_NUMBER, value):
        return value
    # Where the list separator is a semicolon, what follows one starts a cell too.
    parts = printable(value).split(";")
    return ";".join(
        f"'{part}" if part.lstrip(' "').startswith(("=", "+", "-", "@")) else part for part in parts
    )
