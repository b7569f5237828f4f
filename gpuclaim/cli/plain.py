"""Plain tables and CSV, in which users' text stays text."""

import csv
import itertools
import re
import sys
from collections.abc import Iterable, Sequence

from gpuclaim.base.text import printable

_NEGATIVE_NUMBER = r"-[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?"


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a table in which nothing wraps. Unlike rich, it is quick for 100,000 rows."""
    lines = [[cell_text(value) for value in row] for row in (headers, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    sys.stdout.writelines("  ".join(map(str.ljust, line, widths)).rstrip() + "\n" for line in lines)


def print_csv(headers: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerows(map(_inert, row) for row in itertools.chain([headers], rows))


def cell_text(value: object) -> str:
    return "-" if value is None else printable(str(value))


def _inert(value: object) -> object:
    """Returns the value with a quote before any text that a spreadsheet would run as a formula."""
    if not isinstance(value, str) or re.fullmatch(_NEGATIVE_NUMBER, value):
        return value
    # Where the list separator is a semicolon, what follows one starts a cell too.
    parts = printable(value).split(";")
    return ";".join(
        f"'{part}" if part.lstrip(' "').startswith(("=", "+", "-", "@")) else part for part in parts
    )
