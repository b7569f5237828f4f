"""gpuclaim jobs, gpuclaim logs and gpuclaim cancel"""

import sys
import time
from typing import TYPE_CHECKING

import click

from gpuclaim import schedulers
from gpuclaim.base.errors import GpuClaimError
from gpuclaim.base.units import format_duration
from gpuclaim.cli import tables
from gpuclaim.cli.options import as_json, as_typed, example, print_json_rows

if TYPE_CHECKING:
    from gpuclaim.jobs.listing import JobInfo

_JSON_VERSION = 1
_COLOURS = {"succeeded": "green", "failed": "red", "timeout": "red", "stuck": "red"}
_only_scheduler = click.option(
    "--scheduler", type=click.Choice(schedulers.NAMES), help="[default: all that are here]"
)


@click.command(epilog=example("jobs --all"))
@click.option("--all", "everything", is_flag=True, help="Also jobs that ended longer ago.")
@_only_scheduler
@as_json
def jobs(everything: bool, scheduler: str | None, as_json: bool) -> None:
    """List your jobs: why they wait, and how the latest have ended."""
    from gpuclaim.jobs.listing import list_jobs

    found = list_jobs(scheduler, all=everything)
    if as_json:
        print_json_rows({"version": _JSON_VERSION}, "jobs", (job._asdict() for job in found))
    elif not found:
        click.echo("You have no jobs here.")
    else:
        headers = ["Job", "Name", "State", "GPUs", "Host", "Age", "Reason"]
        colours = {("State", state): colour for state, colour in _COLOURS.items()}
        tables.show(
            tables.Table(headers, lambda: map(_row, found), has_remarks=True, colours=colours)
        )


def _row(job: "JobInfo") -> list[object]:
    gpus = f"{job.nodes}x{job.gpus}" if (job.nodes or 1) > 1 else job.gpus
    hosts = f"{job.hosts[0]} +{len(job.hosts) - 1}" if job.hosts[1:] else "".join(job.hosts) or None
    age = job.submitted and format_duration(time.time() - job.submitted)
    run = f"run {job.run}" if (job.run or 1) > 1 else ""
    return [
        job.id,
        job.name,
        job.state,
        gpus,
        hosts,
        age,
        "; ".join(filter(None, [run, job.reason])),
    ]


@click.command(epilog=example("logs --follow 4711"))
@click.option("-f", "--follow", is_flag=True, help="Go on until the job has ended.")
@_only_scheduler
@click.argument("id")
def logs(id: str, follow: bool, scheduler: str | None) -> None:
    """Print a job's output, and say so if the job was cut short."""
    from gpuclaim.jobs.job import find_job, watch_of
    from gpuclaim.jobs.waiting import Follower

    job = find_job(id, scheduler)
    try:
        for text in job.logs(follow):
            sys.stdout.write(text)
            sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(130)
    if not Follower(job.log, {}).paths(job.id):
        raise click.ClickException(
            f"there is no {job.log}: job {job.id} has not run, or it is gone"
        )
    watch = watch_of(job)
    watch.waits_for_accounts = False
    if (ending := watch.result()) and ending.status and ending.reason:
        click.echo(f"gpuclaim: job {job.id} {ending.reason}", err=True)


@click.command(epilog=example("cancel 4711 4712"))
@_only_scheduler
@click.argument("ids", nargs=-1, required=True, metavar="ID...")
def cancel(ids: tuple[str, ...], scheduler: str | None) -> None:
    """End your jobs, whether they are queued or running."""
    from gpuclaim.jobs.job import find_job

    has_failed = False
    for each in ids:
        try:
            if not find_job(each, scheduler).cancel():
                click.echo(f"gpuclaim: job {each} had already ended", err=True)
        except GpuClaimError as error:
            click.echo(f"gpuclaim: {as_typed(error)}", err=True)
            has_failed = True
    sys.exit(has_failed)
