"""gpuclaim report"""

import sys
from collections.abc import Iterable
from typing import Any

import click

from gpuclaim.base.text import counted, printable
from gpuclaim.cli import options, plain
from gpuclaim.cli.wording import example

_FIGURES = ("claims", "gpu_hours", "upper_bound_gpu_hours", "utilization_percent", "idle_gpu_hours")
_HEADERS = ("Claims", "GPU-hours", "Utilisation", "Idle GPU-hours")


@click.command(epilog=example("report --since 30d --by user"))
@click.option("--since", metavar="WHEN", help="A duration such as 30d, or a date.")
@click.option("--by", type=click.Choice(["user", "job", "gpu"]), default="user", show_default=True)
@options.as_json
@options.as_csv
@click.argument("files", nargs=-1, type=click.Path())
def report(since: str | None, by: str, as_json: bool, as_csv: bool, files: tuple[str, ...]) -> None:
    """Sum up GPU use from this node's history, or from FILES."""
    from gpuclaim.admin.report import summarise

    options.refuse_two_formats(as_json, as_csv)
    summary = summarise(files, by, since)
    for path, count in summary.skipped.items():
        click.echo(f"gpuclaim: {path}: skipped {counted(count, 'unreadable line')}", err=True)
    if as_json:
        options.print_json_rows(
            {"by": by, "skipped_lines": sum(summary.skipped.values())}, "rows", summary.rows()
        )
    elif as_csv:
        plain.print_csv([*summary.columns, *_FIGURES], (row.values() for row in summary.rows()))
    else:
        _print_table(summary.columns, summary.rows())


def _print_table(columns: tuple[str, ...], rows: Iterable[dict[str, Any]]) -> None:
    """Lays the table out by hand, since rich takes minutes over a row for each of 100,000 jobs."""
    lines, bounded = [[*map(str.capitalize, columns), *_HEADERS]], False
    for row in rows:
        rate, idle = row["utilization_percent"], row["idle_gpu_hours"]
        prefix = "<= " if row["upper_bound_gpu_hours"] else ""
        bounded = bounded or bool(prefix)
        names = [printable(row[column] or "?") for column in columns]
        use = ("?", "?") if rate is None else (f"{rate:.0f}%", f"{idle:.2f}")
        lines.append([*names, str(row["claims"]), f"{prefix}{row['gpu_hours']:.2f}", *use])
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    layout = "  ".join(
        f"{{:{'<' if n < len(columns) else '>'}{width}}}" for n, width in enumerate(widths)
    )
    sys.stdout.writelines(layout.format(*line) + "\n" for line in lines)
    if bounded:
        print("<= includes jobs that ended without an epilog, counted until that was noticed")
