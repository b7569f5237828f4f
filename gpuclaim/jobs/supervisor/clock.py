"""When a job is warned of its time limit, and when it is killed."""

import math
import os
import time

from gpuclaim.schedulers.running_job import RunningJob

GRACE, GRACE_BEFORE_REQUEUE = 30, 120
_TIME_TO_REQUEUE = 10
# A large array of short tasks never gets to ask the scheduler.
_FIRST_QUESTION = 30
_VARIABLE = "GPUCLAIM_LIMIT"


class Clock:
    """One run's time limit. Times are by the calendar, so that a job's nodes can share them."""

    def __init__(
        self, job: RunningJob, grace: float = GRACE, began: float = 0, end: float = math.inf
    ) -> None:
        self._job, self._grace, self._began, self._end = job, grace, began, end
        self._first_question = time.time() + _FIRST_QUESTION

    @staticmethod
    def of_first_node(job: RunningJob) -> "Clock":
        """Returns the clock whose `variables` this process has been given."""
        return Clock(job, *map(float, os.environ.get(_VARIABLE, "").split()))

    def variables(self) -> dict[str, str]:
        return {_VARIABLE: f"{self._grace} {self._began} {self._end}"}

    def start(self, limit: float) -> None:
        self._began = time.time() - self._job.age()
        self._end = self._began + limit

    @property
    def next_look(self) -> float:
        """When `is_due` next has something to do."""
        return min(self._warning, self._first_question) if self._end < math.inf else math.inf

    @property
    def cut_off(self) -> float:
        """The end of the grace. It leaves a moment in which to requeue the job."""
        margin = min(_TIME_TO_REQUEUE, self._grace / 3) if self._job.kills_at_limit else 0
        return self._warning + self._grace - margin

    def is_due(self) -> bool:
        """Whether it is time to warn. The job may have been given another limit than it asked."""
        if time.time() < self.next_look:
            return False
        self._first_question = math.inf
        self._end = self._job.end_time(self._began) or self._end
        return time.time() + 1 >= self._warning

    @property
    def _warning(self) -> float:
        """A scheduler leaves no time after the limit, so there the grace comes before it."""
        return self._end - self._grace if self._job.kills_at_limit else self._end
