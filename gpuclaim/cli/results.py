"""gpuclaim results"""

import json
from collections import Counter
from collections.abc import Sequence
from typing import Any

import click

from gpuclaim.base.quoting import word
from gpuclaim.base.text import counted, printable
from gpuclaim.base.units import format_duration
from gpuclaim.cli import options, plain
from gpuclaim.cli.wording import example

Row = dict[str, Any]

HEADERS = ("Trial", "Status", "Exit", "Time", "Peak MiB")
_FIELDS = ("name", "status", "exit_status", "duration_seconds", "peak_gpu_memory_mib")
_LAST_FIELDS = ("cause", "log")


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
    own = _own_columns(rows, [reading.flat(row["result"]) for row in rows])
    if as_csv:
        fields = {key: [row.get(key) for row in rows] for key in (*_FIELDS, *_LAST_FIELDS)}
        columns = {**{key: fields[key] for key in _FIELDS}, **own, **fields}
        plain.print_csv(list(columns), zip(*columns.values(), strict=True))
        return
    cells = ([*figures(row), *(_short(c[n]) for c in own.values())] for n, row in enumerate(rows))
    plain.print_table([*HEADERS, *own], cells)
    print_failures(rows)
    print_counts([row["status"] for row in rows])


def figures(row: Row) -> list[object]:
    """Returns what goes under HEADERS."""
    name, status, exit_status, seconds, peak = map(row.get, _FIELDS)
    return [name, status, exit_status, None if seconds is None else format_duration(seconds), peak]


def print_failures(rows: Sequence[Row]) -> None:
    """Prints each cause. A path has a line of its own, so that it can be copied."""
    failures = [row for row in rows if "cause" in row]
    for row in failures:
        lines = [*(f"| {line}" for line in row["last_lines"]), word(row["log"])]
        click.echo(f"\n{row['name']}: {row['cause']}")
        click.echo("\n".join(f"  {printable(line)}" for line in lines))
    if failures:
        click.echo()


def print_counts(statuses: Sequence[str], remark: str = "") -> None:
    counts = ", ".join(f"{number} {status}" for status, number in Counter(statuses).items())
    click.echo(f"{counted(len(statuses), 'trial')}: {counts}{remark}")


def _own_columns(rows: Sequence[Row], reported: Sequence[Row]) -> dict[str, list[object]]:
    """Returns a column for each parameter and result. A name that is taken gets a prefix."""
    columns: dict[str, list[object]] = {}
    for prefix, records in (
        ("parameters.", [r["parameters"] for r in rows]),
        ("result.", reported),
    ):
        for key in dict.fromkeys(key for record in records for key in record):
            header = key
            while header in (*columns, *_FIELDS, *_LAST_FIELDS):
                header = prefix + header
            columns[header] = [_plain(record.get(key)) for record in records]
    return columns


def _plain(value: object) -> object:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict | bool) else value


def _short(value: object) -> object:
    if isinstance(value, float):
        return f"{value:.6g}"
    return f"{value[:39]}…" if isinstance(value, str) and len(value) > 40 else value
