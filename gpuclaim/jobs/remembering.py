"""Finds the records of a user's jobs, and keeps them from growing for ever."""

import contextlib
import functools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gpuclaim import schedulers
from gpuclaim.base.errors import SchedulerError
from gpuclaim.schedulers import job_records
from gpuclaim.schedulers.job_records import JobRecord, Submission
from gpuclaim.schedulers.watch import ENDED, Watch

MOST_JOBS, MOST_DAYS = 1000, 90
_PRUNING_INTERVAL = 3600


class Remembered(NamedTuple):
    """A job that `submit` has submitted."""

    record: JobRecord
    submission: Submission

    def watch(self) -> Watch:
        watch = schedulers.client_for(self.submission.scheduler).watch_again(self.submission)
        watch.record = self.record
        return watch


def here(scheduler: str | None = None, job: str | None = None) -> Iterator[Remembered]:
    """Yields the jobs of this machine and its clusters, newest first, and each id only once."""
    cluster_of, seen = functools.cache(lambda name: schedulers.client_for(name).cluster()), set()
    for record in job_records.newest_first():
        found = record.submission()
        if not found or found.scheduler not in schedulers.NAMES:
            continue
        if scheduler in (None, found.scheduler) and job in (None, found.id):
            key = (found.scheduler, found.id)
            # A cluster has no name while its controller is down.
            is_here = found.cluster is None or cluster_of(found.scheduler) in (None, found.cluster)
            if key not in seen and is_here:
                seen.add(key)
                yield Remembered(record, found)


def find(scheduler: str, job: str) -> Remembered | None:
    return next(here(scheduler, job), None)


def prune() -> None:
    """Removes the old records of jobs that have ended. It looks once an hour at most."""
    stamp = Path(job_records.folder(), ".pruned")
    with contextlib.suppress(OSError, SchedulerError):
        if stamp.exists() and abs(time.time() - stamp.stat().st_mtime) < _PRUNING_INTERVAL:
            return
        stamp.touch(0o600)
        oldest = time.time() - MOST_DAYS * 86_400
        records = list(job_records.newest_first())
        old = {each.path for each in records if os.stat(each.path).st_mtime < oldest}
        doomed = old | {each.path for each in records[MOST_JOBS:]}
        if doomed:
            _remove_unneeded(records, doomed, old)


def _remove_unneeded(records: list[JobRecord], doomed: set[str], old: set[str]) -> None:
    """Spares a job that may not have ended, and those that it waits for."""
    ours = {job.record.path: job for job in here()}

    @functools.cache
    def listed(scheduler: str) -> set[str]:
        return {job.id for job in schedulers.client_for(scheduler).my_jobs()}

    def may_be_live(record: JobRecord) -> bool:
        if record.result():
            return False
        if not (job := ours.get(record.path)):  # Only its own cluster can tell.
            return record.path not in old
        if job.submission.id in listed(job.submission.scheduler):
            return True
        return record.has_succeeded() is None and job.watch().ask_state() != ENDED

    needed = set()
    for record in records:
        earlier = set(found.after.values()) if (found := record.submission()) else set()
        if doomed & {record.path, *earlier} and may_be_live(record):
            needed |= {record.path, *earlier}
    for path in doomed - needed:
        JobRecord(path).remove()
