"""What a job's own supervisor needs from the scheduler that has started it."""

import os
import signal

from gpuclaim.schedulers.watch import JobResult, killed_by

SUPERVISOR_COMMAND = "gpuclaim\0supervise\0--"
"""It is in the supervisor's command line, as /proc shows that."""
ANSWER_TIME = 5.0
"""A scheduler that does not answer must not use up the time in which to save."""


class RunningJob:
    """The job in which this process runs. As it stands, it suits a machine with no scheduler."""

    kills_at_limit = False
    """The scheduler ends the job at its time limit, and whatever the job leaves running."""
    warns_at_limit = False
    """It sends SIGTERM first, and leaves some time to save."""

    def __init__(self, nodes: int = 1, requeues: int = 0) -> None:
        self.nodes, self.requeues = nodes, requeues

    def id(self) -> str:
        return str(os.getpid())

    def task(self) -> str:
        """Returns the number of the array's task, or "" for a plain job."""
        return os.environ.get("GPUCLAIM_TASK", "")

    def queued_run_number(self) -> int | None:
        """Returns this run's number, if all the job's possible runs were queued at the start."""
        return None

    def delete_later_runs(self) -> None:
        """Takes those that are not needed out of the queue."""

    def age(self) -> float:
        """Returns the seconds of the time limit that went before the job's script began."""
        return 0

    def end_time(self, began: float) -> float | None:
        """Asks the scheduler when the job's time is up. Returns None if it does not say."""
        return None

    def why_stopped(self) -> JobResult | None:
        """Returns the ending that a SIGTERM from outside means, or None if the job may go on."""
        return killed_by(signal.SIGTERM)

    def warn_steps(self) -> None:
        """Sends SIGTERM to the parts of the job that the scheduler itself has started."""

    def requeue(self) -> int | None:
        """Puts the job back in the queue, and returns the status with which to exit.

        It returns None if the supervisor is to run the job again itself.
        """
        return None

    def safe_status(self, status: int) -> int:
        """Returns the command's status, unless the scheduler would take that for an order."""
        return status
