"""When a job is warned of its time limit, and when it is killed."""

import math
import os
import time

from gpuclaim.base.deadline import Deadline
from gpuclaim.schedulers.running_job import RunningJob

GRACE, GRACE_BEFORE_REQUEUE = 30, 120
_TIME_TO_REQUEUE = 10
_VARIABLE = "GPUCLAIM_LIMIT"


class Clock:
    """One run's time limit. Times are by the calendar, so that a job's nodes can share them."""

    def __init__(self, job: RunningJob, end: float = math.inf, grace: float = GRACE) -> None:
        self._job, self._end, self._grace = job, end, grace
        self._is_due = False

    @staticmethod
    def of_first_node(job: RunningJob) -> "Clock":
        """Returns the clock whose `variables` this process has been given."""
        return Clock(job, *map(float, os.environ.get(_VARIABLE, "").split()))

    def variables(self) -> dict[str, str]:
        return {_VARIABLE: f"{self._end} {self._grace}"}

    def start(self, limit: float) -> None:
        left = self._job.time_left()
        self._end = time.time() + (limit - self._job.age() if left is None else left)

    @property
    def warning(self) -> float:
        """A scheduler leaves no time after the limit, so there the grace comes before it."""
        return self._end - self._grace if self._job.kills_at_limit else self._end

    @property
    def cut_off(self) -> float:
        """The end of the grace. It leaves a moment in which to requeue the job."""
        margin = min(_TIME_TO_REQUEUE, self._grace / 3) if self._job.kills_at_limit else 0
        return self.warning + self._grace - margin

    @property
    def last_moment(self) -> Deadline:
        """A second before the scheduler kills the job."""
        return Deadline(self._end - 1 - time.time())

    def is_due(self) -> bool:
        """Whether it is time to warn. The job may have been suspended, or given more time."""
        if not self._is_due and time.time() >= self.warning:
            left = self._job.time_left()
            self._end = self._end if left is None else time.time() + left
            self._is_due = time.time() + 1 >= self.warning
        return self._is_due
