"""Waits for a job's end, and says why it is queued or did not succeed."""

import contextlib
import logging
import sys

from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError, UnknownEndingError
from gpuclaim.base.text import printable
from gpuclaim.jobs.following import Follower
from gpuclaim.schedulers.watch import QUEUED, Watch

log = logging.getLogger("gpuclaim")

_INTERVAL = 0.2
_FIRST_QUESTION, _QUESTION_INTERVAL = 3.0, 10.0


def wait(watch: Watch, patience: Deadline, follower: Follower | None = None) -> int:
    """Returns the job's exit status. Meanwhile, `follower` copies its output to sys.stdout."""
    next_question, said = Deadline(_FIRST_QUESTION), set()
    while True:
        ending, state = watch.result(), watch.state()
        stuck = state.reason
        if state == QUEUED and not next_question.left:
            next_question = Deadline(_QUESTION_INTERVAL)
            with contextlib.suppress(SchedulerError):
                if (reason := watch.why_waiting()) and reason not in said:
                    said.add(reason)
                    log.warning("gpuclaim: job %s is waiting: %s", watch.job, printable(reason))
        if follower:  # Read after asking, or the job's last words could be missed.
            for text in follower.read(watch.job, last=bool(ending or stuck)):
                sys.stdout.write(text)
            sys.stdout.flush()
        if stuck:
            raise SchedulerError(stuck)
        if ending:
            if ending.status is None:
                raise UnknownEndingError(f"job {watch.job} {ending.reason}")
            if ending.reason:
                log.warning("gpuclaim: job %s %s", watch.job, ending.reason)
            return ending.status
        if not patience.pause(_INTERVAL):
            raise TimeoutError(f"job {watch.job} has not ended yet")
