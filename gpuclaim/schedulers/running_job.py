"""What a job's own supervisor needs from the scheduler that has started it."""

import os

from gpuclaim.base.deadline import Deadline
from gpuclaim.schedulers.watch import JobResult


class RunningJob:
    """The job in which this process runs. As it stands, it suits a machine with no scheduler."""

    kills_at_limit = False
    """The scheduler ends the job at its time limit, and whatever the job leaves running."""
    warns_at_limit = False
    """It sends SIGTERM first, and leaves some time to save."""

    def __init__(self, nodes: int) -> None:
        self.nodes = nodes

    def id(self) -> str:
        return str(os.getpid())

    def task(self) -> str:
        """Returns the number of the array's task, or "" for a plain job."""
        return os.environ.get("GPUCLAIM_TASK", "")

    def age(self) -> float:
        """Returns the seconds of the time limit that went before the job's script began."""
        return 0

    def time_left(self) -> float | None:
        """Asks the scheduler, if that lets an admin change a running job's limit."""
        return None

    def why_stopped(self) -> JobResult | None:
        """Returns why the scheduler has sent SIGTERM, or None if it is not ending the job."""
        return None

    def warn_steps(self) -> None:
        """Sends SIGTERM to the parts of the job that the scheduler itself has started."""

    def requeue(self, limit: Deadline) -> int | None:
        """Puts the job back in the queue before its limit, and returns the status with which to exit.

        It returns None if the supervisor is to run the job again itself.
        """
        return None

    def safe_status(self, status: int) -> int:
        """Returns the command's status, unless the scheduler would take that for an order."""
        return status
