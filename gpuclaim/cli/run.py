"""gpuclaim run"""

import contextlib
import os
import shutil
import signal
import sys
from collections.abc import Iterator
from typing import Any

import click

from gpuclaim.base.checks import how_to_run
from gpuclaim.base.errors import DriverError, GpuClaimError, Problem
from gpuclaim.base.text import printable
from gpuclaim.cli.options import as_typed, example, gpu_filters, summary
from gpuclaim.config import HOLDERS

# As with env and timeout, so that they are not taken for the command's own.
_NO_CLAIM, _NOT_EXECUTABLE, _NOT_FOUND = 125, 126, 127


@click.command(
    context_settings={"allow_interspersed_args": False},
    epilog=example("run -n 2 --wait 2h -- python train.py"),
)
@click.option("-n", "--gpus", "count", default=1, show_default=True, help="How many GPUs.")
@gpu_filters
@click.option("--wait", metavar="TIME", help="Queue for this long, such as 2h, or 'forever'.")
@click.option(
    "--share", is_flag=True, help="Share GPUs: those set aside, or else the least loaded."
)
@click.option("--holder", type=click.Choice(HOLDERS), help="What keeps a context on each GPU.")
@summary
@click.option("--notify", type=int, hidden=True, help="A local job's supervisor.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def run(
    command: tuple[str, ...],
    holder: str | None,
    summary: bool | None,
    notify: int | None,
    **wishes: Any,
) -> None:
    """Run COMMAND on GPUs of its own.

    The exit status is the command's, or 125 if it got no GPUs.
    """
    from gpuclaim.user_claims import request
    from gpuclaim.user_claims.run import exec_with_gpus

    with _exiting_as_a_shell_would(command[0]):
        wish = request.parse(**wishes)  # A --wait with no value has taken the command's first word.
        _check_program(command[0])
        exec_with_gpus(command, wish, holder, bool(summary), notify)


@click.command(hidden=True, context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def summarise(command: tuple[str, ...]) -> None:
    """Run COMMAND on the job's GPUs, and say how it used them. Job scripts call this."""
    from gpuclaim.user_claims.run import become

    with _exiting_as_a_shell_would(command[0]):
        _check_program(command[0])
        become(command, {}, summary=True)


def _check_program(program: str) -> None:
    """Better now than after two hours in the queue."""
    if shutil.which(program):
        return
    if "/" in program and os.path.exists(program):
        raise PermissionError("not executable")
    raise FileNotFoundError(printable(str(Problem("not found", how_to_run(program)))))


@contextlib.contextmanager
def _exiting_as_a_shell_would(program: str) -> Iterator[None]:
    try:
        yield
    except GpuClaimError as error:
        click.echo(f"gpuclaim: {_explain(error)}", err=True)
        sys.exit(_NO_CLAIM)
    except OSError as error:
        click.echo(f"gpuclaim: {printable(program)}: {error.strerror or error}", err=True)
        sys.exit(_NOT_FOUND if isinstance(error, FileNotFoundError) else _NOT_EXECUTABLE)
    except KeyboardInterrupt:
        # A shell stops its loop only if the signal is what ended us.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.raise_signal(signal.SIGINT)


def _explain(error: GpuClaimError) -> str:
    from gpuclaim.schedulers.client import cluster_of_login_host

    if isinstance(error, DriverError) and (client := cluster_of_login_host(error)):
        return f"this host has no GPU; ask {client.title} for one with `gpuclaim submit`"
    return as_typed(error)
