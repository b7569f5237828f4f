"""Follows a job that runs on this machine."""

import contextlib
import math
import os
import signal
import subprocess
import threading

from gpuclaim.base import processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.schedulers import watch
from gpuclaim.schedulers.job_spec import JobSpec
from gpuclaim.schedulers.watch import CANCELLED, OUT_OF_TIME, Ending, Watch

_KILL_TIME = 5.0
_TASK_FAILED = 123  # As xargs says it.


class LocalWatch(Watch):
    """Follows the job's first process, which leads a session."""

    def __init__(self, process: subprocess.Popen[bytes], spec: JobSpec) -> None:
        super().__init__(str(process.pid))
        self._process, self._is_array = process, bool(spec.array)
        self._limit, self._was_cancelled = Deadline(spec.time or math.inf), False
        self._ending: Ending | None = None
        threading.Thread(target=self._wait, daemon=True).start()

    def ending(self) -> Ending | None:
        return self._ending

    def cancel(self) -> None:
        if not self._ending:
            self._was_cancelled = True
            kill_session(self._process.pid)

    def _wait(self) -> None:
        status = self._process.wait()
        if self._was_cancelled:
            self._ending = CANCELLED
        elif status in (OUT_OF_TIME.status, -signal.SIGKILL) and not self._limit.left:
            self._ending = OUT_OF_TIME
        elif status == _TASK_FAILED and self._is_array:
            self._ending = Ending(status, "ended, but not all of its tasks succeeded")
        else:
            self._ending = Ending(status) if status >= 0 else watch.killed_by(-status)


def kill_session(leader: int) -> None:
    """Kills all of a job. Its process group would not do, since `timeout` makes another."""
    patience = Deadline(_KILL_TIME)
    while patience.left and (members := [p.id for p in processes.running() if _is_in(p, leader)]):
        processes.kill_all(members, patience)


def _is_in(process: processes.Process, session: int) -> bool:
    with contextlib.suppress(OSError):
        return os.getsid(process.id.pid) == session
    return False
