"""Follows a job that runs on this machine."""

import contextlib
import os
import subprocess
import threading
from typing import Any

from gpuclaim.base import processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.processes import ProcessId
from gpuclaim.schedulers import watch
from gpuclaim.schedulers.job_records import Submission
from gpuclaim.schedulers.watch import ENDED, QUEUED, RUNNING, JobResult, JobState, Watch

_KILL_TIME = 5.0
_UNRECORDED = JobResult(
    None, "left no record of its end, so its status is unknown: it was killed, or this machine was"
)


def process_of(submission: Submission) -> ProcessId | None:
    """Returns a local job's first process, unless the machine has been restarted since."""
    pid, start, boot = submission.process or (0, 0, "")
    return ProcessId(pid, start) if boot == processes.boot_id() else None


class LocalWatch(Watch):
    """Follows the job's first process, which leads a session."""

    def __init__(self, job: str, process: ProcessId | None, tasks: range) -> None:
        super().__init__(job, tasks)
        self.process = process
        self._child: subprocess.Popen[bytes] | None = None

    def reap(self, child: subprocess.Popen[bytes]) -> None:
        """Collects the job's status, as only its parent can."""
        self._child = child
        threading.Thread(target=child.wait, daemon=True).start()

    def details(self) -> dict[str, Any]:
        return {"process": self.process and (*self.process, processes.boot_id())}

    def has_ended_for_sure(self) -> bool:
        return not (self.process and self.process.alive())

    def _ask_state(self) -> JobState:
        if self.has_ended_for_sure():
            return ENDED
        runs = self.record.runs().values() if self.record else None
        return RUNNING if runs is None or any(run.host for run in runs) else QUEUED

    def _ask_result(self, known: dict[str, JobResult]) -> JobResult:
        assumed = _UNRECORDED
        if self._child:
            status = self._child.wait()
            assumed = JobResult(status) if status >= 0 else watch.killed_by(-status)
        return watch.of_tasks({**dict.fromkeys(self.task_names, assumed), **known})

    def _cancel(self) -> None:
        """Kills all of the job. Some of it may have left the session, or lost its parent."""
        timeout = Deadline(_KILL_TIME)
        while self.process and timeout.left and (members := _session(self.process.pid)):
            processes.kill_all(processes.with_descendants(members), timeout)


def _session(leader: int) -> list[ProcessId]:
    members = []
    for process in processes.running():
        with contextlib.suppress(OSError):
            members += [process.id] if os.getsid(process.id.pid) == leader else []
    return members
