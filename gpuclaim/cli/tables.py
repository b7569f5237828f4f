"""Tables, as text and as CSV. Text fits a terminal's width; in a pipe, a row is one line."""

import csv
import io
import itertools
import os
import re
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

import click

from gpuclaim.base.text import printable

_GAP, _INDENT = "  ", "     "
# Where the list separator is a semicolon, what follows one starts a cell too.
_FORMULA = re.compile(r'(^|;)(?=[\s"]*[-=+@])')
_NEGATIVE_NUMBER = r"-[0-9]*\.?[0-9]+([eE][-+]?[0-9]+)?"


class Table(NamedTuple):
    """`rows` is called more than once, so that a long table need not be kept in memory."""

    headers: Sequence[str]
    rows: Callable[[], Iterable[Sequence[object]]]
    numbers: Sequence[str] = ()
    """The headers of the columns that are aligned to the right."""
    keys: int = 1
    """How many of the first columns it takes to name a row."""
    has_remarks: bool = False
    """The last column is prose. Where it does not fit, it goes below its row."""
    is_grouped: bool = False
    """Where room is short, the first column's values become headings."""
    colours: Mapping[tuple[str, str], str] = MappingProxyType({})
    """The colour of a cell, by its header and text."""


def terminal_width() -> int | None:
    return shutil.get_terminal_size().columns if sys.stdout.isatty() else None


def show(table: Table) -> None:
    sys.stdout.writelines(f"{line}\n" for line in lines(table, terminal_width()))


def say(text: str) -> None:
    """Prints a line of prose. In a terminal, what does not fit goes on indented lines."""
    click.echo("\n".join(wrapped(text, terminal_width(), later=_INDENT)))


def wrapped(text: str, width: int | None, first: str = "", later: str = "") -> list[str]:
    """Breaks prose between words, and starts the lines with `first` and `later`."""
    if width is None:
        return [first + text]
    wrapper = textwrap.TextWrapper(
        width, first, later, break_long_words=False, break_on_hyphens=False
    )
    return wrapper.wrap(text)


def lines(table: Table, width: int | None) -> Iterator[str]:
    """Yields the lines. Columns that do not fit follow in further tables, each with the keys."""
    widths = [len(header) for header in table.headers]
    for row in table.rows():
        widths = list(map(max, widths, map(_width, map(_text, row))))
    columns = list(range(len(widths) - table.has_remarks))
    has_headings = table.is_grouped and len(_blocks(columns, table.keys, widths, width)) > 1
    blocks = _blocks(columns[has_headings:], table.keys, widths, width)
    for block in blocks:
        if block is not blocks[0]:
            yield ""
        with_remarks = table.has_remarks and block is blocks[-1]
        yield from _block_lines(table, {n: widths[n] for n in block}, width, with_remarks)


def _blocks(columns: list[int], keys: int, widths: list[int], width: int | None) -> list[list[int]]:
    """Divides the columns into runs that fit. Each starts with the first `keys` of them."""
    blocks = [columns[: keys + 1]]
    for column in columns[keys + 1 :]:
        needed = sum(widths[n] + len(_GAP) for n in blocks[-1]) + widths[column]
        if width is None or needed <= width:
            blocks[-1].append(column)
        else:
            blocks.append([*columns[:keys], column])
    return blocks


def _block_lines(
    table: Table, widths: dict[int, int], width: int | None, with_remarks: bool
) -> Iterator[str]:
    """Yields the header and the rows, for the columns in `widths`."""
    room = None if width is None else width - sum(each + len(_GAP) for each in widths.values())
    heading, in_colour = None, width is not None and not os.environ.get("NO_COLOR")
    for row in itertools.chain([table.headers], table.rows()):
        texts, is_header = list(map(_text, row)), row is table.headers
        if 0 not in widths and not is_header and texts[0] != heading:
            yield f"{(heading := texts[0])}:"
        cells = [_cell(table, n, texts[n], each, in_colour) for n, each in widths.items()]
        remark = texts[-1] if with_remarks else ""
        fits = room is None or _width(remark) <= room
        yield _GAP.join([*cells, remark if fits else ""]).rstrip()
        if not fits and not is_header:
            yield from wrapped(remark, width, _INDENT, _INDENT)


def _cell(table: Table, column: int, text: str, width: int, in_colour: bool) -> str:
    header, padding = table.headers[column], " " * (width - _width(text))
    if in_colour and (colour := table.colours.get((header, text))):
        text = click.style(text, fg=colour)
    return padding + text if header in table.numbers else text + padding


def _text(value: object) -> str:
    return "-" if value is None else printable(str(value))


def _width(text: str) -> int:
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def print_csv(headers: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Prints UTF-8, since the locale's encoding may lack some script."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerows(map(_inert, row) for row in itertools.chain([headers], rows))


def _inert(value: object) -> object:
    """Returns the value with a quote before any text that a spreadsheet would run as a formula."""
    if not isinstance(value, str):
        return value
    text = printable(value, keep_layout=True)
    if not _FORMULA.search(text) or re.fullmatch(_NEGATIVE_NUMBER, text):
        return text
    return _FORMULA.sub(r"\1'", text)
