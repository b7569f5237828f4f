"""How a submitted job stands, and how it has ended."""

import logging
import signal
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError, UnknownEndingError

_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 10.0
_FAILURES_BEFORE_WARNING = 3
_MOST_FAILURES = 360  # About an hour.


class Ending(NamedTuple):
    """A job's exit status, which is 0 only if it ran and succeeded."""

    status: int | None
    """None if it is unknown."""
    reason: str = ""
    """Words to follow "job 7", such as "was cancelled". It is empty after a normal exit."""


CANCELLED = Ending(1, "was cancelled")
OUT_OF_TIME = Ending(124, "reached its time limit")


def killed_by(number: int) -> Ending:
    names = {each.value: each.name for each in signal.Signals}
    return Ending(128 + number, f"was killed by {names.get(number, f'signal {number}')}")


def of_tasks(endings: Mapping[str, Ending]) -> Ending:
    """Returns an array's ending from those of its tasks, by number. A plain job has one, "".

    One task that is known to have failed decides it, whatever is unknown of the others.
    """
    failed = {task: ending for task, ending in endings.items() if ending.status}
    unknown = {task: ending for task, ending in endings.items() if ending.status is None}
    if not (amiss := failed or unknown):
        return Ending(0)
    task = min(amiss, key=lambda task: (not amiss[task].reason, len(task), task))
    if not task:
        return amiss[task]
    if not failed:
        return Ending(None, f"has ended, but its task {task} {unknown[task].reason}")
    cause = failed[task].reason or f"exited with status {failed[task].status}"
    count = f"{len(failed)} of its {len(endings)} tasks did not succeed"
    highest = max(ending.status or 0 for ending in failed.values())
    return Ending(highest, f"ended, but {count}: {task} {cause}")


class Watch(ABC):
    """Follows one job."""

    def __init__(self, job: str) -> None:
        self.job = job

    @abstractmethod
    def ending(self) -> Ending | None:
        """Returns how the job has ended, or None if it has not. It may be called very often."""

    @abstractmethod
    def cancel(self) -> None: ...

    def why_waiting(self) -> str | None:
        """Returns the scheduler's words on why the job is still queued, if it is."""
        return None


class PolledWatch(Watch):
    """Follows a job by asking its scheduler, ever less often."""

    def __init__(self, job: str) -> None:
        super().__init__(job)
        self._ending: Ending | None = None
        self._failures = 0
        self._pause, self._next = _FIRST_PAUSE, Deadline(0)

    def ending(self) -> Ending | None:
        if self._ending and self._ending.status is None:
            self._ending = None  # The accounts may have caught up since.
        if not self._ending and not self._next.left:
            try:
                self._ending, self._failures = self.ask(), 0
            except SchedulerError as error:
                self._note_failure(error)
            self._pause = min(1.2 * self._pause, _LONGEST_PAUSE)
            self._next = Deadline(self._pause)
        return self._ending

    def _note_failure(self, error: SchedulerError) -> None:
        """Says so once, and gives up only after a long time. Jobs outlast a scheduler's restart."""
        self._failures += 1
        if self._failures == _FAILURES_BEFORE_WARNING:
            logging.getLogger("gpuclaim").warning("gpuclaim: %s; trying again", error)
        if self._failures >= _MOST_FAILURES:
            raise UnknownEndingError(f"job {self.job} cannot be followed, and may go on: {error}")

    @abstractmethod
    def ask(self) -> Ending | None:
        """Asks the scheduler how the job has ended."""
