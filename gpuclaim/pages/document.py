"""What a page is made of, and how it becomes a file."""

import contextlib
import os
import re
import stat
from collections.abc import Sequence
from typing import BinaryIO, NamedTuple

import jinja2

from gpuclaim.base import files
from gpuclaim.base.errors import RequestError
from gpuclaim.pages import labels

_NUMBER = re.compile(r"[-+]?(\.?\d[\d.,:]*(e[-+]?\d+)?|nan|inf)( ?\S{1,3}| ± \S+)?", re.IGNORECASE)


class Figure(NamedTuple):
    caption: str
    svg: str  # From `drawing.svg`. Everything else on a page is taken as plain text.
    note: str = ""
    is_wide: bool = False


class Key(NamedTuple):
    """One entry of the legend that a section's figures share."""

    svg: str
    meaning: str


class Table(NamedTuple):
    headers: Sequence[str]
    rows: Sequence[Sequence[str]]

    def number_columns(self) -> list[int]:
        """Returns the columns that hold mostly numbers, counted from 1."""
        columns = enumerate(zip(*self.rows, strict=False), 1)
        return [place for place, cells in columns if _are_mostly_numbers(cells)]

    def width(self) -> int:
        """Estimates the table's width in units of the font's size. Long cells wrap."""
        longest = (max(cells, key=len) for cells in zip(self.headers, *self.rows, strict=False))
        return round(sum(labels.width(cell[:40]) + 1.2 for cell in longest))


class Excerpt(NamedTuple):
    """Some lines of a log, under a heading."""

    heading: str
    remark: str
    lines: Sequence[str]


class Section(NamedTuple):
    heading: str
    notes: Sequence[str] = ()
    legend: Sequence[Key] = ()
    figures: Sequence[Figure] = ()
    tables: Sequence[Table] = ()
    excerpts: Sequence[Excerpt] = ()


class Page(NamedTuple):
    title: str
    summary: str
    facts: Sequence[tuple[str, str]]
    notes: Sequence[str]
    sections: Sequence[Section]


def write(path: str, page: Page) -> None:
    """Writes the page. A file that is there already stays as it is unless that succeeds."""
    if not os.path.basename(path) or os.path.isdir(path):
        raise RequestError(f"cannot write the page to {path!r}: it names a folder", "name a file")
    html = _render(page).encode()
    with files.explained("write", path), _open(path) as file:
        file.write(html)


def _render(page: Page) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("gpuclaim.pages", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return labels.showable(environment.get_template("page.html.j2").render(page=page)) + "\n"


def _open(path: str) -> contextlib.AbstractContextManager[BinaryIO]:
    """Opens a file to be replaced, behind any link. A pipe or a device is written to as it is."""
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return files.replacing(os.path.realpath(path))
    if _is_standard_output(status):
        return open(1, "wb", closefd=False)
    if not stat.S_ISREG(status.st_mode):
        return open(path, "wb")
    if status.st_size and not path.lower().endswith((".html", ".htm")):
        # `--html *.jsonl` is an easy slip.
        raise RequestError(f"{path} exists, and is not named as a page", "give --html a new name")
    os.close(os.open(path, os.O_WRONLY))  # Replacing would pass over a file's write protection.
    return files.replacing(os.path.realpath(path), stat.S_IMODE(status.st_mode))


def _is_standard_output(status: os.stat_result) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samestat(status, os.fstat(1))
    return False


def _are_mostly_numbers(cells: Sequence[str]) -> bool:
    filled = [cell for cell in cells if cell not in ("", "-")]
    return 2 * sum(len(c) < 50 and bool(_NUMBER.fullmatch(c)) for c in filled) > len(filled)
