"""Tables whose cells are plain text, whatever users have put in them."""

from collections.abc import Iterable, Sequence

from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from gpuclaim.cli.plain import cell_text

_UNLIMITED_WIDTH = 10_000


def cell(value: object, style: str = "") -> Text:
    return Text(cell_text(value), style)


def table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Returns a table in which only the last column wraps."""
    result = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        result.add_column(header, no_wrap=header != headers[-1], overflow="fold")
    for row in rows:
        result.add_row(*(value if isinstance(value, Text) else cell(value) for value in row))
    return result


def show(content: RenderableType) -> None:
    console = Console()
    if console.is_terminal:
        console.print(content)
        return
    # In a pipe, one row stays one line.
    for line in Console(width=_UNLIMITED_WIDTH).render_lines(content, pad=False):
        print("".join(segment.text for segment in line).rstrip(), flush=True)
