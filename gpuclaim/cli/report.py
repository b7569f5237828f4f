"""gpuclaim report"""

import functools
import itertools
import json
import math
import os
import sys
import time
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

import click

from gpuclaim import config
from gpuclaim.base.checks import checked
from gpuclaim.base.errors import RequestError
from gpuclaim.base.text import counted, printable, short_host
from gpuclaim.base.units import parse_duration
from gpuclaim.cli import options, tables
from gpuclaim.cli.options import example
from gpuclaim.cli.tables import print_csv

if TYPE_CHECKING:
    from gpuclaim.admin.report.sources import Sources
    from gpuclaim.admin.report.totals import Period, Totals

_HEADERS = ("Claims", "GPU-hours", "Util", "Idle hours", "kWh", "Peak GiB")
_SHORT_UUID = 12


@click.command(epilog=example("report --month last --hosts @all --by user"))
@click.option("--month", metavar="YYYY-MM", help="One calendar month, or 'last'.")
@click.option("--since", metavar="WHEN", help="A duration before now, such as 30d, or a date.")
@click.option("--until", metavar="WHEN", help="The same. A date means the start of that day.")
@click.option(
    "--by",
    type=click.Choice(["user", "job", "gpu", "model", "host"]),
    default="user",
    show_default=True,
)
@click.option("--user", "users", multiple=True, metavar="A,B", help="Only these users.")
@click.option("--job", "jobs", multiple=True, metavar="A,B", help="Only these jobs.")
@options.hosts("Ask these hosts over ssh or, with FILES, count only their jobs.")
@options.timeout("5m")
@options.as_json
@options.as_csv
@click.option("--lines", "as_lines", is_flag=True, hidden=True)
@click.argument("files", nargs=-1, type=click.Path())
def report(
    by: str,
    users: tuple[str, ...],
    jobs: tuple[str, ...],
    hosts: tuple[str, ...],
    timeout: str,
    as_json: bool,
    as_csv: bool,
    as_lines: bool,
    files: tuple[str, ...],
    **when: str | None,
) -> None:
    """Sum up the GPU use of this node's jobs, of other hosts', or of those in FILES."""
    from gpuclaim.admin.report.sources import Sources
    from gpuclaim.admin.report.totals import FIGURES, GROUPINGS, Selection, Totals, parse_period
    from gpuclaim.hosts import names

    options.refuse_two_formats(json=as_json, csv=as_csv)
    selection = Selection(parse_period(**when), options.split(users), options.split(jobs))
    sources = Sources()
    if files:
        named = names.expand(hosts) if hosts else []
        selection = selection._replace(hosts=set(map(short_host, named)))
        lines = sources.files(files)
    elif hosts:
        seconds = checked("timeout", parse_duration, timeout)
        lines = sources.hosts(names.expand(hosts), _remote_options(selection.period), seconds)
    else:
        lines = sources.this_node()
    if as_lines:  # For another host's --hosts. Nodes may share their history.
        selection = selection._replace(hosts=[short_host(os.uname().nodename)])
        _print_lines(filter(selection.covers, lines), sources)
        return
    model_names = config.load().model_names if by == "model" else {}
    totals = Totals(filter(selection.covers, lines), by, selection.period, model_names)
    _complain(sources, is_own_history=not files and not hosts)
    if as_json:
        head = {"by": by, "skipped_lines": sources.skipped.total(), "unread": sources.failed}
        options.print_json_rows(head, "rows", totals.rows())
    elif as_csv:
        columns = [*GROUPINGS[by], *FIGURES, *(["shown_as"] if by == "job" else [])]
        print_csv(columns, (row.values() for row in totals.rows()))
    else:
        _print_table(GROUPINGS[by], totals, sources)
    if hosts and not files and sources.failed:  # Unlike a damaged file, a host may answer later.
        sys.exit(1)


def _remote_options(period: "Period") -> list[str]:
    """Returns the options that spare a host from sending all its lines. They are in UTC."""
    limits = {"--since": period.since, "--until": period.until + 1}
    moments = ((flag, time.gmtime(at)) for flag, at in limits.items() if 1 < at < math.inf)
    return [f"{flag}={time.strftime('%Y-%m-%dT%H:%M:%S+00:00', at)}" for flag, at in moments]


def _print_lines(lines: Iterable[Any], sources: "Sources") -> None:
    """Prints the lines, and passes on what could not be read."""
    sys.stdout.writelines(f"{json.dumps(line)}\n" for line in lines)
    sys.stdout.writelines(itertools.repeat("unreadable\n", sources.skipped.total()))
    if sources.failed:
        raise RequestError("; ".join(f"{path}: {cause}" for path, cause in sources.failed.items()))


def _complain(sources: "Sources", is_own_history: bool) -> None:
    """Names what could not be read. That is an error only if nothing else could be."""
    from gpuclaim.claims.history import PATH

    for source, count in sources.skipped.items():
        click.echo(f"gpuclaim: {source}: skipped {counted(count, 'unreadable line')}", err=True)
    failures = [printable(f"cannot read {each}: {cause}") for each, cause in sources.failed.items()]
    if failures and not sources.found_any:
        raise RequestError("\n".join(failures))
    for failure in failures:
        click.echo(f"gpuclaim: {failure}; the report is incomplete", err=True)
    if is_own_history and not sources.found_any and not os.path.exists(PATH):
        raise RequestError(
            f"{PATH} does not exist: no GPU job has run on this host. For a cluster's jobs, "
            "add `--hosts @all`"
        )


def _print_table(columns: tuple[str, ...], totals: "Totals", sources: "Sources") -> None:
    overall = totals.overall()
    headers = [*("GPU" if name == "gpu" else name.capitalize() for name in columns), *_HEADERS]
    rows = functools.partial(_rows, columns, totals, overall)
    tables.show(tables.Table(headers, rows, numbers=_HEADERS, keys=len(columns)))
    if overall["upper_bound_gpu_hours"]:
        print("<= includes jobs that ended without an epilog, counted until that was noticed")
    if overall["running"]:
        print(f"Still running, and counted up to now: {counted(overall['running'], 'claim')}")
    if sources.failed:
        print(printable(f"Not wholly read: {', '.join(sources.failed)}"))


def _rows(
    columns: tuple[str, ...], totals: "Totals", overall: dict[str, Any]
) -> Iterator[list[str]]:
    for row in totals.rows():
        shown = {**row, "job": row.get("shown_as"), "gpu": row.get("gpu", "")[:_SHORT_UUID]}
        yield [*(shown[column] or "?" for column in columns), *_figures(row)]
    yield ["Total", *[""] * (len(columns) - 1), *_figures(overall)]


def _figures(row: dict[str, Any]) -> list[str]:
    rate, energy, peak = row["utilization_percent"], row["energy_kwh"], row["peak_memory_mib"]
    return [
        str(row["claims"]),
        f"{'<= ' if row['upper_bound_gpu_hours'] else ''}{row['gpu_hours']:.2f}",
        *(("?", "?") if rate is None else (f"{rate:.0f}%", f"{row['idle_gpu_hours']:.2f}")),
        "?" if energy is None else f"{energy:.2f}",
        "?" if peak is None else f"{peak / 1024:.1f}",
    ]
