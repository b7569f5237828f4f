"""How a submitted job stands, and how it has ended."""

import logging
import signal
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple, TypeVar

from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError, UnknownEndingError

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


CANCELLED = JobResult(1, "was cancelled")
OUT_OF_TIME = JobResult(124, "reached its time limit")


def killed_by(number: int) -> JobResult:
    names = {each.value: each.name for each in signal.Signals}
    return JobResult(128 + number, f"was killed by {names.get(number, f'signal {number}')}")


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
    cause = failed[task].reason or f"exited with status {failed[task].status}"
    count = f"{len(failed)} of its {len(endings)} tasks did not succeed"
    highest = max(ending.status or 0 for ending in failed.values())
    return JobResult(highest, f"ended, but {count}: {task} {cause}")


class JobState(NamedTuple):
    """Where a job stands. An array has ended only once all of its tasks have."""

    phase: Literal["queued", "running", "stuck", "ended"]
    reason: str = ""
    """For a job that will go no further by itself, a sentence with the cause and the remedy."""


QUEUED, RUNNING, ENDED = JobState("queued"), JobState("running"), JobState("ended")


class Watch(ABC):
    """Follows one job. All that waits for a job or cancels one goes through this.

    `state` and `result` may be called very often. They ask the scheduler ever less often, and
    outlast its restart. The methods that a scheduler provides ask it at once, and may raise.
    """

    def __init__(self, job: str) -> None:
        self.job = job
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

    @abstractmethod
    def ask_state(self) -> JobState: ...

    @abstractmethod
    def ask_result(self) -> JobResult | None:
        """Returns how a job that is over has ended, or None while that may yet be learned."""

    @abstractmethod
    def cancel(self) -> None:
        """Ends the job, unless it has ended."""

    def why_waiting(self) -> str | None:
        """Returns the scheduler's words on why a queued job has not started."""
        return None

    def has_ended_for_sure(self) -> bool:
        """Whether that is known without asking the scheduler."""
        return False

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
