"""Sends a sweep's trials to a scheduler as array jobs."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator, Sequence

from gpuclaim.base import children
from gpuclaim.jobs import spec, submitting
from gpuclaim.jobs.spec import JobOptions
from gpuclaim.schedulers.client import BatchClient
from gpuclaim.schedulers.job_spec import JobSpec
from gpuclaim.schedulers.watch import ENDED, QUEUED, RUNNING
from gpuclaim.sweep.dispatcher import Progress
from gpuclaim.sweep.endings import RERUNS_AFTER_FAULTS
from gpuclaim.sweep.folder import FINISHED, SweepFolder

_FIRST_PAUSE, _LONGEST_PAUSE = 0.5, 15.0


@contextlib.contextmanager
def working_in(workdir: str) -> Iterator[None]:
    """Changes to the folder for a while, since a job runs where it was submitted."""
    here = os.open(".", os.O_PATH)
    try:
        os.chdir(workdir)
        yield
    finally:
        os.fchdir(here)
        os.close(here)


def submit(
    folder: SweepFolder,
    scheduler: BatchClient,
    numbers: Sequence[int],
    again: set[int],
    options: JobOptions,
) -> list[str]:
    """Submits the trials with these numbers, and returns the ids of all the sweep's live jobs.

    A trial that one of those jobs already has is not sent twice, unless it is to be run `again`.
    """
    jobs, queued = [], set()
    for job, trials in _live_batches(folder, scheduler):
        jobs.append(job)
        queued.update(trials)
    unsent = [number for number in numbers if number in again or number not in queued]
    limit = scheduler.array_limit() if unsent else 1
    for start in range(0, len(unsent), limit):
        # A cap holds for one array, so the arrays take turns.
        after = [scheduler.after(jobs[-1])] if jobs and options.get("max_parallel") else []
        jobs.append(_submit_batch(folder, scheduler, unsent[start : start + limit], after, options))
    return jobs


def _live_batches(folder: SweepFolder, scheduler: BatchClient) -> Iterator[tuple[str, list[int]]]:
    """Yields each array job of the sweep's that has not ended, with its trials' numbers."""
    for name, batch in folder.batches():
        if batch.get("scheduler") == scheduler.name:
            # A sweep that was killed while it submitted never learned the id.
            job = batch.get("job") or scheduler.job_named(_job_name(name))
            if job and scheduler.watch(job).ask_state() != ENDED:
                yield job, batch["trials"]


def _job_name(batch: str) -> str:
    return f"sweep-{batch}"


def job_for(folder: SweepFolder, batch: str, tasks: int, options: JobOptions) -> JobSpec:
    """Returns the array job that runs a batch of trials."""
    command = children.module_command("gpuclaim.sweep.supervisor", folder.path, batch)
    log = os.path.relpath(f"{folder.path}/batches/{{job}}.{{task}}.log")
    job = spec.parse(command, {**options, "name": _job_name(batch), "array": tasks, "log": log})
    return job._replace(requeue_on_fault=RERUNS_AFTER_FAULTS if job.gpus else 0)


def _submit_batch(
    folder: SweepFolder,
    scheduler: BatchClient,
    numbers: list[int],
    after: list[str],
    options: JobOptions,
) -> str:
    """Submits one array job, notes it in the folder, and returns its id."""
    name = f"{time.time_ns()}"
    job_spec = job_for(folder, name, len(numbers), options)
    job_spec = job_spec._replace(directives=(*job_spec.directives, *after))
    with folder.explained():
        os.makedirs(f"{folder.path}/batches", exist_ok=True)
    path, batch = f"batches/{name}.json", {"scheduler": scheduler.name, "trials": numbers}
    folder.write(path, batch)
    return submitting.send(
        job_spec, scheduler, lambda job: folder.write(path, {**batch, "job": job.id})
    ).id


def wait(
    folder: SweepFolder,
    scheduler: BatchClient,
    jobs: list[str],
    total: int,
    unfinished: set[str],
    report: Callable[[Progress], None],
) -> None:
    """Reports progress until each of the jobs has ended or is stuck."""
    watches, pause = list(map(scheduler.watch, jobs)), _FIRST_PAUSE
    while watches := [watch for watch in watches if watch.state() in (QUEUED, RUNNING)]:
        begun = unfinished & folder.begun()
        unfinished = unfinished - {n for n in begun if folder.record(n).get("status") in FINISHED}
        report(Progress(total, total - len(unfinished), 0, ""))
        time.sleep(pause)
        pause = min(1.2 * pause, _LONGEST_PAUSE)
