"""gpuclaim report"""

import itertools
import math
import os
import sys
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import click

from gpuclaim import config
from gpuclaim.base.checks import checked
from gpuclaim.base.errors import RequestError
from gpuclaim.base.text import printable, short_host
from gpuclaim.base.units import parse_duration
from gpuclaim.cli import options, tables
from gpuclaim.cli.options import example

if TYPE_CHECKING:
    from gpuclaim.admin.report.selection import Period
    from gpuclaim.admin.report.sources import Sources
    from gpuclaim.admin.report.totals import Totals
    from gpuclaim.claims.history_lines import Line


@click.command(epilog=example("report --month last --hosts @all --by user"))
@click.option("--month", metavar="YYYY-MM", help="One calendar month, or 'last' or 'this'.")
@click.option("--since", metavar="WHEN", help="A duration before now, such as 30d, or a date.")
@click.option("--until", metavar="WHEN", help="The same. A date includes that day.")
@click.option(
    "--by",
    type=click.Choice(["user", "project", "queue", "job", "gpu", "model", "host"]),
    default="user",
    show_default=True,
)
@click.option("--user", "users", multiple=True, metavar="A,B", help="Only these users.")
@click.option("--job", "jobs", multiple=True, metavar="A,B", help="Only these jobs.")
@options.hosts("Ask these hosts over ssh or, with FILES, count only their jobs.")
@options.timeout("5m")
@options.as_json
@options.as_csv
@click.option("--html", metavar="FILE", type=click.Path(), help="Write a page with plots.")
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
    html: str | None,
    as_lines: bool,
    files: tuple[str, ...],
    **when: str | None,
) -> None:
    """Sum up the GPU use of this node's jobs, of other hosts', or of those in FILES."""
    from gpuclaim.admin.report.selection import Selection, once_each, parse_period
    from gpuclaim.admin.report.sources import Sources
    from gpuclaim.admin.report.totals import totals_by

    options.refuse_two_formats(json=as_json, csv=as_csv, html=html is not None)
    period, here = parse_period(**when), os.uname().nodename
    selection = Selection(period, options.split(users), options.split(jobs))
    sources = Sources(period)
    asked = sources.find_hosts(hosts) if hosts else []
    if files:
        selection = selection._replace(hosts=set(map(short_host, asked)))
        lines, asked = sources.files(files), []
    elif hosts:
        seconds = checked("timeout", parse_duration, timeout)
        lines = sources.hosts(asked, _remote_options(period), seconds)
    else:
        lines, asked = sources.this_node(with_capacity=as_lines or html is not None), [here]
    if as_lines:  # For another host's --hosts. Nodes may share their history.
        _print_lines(selection._replace(hosts=[short_host(here)]).pick(lines), sources)
        return
    model_names = config.load().model_names if by == "model" or html is not None else {}
    if html is not None:
        from gpuclaim.admin.report.page import ReportPage
        from gpuclaim.pages import drawing

        drawing.check_library()
        page = ReportPage(by, selection, model_names)
    totals, seen = totals_by(by, period, model_names), set()
    add = totals.add if html is None else page.add
    for line in once_each(selection.pick(lines)):
        seen.add(line.host)
        if line.gpus:
            add(line)
        elif html is not None:
            page.overview.add_host(line)
    _complain(sources, is_own_history=not files and not hosts)
    covered = _covered(asked, seen, sources)
    if html is not None:
        page.write(html, covered, sources.gaps())
    else:
        _print(totals, covered, sources, as_json, as_csv)
    sys.exit(bool(sources.gaps()))


def _covered(asked: Sequence[str], seen: Iterable[str], sources: "Sources") -> list[str]:
    """Returns the hosts that have answered, and any others whose jobs were counted."""
    answered = (host for host in asked if host not in sources.failed)
    return sorted(
        {short_host(host.rpartition("@")[2]): host for host in (*answered, *seen)}.values()
    )


def _remote_options(period: "Period") -> list[str]:
    """Returns the options that spare a host from sending all its lines. They are in UTC."""
    limits = {"--since": period.since, "--until": period.until + 1}
    moments = ((flag, time.gmtime(at)) for flag, at in limits.items() if 1 < at < math.inf)
    return [f"{flag}={time.strftime('%Y-%m-%dT%H:%M:%S+00:00', at)}" for flag, at in moments]


def _print_lines(lines: Iterable["Line"], sources: "Sources") -> None:
    """Prints the lines, and passes on what could not be read."""
    import msgspec

    sys.stdout.buffer.writelines(msgspec.json.encode(line) + b"\n" for line in lines)
    sys.stdout.buffer.writelines(itertools.repeat(b"unreadable\n", sources.skipped.total()))
    if sources.failed:
        raise RequestError("; ".join(f"{path}: {cause}" for path, cause in sources.failed.items()))


def _complain(sources: "Sources", is_own_history: bool) -> None:
    """Names what could not be read. That is an error only if nothing else could be."""
    from gpuclaim.claims.history import PATH

    gaps = list(map(printable, sources.gaps()))
    if gaps and not sources.found_any:
        raise RequestError("\n".join(gaps))
    for gap in gaps:
        click.echo(f"gpuclaim: {gap}; the report is incomplete", err=True)
    if is_own_history and not sources.found_any and not os.path.exists(PATH):
        raise RequestError(
            f"{PATH} does not exist: no GPU job has run on this host. For a cluster's jobs, "
            "add `--hosts @all`"
        )


def _print(
    totals: "Totals", hosts: list[str], sources: "Sources", as_json: bool, as_csv: bool
) -> None:
    from gpuclaim.admin.report import table
    from gpuclaim.admin.report.totals import FIGURES, GROUPINGS, JOB_LABELS

    if as_json:
        gaps = {"skipped_lines": sources.skipped.total(), "unread": sources.failed}
        options.print_json_rows({"by": totals.by, **gaps, "hosts": hosts}, "rows", totals.rows())
    elif as_csv:
        columns = [*GROUPINGS[totals.by], *FIGURES, *(JOB_LABELS if totals.by == "job" else ())]
        tables.print_csv(columns, (row.values() for row in totals.rows()))
    else:
        names = table.names(totals.by)

        def rows() -> Iterable[list[str]]:
            return itertools.chain(table.rows(totals), [table.total_row(totals)])

        tables.show(tables.Table([*names, *table.FIGURES], rows, table.FIGURES, len(names)))
        gaps_named = [f"Incomplete: {gap}" for gap in sources.gaps()]
        for line in (*table.remarks(totals), f"Covers {table.hosts(hosts)}", *gaps_named):
            tables.say(printable(line))
