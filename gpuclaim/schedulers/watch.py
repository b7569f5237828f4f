"""How a submitted job stands, and how it has ended."""

import logging
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError, UnknownEndingError
from gpuclaim.base.units import format_duration
from gpuclaim.schedulers.job_records import JobRecord, Result

T = TypeVar("T")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0
_FAILURES_BEFORE_WARNING = 3
_MOST_FAILURES = 360  # About an hour.


class JobResult(NamedTuple):
    """A job's exit status, which is 0 only if it ran and succeeded."""

    status: int | None
    """None if it is unknown."""
    reason: str = ""
    """Words to follow "job 7", such as "was cancelled". It is empty after a normal exit."""

    @property
    def cause(self) -> str:
        """The reason, or else the status of a failure in such words."""
        return self.reason or (f"exited with status {self.status}" if self.status else "")

    @property
    def state(self) -> str:
        """The word that `gpuclaim jobs` has for it."""
        if not self.status:
            return "unknown" if self.status is None else "succeeded"
        if self.status == OUT_OF_TIME.status and self.reason.startswith("reached its "):
            return "timeout"
        return "cancelled" if self.reason.startswith((CANCELLED.reason, _NOT_RUN)) else "failed"


CANCELLED = JobResult(1, "was cancelled")
_NOT_RUN = "did not run, since job"
_ON_FAULTY_GPU, _IDLE = "failed on a faulty GPU", "was ended because its GPUs were idle for"
OUT_OF_TIME = JobResult(124, "reached its time limit")


def on_faulty_gpu(status: int | None, fault: str) -> JobResult:
    return JobResult(status, f"{_ON_FAULTY_GPU}: {fault}")


def ended_as_idle(seconds: float) -> JobResult:
    return JobResult(1, f"{_IDLE} {format_duration(seconds)}, which is this site's limit")


def is_about_gpus(result: JobResult) -> bool:
    """Whether the job has recorded what no scheduler knows: a faulty GPU, or idle ones."""
    return result.reason.startswith((_ON_FAULTY_GPU, _IDLE))


def not_run_after(job: str) -> JobResult:
    return JobResult(1, f"{_NOT_RUN} {job} did not succeed")


def killed_by(number: int) -> JobResult:
    names = {each.value: each.name for each in signal.Signals}
    return JobResult(128 + number, f"was killed by {names.get(number, f'signal {number}')}")


def of_process(status: int) -> JobResult:
    """Returns the ending of a process with this exit status, or with minus this signal."""
    return JobResult(status) if status >= 0 else killed_by(-status)


def of_tasks(endings: Mapping[str, JobResult]) -> JobResult:
    """Returns an array's ending from those of its tasks, by number. A plain job has one, "".

    One task that is known to have failed decides it, whatever is unknown of the others.
    """
    failed = {task: ending for task, ending in endings.items() if ending.status}
    unknown = {task: ending for task, ending in endings.items() if ending.status is None}
    if not (amiss := failed or unknown):
        return JobResult(0)
    task = min(amiss, key=lambda task: (not amiss[task].reason, len(task), task))
    if not task:
        return amiss[task]
    if not failed:
        return JobResult(None, f"has ended, but its task {task} {unknown[task].reason}")
    count = f"{len(failed)} of its {len(endings)} tasks did not succeed"
    highest = max(ending.status or 0 for ending in failed.values())
    return JobResult(highest, f"ended, but {count}: task {task} {failed[task].cause}")


class JobState(NamedTuple):
    """Where a job stands. An array has ended only once all of its tasks have."""

    phase: Literal["queued", "running", "stuck", "ended"]
    reason: str = ""
    """For a job that will go no further by itself, a sentence with the cause and the remedy."""


QUEUED, RUNNING, ENDED = JobState("queued"), JobState("running"), JobState("ended")


class Watch(ABC):
    """Follows one job. All that waits for a job or cancels one goes through this.

    `state` and `result` may be called very often. They ask the scheduler ever less often, and
    outlast its restart. The other methods ask it at once, and may raise. What the job has
    recorded of its own ending needs no accounts, and outlasts the scheduler's memory.
    """

    def __init__(self, job: str, tasks: Sequence[int] = ()) -> None:
        self.job, self.tasks = job, tasks
        self.record: JobRecord | None = None
        self.waits_for_accounts = True
        """It waits for the accounts to catch up, before it calls an ending unknown."""
        self._was_cancelled = False
        self._state = QUEUED
        self._result: JobResult | None = None
        self._failures = 0
        self._pause, self._next = _FIRST_PAUSE, Deadline(0)

    def state(self) -> JobState:
        if self._state != ENDED:
            self._state = self._poll(self.ask_state, self.has_ended_for_sure()) or self._state
            if self._state == ENDED:
                self._next = Deadline(0)
        return self._state

    def result(self) -> JobResult | None:
        """Returns how the job has ended. That may come some time after its state says so."""
        # The accounts may catch up on a result that is unknown.
        if self.state() == ENDED and (not self._result or self._result.status is None):
            self._result = self._poll(self.ask_result)
        return self._result

    @property
    def task_names(self) -> list[str]:
        return list(map(str, self.tasks)) or [""]

    def ask_state(self) -> JobState:
        return ENDED if self._stored_result() else self._ask_state()

    def ask_result(self) -> JobResult | None:
        """Returns how a job that is over has ended, or None while that may yet be learned."""
        if stored := self._stored_result():
            return stored
        runs = self.record.runs() if self.record else {}
        known = {t: JobResult(r.status, r.reason) for t, r in runs.items() if r.status is not None}
        has_succeeded = all(known.get(task) == JobResult(0) for task in self.task_names)
        result: JobResult | None
        if self._is_cancelled() and not has_succeeded:
            result = CANCELLED
        elif not runs and (
            failed := [j for j, has in self._earlier_jobs().items() if has is False]
        ):
            result = not_run_after(failed[0])
        else:
            result = self._ask_result(known)
        if self.record and result and result.status is not None:
            self.record.save_result(Result(status=result.status, reason=result.reason))
        return result

    def cancel(self) -> bool:
        """Ends the job. Returns False if it had ended."""
        if self._ask_state() == ENDED:
            return False
        if self.record:
            self.record.reopen()
        self._set_cancelled(True)  # First, since another process may be waiting for the job.
        try:
            self._cancel()
        except SchedulerError:
            self._set_cancelled(False)
            if self._ask_state() == ENDED:
                return False
            raise
        return True

    def why_waiting(self, listed: str = "") -> str | None:
        """Says why a queued job has not started. `listed` is what the scheduler has said of it."""
        earlier = self._earlier_jobs()
        if failed := [job for job, has in earlier.items() if has is False]:
            return f"job {failed[0]} did not succeed, so this one will end without running"
        if awaited := [job for job, has in earlier.items() if not has]:
            return f"it comes after job {', '.join(awaited)}"
        return listed or self._why_waiting()

    @abstractmethod
    def _ask_state(self) -> JobState: ...

    @abstractmethod
    def _ask_result(self, known: dict[str, JobResult]) -> JobResult | None:
        """Returns the whole job's ending. `known` has those that its tasks have recorded."""

    @abstractmethod
    def _cancel(self) -> None: ...

    def details(self) -> dict[str, Any]:
        """Returns the fields of a Submission that only this scheduler has."""
        return {}

    def _why_waiting(self) -> str | None:
        return None

    def has_ended_for_sure(self) -> bool:
        """Whether that is known without asking the scheduler."""
        return False

    def _stored_result(self) -> JobResult | None:
        stored = self.record.result() if self.record else None
        return (
            JobResult(stored.status, stored.reason)
            if stored and stored.status is not None
            else None
        )

    def _earlier_jobs(self) -> dict[str, bool | None]:
        """Returns whether each of the jobs that this one comes after has succeeded."""
        submission = self.record.submission() if self.record else None
        earlier = submission.after.items() if submission else ()
        return {job: JobRecord(path).has_succeeded() for job, path in earlier}

    def _is_cancelled(self) -> bool:
        return self._was_cancelled or bool(self.record and self.record.is_cancelled())

    def _set_cancelled(self, is_cancelled: bool) -> None:
        self._was_cancelled = is_cancelled
        if self.record:
            self.record.set_cancelled(is_cancelled)

    def _poll(self, ask: Callable[[], T], at_once: bool = False) -> T | None:
        """Returns the answer, or None if it is too soon to ask or the scheduler fails."""
        if self._next.left and not at_once:
            return None
        answer = None
        try:
            answer, self._failures = ask(), 0
        except SchedulerError as error:
            self._note_failure(error)
        self._pause = min(1.2 * self._pause, _LONGEST_PAUSE)
        self._next = Deadline(self._pause)
        return answer

    def _note_failure(self, error: SchedulerError) -> None:
        """Says so once, and gives up only after a long time."""
        self._failures += 1
        if self._failures == _FAILURES_BEFORE_WARNING:
            logging.getLogger("gpuclaim").warning("gpuclaim: %s; trying again", error)
        if self._failures >= _MOST_FAILURES:
            raise UnknownEndingError(f"job {self.job} cannot be followed, and may go on: {error}")
