"""gpuclaim.list_jobs(): a user's jobs, from one question to each scheduler and from the records."""

import contextlib
import re
import time
from collections.abc import Iterator
from typing import NamedTuple

from gpuclaim import schedulers
from gpuclaim.base import files
from gpuclaim.base.errors import SchedulerError
from gpuclaim.jobs import remembering
from gpuclaim.jobs.remembering import Remembered
from gpuclaim.schedulers.client import Client, ListedJob
from gpuclaim.schedulers.job_records import Result
from gpuclaim.schedulers.watch import ENDED, QUEUED, JobResult, Watch

RECENT = 10
# Grid Engine has to be asked about each job's wait.
_MOST_EXPLAINED = 10
_ACCOUNTING_TIME = 60
_LOG_TAIL = 4096


class JobInfo(NamedTuple):
    """How a job stands."""

    id: str
    scheduler: str
    name: str
    state: str
    """queued, running, stuck, succeeded, failed, timeout, cancelled or unknown"""
    reason: str
    """Why it waits, or how it has ended."""
    status: int | None
    gpus: int | None
    """On each node."""
    nodes: int | None
    hosts: tuple[str, ...]
    run: int | None
    """It counts from 1, once the job has begun."""
    submitted: float | None
    log: str | None
    """None if the job is not from `submit`."""


def list_jobs(scheduler: str | None = None, *, all: bool = False) -> list[JobInfo]:
    """Returns your jobs that have not ended and the last ten to end, oldest first.

    With `all`, it has every job that is still remembered.
    """
    found = [job for client in schedulers.clients_here(scheduler) for job in _of(client, all)]
    return sorted(found, key=lambda job: (job.submitted or 0, int(job.id)))


def _of(client: Client, everything: bool) -> Iterator[JobInfo]:
    listed = {job.id: job for job in client.my_jobs()}
    ended, queued = [], 0
    for job in remembering.here(client.name):
        result = job.record.result()
        if result and job.submission.id in listed and result.status is not None:
            continue  # Another job has been given its id.
        live, watch = listed.pop(job.submission.id, None), job.watch()
        # The list may lack a job on another cluster, or one that the user's filters hide.
        is_over = result or (job.record.has_succeeded() and not job.submission.process)
        state = live.state if live else ENDED if is_over else watch.ask_state()
        if state == ENDED:
            ended.append(_Ended(job, watch, result or _note_end(job)))
            continue
        queued += state == QUEUED
        reason = state.reason or (live.why_waiting if live else "")
        if state == QUEUED and queued <= _MOST_EXPLAINED:
            reason = _why_waiting(job, watch, reason)
        yield _info(job, state.phase, reason, None, live.hosts if live else ())
    ended.sort(key=lambda each: each.stored.ended)
    shown = ended if everything else ended[-RECENT:]
    # Oldest first, since a job's ending may follow from that of an earlier one.
    for each in sorted(shown, key=lambda each: each.job.submission.submitted):
        ending = _ending(each)
        yield _info(each.job, ending.state, ending.cause, ending.status, ())
    for other in listed.values():
        queued += other.state == QUEUED
        yield _info_of_other(client, other, queued <= _MOST_EXPLAINED)


class _Ended(NamedTuple):
    job: Remembered
    watch: Watch
    stored: Result


def _note_end(job: Remembered) -> Result:
    """Stores that the job is over, so that the next list need not ask about it again."""
    result = Result(
        status=None, ended=job.record.last_change(), gone_since=time.time(), is_settled=False
    )
    job.record.save_result(result)
    return result


def _ending(ended: _Ended) -> JobResult:
    """Returns how the job has ended. The accounts are given a minute to learn that."""
    job, watch, stored = ended
    if stored.is_settled:
        return JobResult(stored.status, stored.reason)
    watch.waits_for_accounts = False
    ending = (watch.state() == ENDED and watch.ask_result()) or JobResult(None, "has ended")
    if ending.status is None and time.time() > stored.gone_since + _ACCOUNTING_TIME:
        job.record.save_result(Result(status=None, reason=ending.reason))
    return ending


def _why_waiting(job: Remembered, watch: Watch, listed: str) -> str:
    with contextlib.suppress(SchedulerError):
        if reason := watch.why_waiting(listed):
            return reason
    # A local job says there why it cannot have its GPUs.
    said = re.search(r"gpuclaim: waiting: (.*)\n\Z", files.read_tail(job.submission.log, _LOG_TAIL))
    return said[1] if said else ""


def _info(
    job: Remembered, state: str, reason: str, status: int | None, hosts: tuple[str, ...]
) -> JobInfo:
    own, run = job.submission, job.record.run("")
    hosts = hosts or ((run.host,) if run and run.host else ())
    return JobInfo(
        id=own.id,
        scheduler=own.scheduler,
        name=own.name,
        state=state,
        reason=reason,
        status=status,
        gpus=own.gpus,
        nodes=own.nodes,
        hosts=hosts,
        run=run.number if run and (run.host or run.requeues) else None,
        submitted=own.submitted,
        log=own.log,
    )


def _info_of_other(client: Client, job: ListedJob, may_ask: bool) -> JobInfo:
    reason = job.state.reason or job.why_waiting
    if job.state == QUEUED and not reason and may_ask:
        with contextlib.suppress(SchedulerError):
            reason = client.watch(job.id).why_waiting() or ""
    return JobInfo(
        id=job.id,
        scheduler=client.name,
        name=job.name,
        state=job.state.phase,
        reason=reason,
        status=None,
        gpus=job.gpus,
        nodes=None,
        hosts=job.hosts,
        run=None,
        submitted=job.submitted,
        log=None,
    )
