"""gpuclaim status"""

import contextlib
import json
import os
import stat
import time
from typing import TYPE_CHECKING

import click

from gpuclaim.base.errors import DriverError, GpuClaimError, RequestError
from gpuclaim.base.text import printable
from gpuclaim.cli import options, tables
from gpuclaim.cli.wording import example

if TYPE_CHECKING:
    from gpuclaim.status.schema import RemoteStatus, Status

_WATCH_INTERVAL = 2.0


@click.command(epilog=example("status --hosts node1,node2"))
@options.as_json
@click.option("--watch", is_flag=True, help="Keep the table up to date.")
@click.option(
    "--prometheus",
    metavar="[FILE]",
    is_flag=False,
    flag_value="-",
    help="Write metrics for node_exporter.",
)
@options.hosts("Ask these hosts over ssh instead.")
@options.timeout("20s")
def status(
    as_json: bool, watch: bool, prometheus: str | None, hosts: tuple[str, ...], timeout: str
) -> None:
    """Show each GPU, who has it, and why it is not free."""
    if [as_json, watch, bool(prometheus)].count(True) > 1 or (prometheus and hosts):
        raise click.UsageError(
            "--json, --watch and --prometheus exclude each other; --prometheus is for this host."
        )
    if prometheus:
        _write_metrics(prometheus)
    elif as_json:
        found = _collect(hosts, timeout)
        click.echo(json.dumps({"hosts": found} if isinstance(found, list) else found, indent=2))
    elif watch:
        _watch(hosts, timeout)
    else:
        click.echo(_table(hosts, timeout))


def _collect(hosts: tuple[str, ...], timeout: str) -> "Status | list[RemoteStatus]":
    if hosts:
        from gpuclaim.hosts import names, remote

        return remote.survey(names.expand(hosts), timeout)
    from gpuclaim.status import collect

    try:
        return collect()
    except DriverError as error:
        from gpuclaim.schedulers.login_hosts import cluster_of_login_host

        if client := cluster_of_login_host(error):
            raise DriverError(
                f"this host has no GPU. To see {client.title}'s, run `gpuclaim status --hosts @all`"
                f" or `{client.listing()}`"
            ) from None
        raise


def _table(hosts: tuple[str, ...], timeout: str) -> str:
    from gpuclaim.cli import status_table

    return "\n".join(status_table.lines(_collect(hosts, timeout), tables.terminal_width()))


def _watch(hosts: tuple[str, ...], timeout: str) -> None:
    """Redraws the table until Ctrl-C."""
    from rich.live import Live
    from rich.text import Text

    with contextlib.suppress(KeyboardInterrupt):
        # An error at this point is a mistake in the options, and ends the command.
        content = _table(hosts, timeout)
        with Live(auto_refresh=False) as live:
            while True:
                if live.console.is_terminal:
                    live.update(Text.from_ansi(content), refresh=True)
                else:
                    click.echo(content)
                time.sleep(_WATCH_INTERVAL)
                try:
                    content = _table(hosts, timeout)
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
