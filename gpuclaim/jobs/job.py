"""gpuclaim.Job: a job that has been submitted, in this process or any other."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from gpuclaim import schedulers
from gpuclaim.base.checks import checked
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import RequestError, SchedulerError
from gpuclaim.base.units import parse_duration
from gpuclaim.jobs import remembering, spec, waiting
from gpuclaim.jobs.waiting import Follower
from gpuclaim.schedulers.watch import Watch

watches: dict[tuple[str, str], Watch] = {}
"""Those of the jobs that this process has submitted, by scheduler and id. They are kept here so
that a Job stays a tuple of four plain values."""


class Job(NamedTuple):
    """A job that has been submitted."""

    id: str
    """The scheduler's id, or the pid of a local job."""
    scheduler: str
    log: str
    """The file with the job's output. An array's still holds {task}."""
    status: int | None = None
    """The exit status, if `submit` has waited for the job."""

    def wait(self, timeout: float | str | None = None) -> int:
        """Waits for the job's end. Returns its exit status, which is 0 only if it succeeded.

        Raises TimeoutError after `timeout`, SchedulerError if the job will never start, and
        UnknownEndingError if nobody can say how it has ended.
        """
        if self.status is not None:
            return self.status
        seconds = math.inf if timeout is None else checked("timeout", parse_duration, timeout)
        watch = watch_of(self)
        if "{task}" in self.log and not watch.tasks:
            # A scheduler keeps no trace of a queued task that is cancelled.
            raise SchedulerError(f"there is no record of array {self.id}, to tell its tasks")
        return waiting.wait(watch, Deadline(seconds))

    def cancel(self) -> bool:
        """Ends the job, whether it is queued or running. Returns False if it had ended."""
        return self.status is None and watch_of(self).cancel()

    def logs(self, follow: bool = False) -> Iterator[str]:
        """Yields the job's output so far, in pieces. With `follow`, it goes on until the end."""
        if not self.log:
            raise RequestError(f"job {self.id} is not from gpuclaim, which does not know its log")
        known = remembering.find(self.scheduler, self.id)
        follower = Follower(self.log, known.submission.log_starts if known else {})
        if follow:
            return waiting.output_until_end(watch_of(self), follower)
        return follower.read(self.id, last=True)


def find_job(id: str | int, scheduler: str | None = None) -> Job:
    """Returns your job with this id. Raises RequestError if you have none, or several."""
    job = checked("id", spec.job_id, id)
    known = [each.submission for each in remembering.here(scheduler, job)]
    found = [Job(job, each.scheduler, each.log) for each in known] or [
        Job(job, client.name, "")
        for client in schedulers.clients_here(scheduler)
        if any(each.id == job for each in client.my_jobs())
    ]
    if not found:
        raise RequestError(
            f"you have no job {job} here",
            "once it has ended, only one from `gpuclaim submit` is kept",
        )
    if len(found) > 1:
        names = " and ".join(each.scheduler for each in found)
        raise RequestError(f"scheduler: you have a job {job} under both {names}; name one")
    return found[0]


def watch_of(job: Job) -> Watch:
    if own := watches.get((job.scheduler, job.id)):
        return own
    known = remembering.find(job.scheduler, job.id)
    return known.watch() if known else schedulers.client_for(job.scheduler).watch(job.id)
