"""gpuclaim results"""

import json
import os
from collections import Counter
from collections.abc import Sequence
from typing import Any

import click

from gpuclaim.base.quoting import word
from gpuclaim.base.text import counted, printable
from gpuclaim.base.units import format_duration
from gpuclaim.cli import options, tables
from gpuclaim.cli.options import example
from gpuclaim.cli.tables import print_csv

Row = dict[str, Any]

HEADERS = ("Trial", "Status", "Exit", "Time", "Peak MiB")


@click.command(epilog=example("results runs/a --sort loss"))
@click.argument("folder", type=click.Path())
@click.option("--sort", metavar="KEY", help="Rank by a result or a parameter. -KEY is downwards.")
@options.as_json
@options.as_csv
def results(folder: str, sort: str | None, as_json: bool, as_csv: bool) -> None:
    """Show how the trials in a sweep's FOLDER went. It changes nothing.

    A trial reports by writing a JSON object to $GPUCLAIM_TRIAL/result.json.
    """
    from gpuclaim.sweep import reading
    from gpuclaim.sweep.folder import SweepFolder

    options.refuse_two_formats(as_json, as_csv)
    sweep = SweepFolder(folder)
    rows = list(reading.rows(sweep, sweep.trials()))
    for row in (row for row in rows if "result_error" in row):
        click.echo(f"gpuclaim: {row['name']}: result.json: {row['result_error']}", err=True)
    if sort is not None:
        rows = reading.ranked(rows, sort)
    if as_json:
        options.print_json_rows({}, "trials", rows)
        return
    own = {key: list(map(_plain, values)) for key, values in reading.own_columns(rows).items()}
    if as_csv:
        first = {key: [row[key] for row in rows] for key in reading.FIGURES}
        last = {key: [row.get(key) for row in rows] for key in ("cause", "log")}
        columns = {**first, **own, **last}
        print_csv(list(columns), zip(*columns.values(), strict=True))
        return
    cells = [[*figures(row), *(_short(c[n]) for c in own.values())] for n, row in enumerate(rows)]
    tables.show(tables.Table([*HEADERS, *own], lambda: cells))
    print_failures(rows)
    print_counts([row["status"] for row in rows])


def figures(row: Row) -> list[object]:
    """Returns what goes under HEADERS."""
    seconds, peak = row.get("duration_seconds"), row.get("peak_gpu_memory_mib")
    time = None if seconds is None else format_duration(seconds)
    return [row["name"], row["status"], row.get("exit_status"), time, peak]


def print_failures(rows: Sequence[Row]) -> None:
    """Prints each cause. A path has a line of its own, so that it can be copied."""
    failures = [row for row in rows if "cause" in row]
    for row in failures:
        lines = [f"| {line}" for line in row["last_lines"]]
        lines += [word(row["log"])] if os.path.exists(row["log"]) else []
        click.echo("\n  ".join([f"\n{row['name']}: {row['cause']}", *map(printable, lines)]))
    if failures:
        click.echo()


def print_counts(statuses: Sequence[str], remark: str = "") -> None:
    counts = ", ".join(f"{number} {status}" for status, number in Counter(statuses).items())
    click.echo(f"{counted(len(statuses), 'trial')}: {counts}{remark}")


def _plain(value: object) -> object:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict | bool) else value


def _short(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6g}"
    return f"{value[:39]}…" if isinstance(value, str) and len(value) > 40 else value
