"""gpuclaim drain and resume"""

import sys
import threading
from collections.abc import Sequence

import click

from gpuclaim.base.checks import checked
from gpuclaim.base.errors import GpuClaimError
from gpuclaim.base.text import printable
from gpuclaim.cli import options
from gpuclaim.cli.options import example
from gpuclaim.node.names import parse_names

_SSH_TIME = 300
_host = options.hosts("Do it on these hosts over ssh, instead of here.", "--host")


@click.command(epilog=example('drain 2 --host node7 --reason "ECC errors"'))
@click.argument("gpu")
@click.option("--reason", required=True, help="What `gpuclaim status` will show.")
@_host
def drain(gpu: str, reason: str, hosts: tuple[str, ...]) -> None:
    """Take GPU (an index, UUID, bus id or list such as 0-2) out of service. Jobs continue.

    Under Slurm this drains the whole node, since Slurm would go on granting the GPU.
    """
    from gpuclaim.admin import draining

    names = checked("GPU", parse_names, [gpu])
    if hosts:
        _run_on(hosts, ["drain", f"--reason={reason}", "--", gpu])
        return
    for name in names:
        for line in draining.drain(name, reason):
            click.echo(printable(line))


@click.command(epilog=example("resume 2 --host node7"))
@click.argument("gpu")
@_host
def resume(gpu: str, hosts: tuple[str, ...]) -> None:
    """Put a drained GPU back in service."""
    from gpuclaim.admin import draining

    names = checked("GPU", parse_names, [gpu])
    if hosts:
        _run_on(hosts, ["resume", "--", gpu])
        return
    for name in names:
        for line in draining.resume(name):
            click.echo(printable(line))


def _run_on(hosts: Sequence[str], arguments: Sequence[str]) -> None:
    """Runs the command on each host. One that fails does not stop the others."""
    from gpuclaim.hosts import names, remote

    def run(host: str, cancel: threading.Event) -> bool:
        try:
            lines = remote.run(host, arguments, _SSH_TIME, cancel).splitlines()
        except GpuClaimError as error:
            click.echo(f"{host}: {error}", err=True)
            return False
        click.echo("\n".join(f"{host}: {printable(line)}" for line in lines))
        return True

    if not all(remote.on_each(names.expand(hosts), run)):
        sys.exit(1)
