"""gpuclaim render and gpuclaim submit"""

import sys
from typing import Any

import click

from gpuclaim import schedulers
from gpuclaim.base.errors import UnknownEndingError
from gpuclaim.cli.options import (
    example,
    given,
    gpu_kind,
    job_resources,
    scheduler_found_here,
    share,
    summary,
    together,
)

# As timeout, env and docker have it for a failure that is not the command's.
_UNKNOWN_ENDING = 125

_job_options = together(
    scheduler_found_here,
    click.option("-n", "--gpus", type=int, help="GPUs on each node.  [default: 1]"),
    gpu_kind,
    share,
    click.option("--nodes", type=int, help="How many nodes.  [default: 1]"),
    click.option(
        "--launcher",
        metavar="NAME",
        help="torchrun, mpi or each. Without one, COMMAND runs once, on the first node.",
    ),
    click.option(
        "--workload",
        metavar="MODULE:FUNCTION",
        help="Call FUNCTION(pool, COMMAND) on the job's GPUs. Built in: kmeans, bandwidth.",
    ),
    click.option(
        "--array-module",
        type=click.Choice(["cupy", "numpy"]),
        help="numpy runs a workload on CPU workers.",
    ),
    click.option("--name", help="The job's name."),
    click.option("--array", metavar="TASKS", help="N, FIRST-LAST or FIRST-LAST:STEP."),
    click.option("--max-parallel", type=int, help="How many of an array's tasks run at once."),
    click.option("--log", metavar="FILE", help="The output file. It may hold {job} and {task}."),
    click.option("--after", multiple=True, metavar="ID", help="Run only if that job succeeds."),
    click.option(
        "--requeue",
        type=int,
        metavar="N",
        help="Run again after the time limit or a GPU's fault, up to N times.",
    ),
    click.option(
        "--grace",
        metavar="TIME",
        help="Time to save, after the warning.  [default: 30s, or 2m with --requeue]",
    ),
    summary,
    job_resources,
    click.argument("command", nargs=-1, type=click.UNPROCESSED),
)


@click.command(
    context_settings={"allow_interspersed_args": False},
    epilog=example("render --scheduler slurm --gpus 2 --time 2h -- python train.py"),
)
@_job_options
def render(command: tuple[str, ...], **options: Any) -> None:
    """Print a job script that runs COMMAND."""
    from gpuclaim.jobs import rendering

    click.echo(rendering.render(command, **given(options)), nl=False)


@click.command(
    context_settings={"allow_interspersed_args": False},
    epilog=example("submit --gpus 2 --time 2h --wait -- python train.py"),
)
@click.option("--wait", is_flag=True, help="Follow the job's output, and exit with its status.")
@_job_options
def submit(command: tuple[str, ...], scheduler: str | None, wait: bool, **options: Any) -> None:
    """Submit a job that runs COMMAND, and print its id."""
    from gpuclaim.jobs import spec, submitting

    job_spec, client = spec.parse(command, given(options)), schedulers.client_for(scheduler)
    try:
        job = submitting.send_for_user(job_spec, client, wait, lambda job: click.echo(job.id))
    except KeyboardInterrupt:
        sys.exit(130)
    except UnknownEndingError as error:
        click.echo(f"gpuclaim: {error}", err=True)
        sys.exit(_UNKNOWN_ENDING)
    sys.exit(job.status)
