"""Sends a sweep's trials to a scheduler as array jobs."""

import os
import time
from collections.abc import Callable, Sequence

from gpuclaim.base import commands, files
from gpuclaim.jobs import spec, submitting
from gpuclaim.jobs.spec import JobOptions
from gpuclaim.jobs.systems import Scheduler
from gpuclaim.sweep.folder import SweepFolder
from gpuclaim.sweep.here import Progress

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 15.0


def submit(
    folder: SweepFolder,
    scheduler: Scheduler,
    numbers: Sequence[int],
    again: set[int],
    options: JobOptions,
) -> list[str]:
    """The ids of all the sweep's live jobs. Trials that one of them already has are not sent
    twice, unless they are to be run `again`."""
    jobs, queued = [], set()
    for name in sorted(files.list_folder(f"{folder.path}/batches")):
        batch = folder.read(f"batches/{name}") if name.endswith(".json") else {}
        if batch.get("scheduler") == scheduler.name and scheduler.has_job(batch["job"]):
            jobs.append(batch["job"])
            queued.update(batch["trials"])
    unsent = [number for number in numbers if number in again or number not in queued]
    limit = scheduler.array_limit() if unsent else 1
    for start in range(0, len(unsent), limit):
        # A cap holds for one array, so the arrays take turns.
        after = [scheduler.after(jobs[-1])] if jobs and options.get("max_parallel") else []
        jobs.append(_submit_batch(folder, scheduler, unsent[start : start + limit], after, options))
    return jobs


def _submit_batch(
    folder: SweepFolder,
    scheduler: Scheduler,
    numbers: list[int],
    after: list[str],
    options: JobOptions,
) -> str:
    name = f"{time.time_ns()}"
    command = commands.module_command("gpuclaim.sweep.supervisor", folder.path, name)
    log = os.path.relpath(f"{folder.path}/batches/{{job}}.{{task}}.log")
    job_spec = spec.parse(command, {**options, "name": "sweep", "array": len(numbers), "log": log})
    job_spec = job_spec._replace(directives=(*job_spec.directives, *after))
    with folder.explained():
        os.makedirs(f"{folder.path}/batches", exist_ok=True)
    folder.write(f"batches/{name}.json", {"trials": numbers})
    job = submitting.send(job_spec, scheduler, wait=False).id
    folder.write(
        f"batches/{name}.json", {"scheduler": scheduler.name, "job": job, "trials": numbers}
    )
    return job


def wait(
    folder: SweepFolder,
    scheduler: Scheduler,
    jobs: list[str],
    total: int,
    report: Callable[[Progress], None],
) -> None:
    pause = _FIRST_PAUSE
    while jobs := [job for job in jobs if scheduler.has_job(job) and not scheduler.is_stuck(job)]:
        report(Progress(total, len(folder.finished()), 0, ""))
        time.sleep(pause)
        pause = min(1.2 * pause, _LONGEST_PAUSE)
