"""Follows a job that runs on this machine."""

import contextlib
import os
import subprocess
import threading
from typing import Any

from gpuclaim.base import processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.processes import Process, ProcessId
from gpuclaim.schedulers import environment, watch
from gpuclaim.schedulers.job_records import Submission
from gpuclaim.schedulers.watch import ENDED, QUEUED, RUNNING, JobResult, JobState, Watch

_KILL_TIME = 5.0
_UNRECORDED = JobResult(
    None, "left no record of its end, so its status is unknown: it was killed, or this machine was"
)


def local_job_of(process: Process) -> str | None:
    """Returns what tells the process's local job from any other, if it is in one."""
    return process.environment().get(environment.LOCAL_JOB)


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
        # An array's tasks may outlive its first process.
        return not (self.process and (self.process.alive() or (self.tasks and self._members())))

    def _ask_state(self) -> JobState:
        if self.has_ended_for_sure():
            return ENDED
        runs = self.record.runs().values() if self.record else None
        return RUNNING if runs is None or any(run.host for run in runs) else QUEUED

    def _ask_result(self, known: dict[str, JobResult]) -> JobResult:
        assumed = watch.of_process(self._child.wait()) if self._child else _UNRECORDED
        return watch.of_tasks({**dict.fromkeys(self.task_names, assumed), **known})

    def _cancel(self) -> None:
        timeout = Deadline(_KILL_TIME)
        while timeout.left and (members := self._members()):
            processes.kill_all(members, timeout)

    def _members(self) -> list[ProcessId]:
        """Returns the job's session and all below it, but for any job that it has submitted."""
        leader = Process.find(self.process.pid) if self.process else None
        if not self.process or (leader and leader.id != self.process):
            return []
        session = [each for each in processes.running() if _session_of(each) == self.process.pid]
        if not (job := next(filter(None, map(local_job_of, session)), None)):
            return []
        below = processes.among(p.pid for p in processes.with_descendants([p.id for p in session]))
        return [process.id for process in below if local_job_of(process) in (None, job)]


def _session_of(process: Process) -> int | None:
    with contextlib.suppress(OSError):
        return os.getsid(process.id.pid)
    return None
