"""gpuclaim results"""

import os
import sys
from collections import Counter
from collections.abc import Sequence
from typing import Any

import click

from gpuclaim.base.quoting import word
from gpuclaim.base.text import counted, printable
from gpuclaim.cli import options, tables
from gpuclaim.cli.options import example

Row = dict[str, Any]


@click.command(epilog=example("results runs/a --sort loss --mean-over seed --top 5"))
@click.argument("folder", type=click.Path())
@click.option("--sort", metavar="KEY", help="Rank by a result or a parameter. -KEY is downwards.")
@click.option(
    "--top",
    type=click.IntRange(min=1),
    metavar="N",
    help="Only the first N: the lowest, or with --sort -KEY the highest.",
)
@click.option(
    "--mean-over",
    multiple=True,
    metavar="NAME",
    help="Average over a parameter, such as seed, or over repeats.",
)
@options.as_json
@options.as_csv
@click.option("--html", metavar="FILE", type=click.Path(), help="Write a page with plots.")
def results(
    folder: str,
    sort: str | None,
    top: int | None,
    mean_over: tuple[str, ...],
    as_json: bool,
    as_csv: bool,
    html: str | None,
) -> None:
    """Show how the trials in a sweep's FOLDER went. It changes nothing.

    A trial reports by writing a JSON object to $GPUCLAIM_TRIAL/result.json.
    """
    from gpuclaim.pages import drawing
    from gpuclaim.sweep import views
    from gpuclaim.sweep.folder import SweepFolder
    from gpuclaim.sweep.results import Results

    options.refuse_two_formats(json=as_json, csv=as_csv, html=html is not None)
    if top and sort is None:
        raise click.UsageError("--top needs --sort, to say what is best.")
    if html is not None:
        drawing.check_library()
    sweep = SweepFolder(folder)
    view = views.of(found := Results(sweep, sort, options.split(mean_over)), top)
    for note in found.notes:
        click.echo(f"gpuclaim: {printable(note)}", err=True)
    if as_json:
        head = {"sweep": found.about, "notes": found.notes}
        options.print_json_rows(head, view.noun, view.json_rows())
    elif as_csv:
        tables.print_csv(view.csv_headers(), view.csv_rows())
    elif html is not None:
        from gpuclaim.sweep import page

        title = os.path.basename(sweep.path)
        page.write(html, page.content_of(found, top, title, counts(found.statuses)))
    else:
        table = view.table()
        tables.show(tables.Table(table.headers, lambda: table.rows, keys=table.keys))
        print_failures(table.failures)
        if table.remark:
            click.echo(table.remark)
        click.echo(counts(found.statuses))
    sys.exit(0 if found.about else 1)


def print_failures(rows: Sequence[Row]) -> None:
    """Prints each cause. A path has a line of its own, so that it can be copied."""
    failures = [row for row in rows if "cause" in row]
    for row in failures:
        lines = [f"| {line}" for line in row["last_lines"]]
        lines += [word(row["log"])] if os.path.exists(row["log"]) else []
        click.echo("\n  ".join([f"\n{row['name']}: {row['cause']}", *map(printable, lines)]))
    if failures:
        click.echo()


def counts(statuses: Sequence[str]) -> str:
    """Returns "3 trials: 2 succeeded, 1 failed"."""
    each = ", ".join(f"{number} {status}" for status, number in Counter(statuses).items())
    return f"{counted(len(statuses), 'trial')}: {each}"
