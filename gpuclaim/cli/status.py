"""gpuclaim status"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING

import click

from gpuclaim.base.errors import DriverError, GpuClaimError, RequestError
from gpuclaim.base.text import comma_list, printable
from gpuclaim.base.units import format_duration
from gpuclaim.cli import options, tables
from gpuclaim.cli.options import example
from gpuclaim.cli.tables import Table

if TYPE_CHECKING:
    from gpuclaim.status.schema import (
        ClaimEntry,
        DeviceEntry,
        GpuEntry,
        IntruderEntry,
        RemoteStatus,
        Status,
        WaiterEntry,
    )

_WATCH_INTERVAL = 2.0
_OLD_FIGURES = "A login cannot open every GPU, so memory and use are up to {} old."
# Two of Grid Engine's load reports, as shipped, and some slack.
_USUAL_AGE = 100
_MOST_FAULTS_SHOWN, _PROGRAMS_FAULT_SHOWN = 2, 3600
_HEADERS = ("GPU", "Model", "Memory", "Util", "State", "Job", "User", "Age", "Reason")
_QUEUE_HEADERS = ("Waiting", "User", "For", "GPUs", "Command")
_COLOURS = {
    ("State", "free"): "green",
    ("State", "claimed"): "cyan",
    ("State", "busy"): "yellow",
    ("State", "unavailable"): "red",
    ("State", "no answer"): "red",
    ("State", "silent"): "red",
}


@click.command(epilog=example("status --hosts @all"))
@options.as_json
@click.option("--watch", is_flag=True, help="Keep the table up to date.")
@click.option(
    "--prometheus",
    metavar="[FILE]",
    is_flag=False,
    flag_value="-",
    help="Write metrics for node_exporter.",
)
@options.hosts("Show these hosts instead.")
@click.option("--ssh", is_flag=True, help="Ask each host itself, and not the scheduler.")
@options.timeout("20s")
def status(
    as_json: bool,
    watch: bool,
    prometheus: str | None,
    hosts: tuple[str, ...],
    timeout: str,
    ssh: bool,
) -> None:
    """Show each GPU, who has it, and why it is not free."""
    if [as_json, watch, bool(prometheus)].count(True) > 1 or (prometheus and hosts):
        raise click.UsageError(
            "--json, --watch and --prometheus exclude each other; --prometheus is for this host."
        )
    collect = functools.partial(_collect, hosts, timeout, ssh)
    if prometheus:
        _write_metrics(prometheus)
    elif as_json:
        found = collect()
        click.echo(json.dumps({"hosts": found} if isinstance(found, list) else found, indent=2))
    elif watch:
        _watch(lambda: _table(collect()))
    else:
        click.echo(_table(collect()))


def _collect(hosts: tuple[str, ...], timeout: str, ssh: bool) -> Status | list[RemoteStatus]:
    if not hosts:
        from gpuclaim.status import collect

        try:
            return collect()
        except DriverError as error:
            from gpuclaim.hosts.remote import IS_ASKED
            from gpuclaim.schedulers.client import cluster_of_login_host

            if IS_ASKED in os.environ or not cluster_of_login_host(error):
                raise
    from gpuclaim.hosts import cluster, names

    return cluster.survey(hosts or [names.ALL], timeout, ssh)


def _table(status: Status | list[RemoteStatus]) -> str:
    return "\n".join(lines(status, tables.terminal_width()))


def _watch(draw: Callable[[], str]) -> None:
    """Redraws the table until Ctrl-C."""
    from rich.live import Live
    from rich.text import Text

    with contextlib.suppress(KeyboardInterrupt):
        # An error at this point is a mistake in the options, and ends the command.
        content = draw()
        with Live(auto_refresh=False) as live:
            while True:
                if live.console.is_terminal:
                    live.update(Text.from_ansi(content), refresh=True)
                else:
                    click.echo(content)
                time.sleep(_WATCH_INTERVAL)
                try:
                    content = draw()
                except GpuClaimError as error:
                    content = click.style(printable(str(error)), fg="red")


def _write_metrics(path: str) -> None:
    """Writes the metrics to the file, or prints them if it is "-"."""
    from prometheus_client import generate_latest

    from gpuclaim.admin.metrics import registry
    from gpuclaim.base import files
    from gpuclaim.status import collect

    # The new file is renamed over the old, which must never happen to /dev/stdout.
    if path != "-" and os.path.lexists(path) and not stat.S_ISREG(os.lstat(path).st_mode):
        raise RequestError(f"{path} is not a regular file; without a name, the metrics are printed")
    document = None
    try:
        document = collect(name_jobs=False)
    finally:  # Stale figures would be worse than none.
        text = generate_latest(registry(document)).decode()
        if path == "-":
            click.echo(text, nl=False)
        else:
            with files.explained("write", path):
                files.replace(path, text)


def lines(status: Status | list[RemoteStatus], width: int | None) -> Iterator[str]:
    """Yields this machine's GPUs and queue, or one table of several hosts' GPUs."""
    if isinstance(status, list):
        rows = [row for host in status for row in _host_rows(host)]
        table = Table(("Host", *_HEADERS), lambda: rows, has_remarks=True, is_grouped=True)
    else:
        table = Table(_HEADERS, lambda: _rows(status["gpus"]), has_remarks=True)
    yield from tables.lines(table._replace(colours=_COLOURS), width)
    if isinstance(status, list):
        for note in _notes(status):
            yield from tables.wrapped(note, width)
        return
    if "age_seconds" in status:
        yield _OLD_FIGURES.format(format_duration(status["age_seconds"]))
    if status.get("confined"):
        yield "This job sees only its own GPUs, and numbers them from 0."
    if status["queue"]:
        yield ""
        queue = Table(_QUEUE_HEADERS, lambda: map(_queue_row, status["queue"]), has_remarks=True)
        yield from tables.lines(queue, width)


def _notes(hosts: list[RemoteStatus]) -> Iterator[str]:
    """Says how old the figures are, and what is not known."""
    shown = [host for host in hosts if host["gpus"]]
    ages = {host["host"]: host["age_seconds"] for host in shown if "age_seconds" in host}
    if usual := [age for age in ages.values() if age <= _USUAL_AGE]:
        yield f"The figures are up to {format_duration(max(usual))} old."
    if late := [
        f"{host} ({format_duration(age)})" for host, age in ages.items() if age > _USUAL_AGE
    ]:
        yield f"These hosts' figures are old, so they may be down: {', '.join(late)}."
    if any(host.get("source") == "slurm" for host in shown):
        yield (
            "This is what Slurm knows, by its own numbers. It has no GPU's memory, use or health, "
            "nor any process outside a job. With --ssh, the nodes are asked."
        )


def _host_rows(host: RemoteStatus) -> list[list[object]]:
    from gpuclaim.status.schema import SILENT

    if host["gpus"]:
        return [[host["host"], *row] for row in _rows(host["gpus"])]
    is_silent = (host["error"] or "").startswith(SILENT)
    state = "silent" if is_silent else "no answer" if host["error"] else "no GPU"
    return [[host["host"], None, None, None, None, state, None, None, None, host["error"] or ""]]


def _owner(claim: ClaimEntry) -> str:
    return claim.get("shown_as") or claim["job"] or f"pid {claim['pid']}"


def _age(entry: DeviceEntry | WaiterEntry) -> str | None:
    return None if entry["age_seconds"] is None else format_duration(entry["age_seconds"])


def _queue_row(waiter: WaiterEntry) -> list[object]:
    wants = f"{waiter['count']} of {comma_list(waiter['candidates'])}"
    note = " (stopped, so passed over)" if waiter["stopped"] else ""
    return [_owner(waiter), waiter["user"], _age(waiter), wants, (waiter["command"] or "") + note]


def _rows(gpus: Iterable[GpuEntry]) -> Iterator[list[object]]:
    """Yields a row for each GPU, and one for each of its MIG instances."""
    for gpu in gpus:
        yield [gpu["index"], gpu["short_model"] or gpu["model"] or "?", *_cells(gpu)]
        for instance in gpu.get("instances", []):
            yield [instance["name"], instance["slice"], *_cells(instance)]


def _cells(gpu: DeviceEntry) -> list[object]:
    used, total = gpu["memory_used_mib"], gpu["memory_total_mib"]
    utilization = gpu["utilization_percent"]
    return [
        "?" if used is None or total is None else f"{used / 1024:.1f}/{total / 1024:.0f}G",
        "?" if utilization is None else f"{utilization}%",
        gpu["state"],
        _owner(gpu["claims"][0]) if gpu["claims"] else None,
        gpu["user"],
        _age(gpu),
        _remarks(gpu),
    ]


def _remarks(gpu: DeviceEntry) -> str:
    """Returns the last column: the reason for the GPU's state, and whatever else is amiss."""
    remarks = [_reason(gpu)]
    if "shares" in gpu:
        remarks.insert(0, f"{gpu['free_shares']} of {gpu['shares']} shares free")
    for claim in (claim for claim in gpu["claims"] if claim.get("over_share")):
        owner = f"job {_owner(claim)}" if claim["job"] else _owner(claim)
        remarks.append(f"{owner} is over its share: {claim['memory_mib']}/{claim['share_mib']} MiB")
    if gpu["idle"]:
        remarks.append(f"idle for {format_duration(gpu['idle_seconds'] or 0)}")
    remarks += (_intruder(gpu, intruder) for intruder in gpu["intruders"])
    remarks += _faults(gpu)
    return "; ".join(filter(None, dict.fromkeys([*remarks, *gpu["warnings"]])))


def _faults(gpu: DeviceEntry) -> Iterator[str]:
    """Yields the latest few. It skips what the reason says, and a program's old faults."""
    news = [
        each
        for each in gpu.get("faults", [])
        if each["cause"] not in (gpu["reason"] or "")
        and (each["blame"] != "program" or each["age_seconds"] < _PROGRAMS_FAULT_SHOWN)
    ]
    for each in sorted(news, key=lambda each: each["blame"] != "program")[-_MOST_FAULTS_SHOWN:]:
        job = each.get("shown_as") or each["job"]
        where = f" in job {job}" if job else ""
        whose = ", likely a bug in the program" if each["blame"] == "program" else ""
        yield f"{format_duration(each['age_seconds'])} ago{where}: {each['cause']}{whose}"


def _intruder(gpu: DeviceEntry, intruder: IntruderEntry) -> str:
    user = intruder["user"] or "another user"
    if job := intruder.get("shown_as") or intruder["job"]:
        return f"job {job} ({user}) is not on its own GPU"
    process = next(each for each in gpu["processes"] or () if each["pid"] == intruder["pid"])
    age = process["age_seconds"]
    started = "" if age is None else f", started {format_duration(age)} ago"
    return f"intruder: pid {process['pid']} ({process['name'] or '?'}, {user}){started}"


def _reason(gpu: DeviceEntry) -> str:
    if gpu["state"] == "busy":
        return "; ".join(filter(None, [f"no claim, but {gpu['reason']}", gpu["advice"]]))
    if gpu["state"] == "claimed" and len(gpu["claims"]) == 1:
        return gpu["claims"][0]["command"] or ""  # The other columns have said the rest.
    return gpu["reason"] or ""
