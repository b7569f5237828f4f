"""A Slurm job, seen from within."""

import contextlib
import math
import os
import time

from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError
from gpuclaim.schedulers.running_job import ANSWER_TIME, RunningJob
from gpuclaim.schedulers.slurm import directives, programs
from gpuclaim.schedulers.watch import OUT_OF_TIME, JobResult

_STOPPED = JobResult(1, "was cancelled, or preempted")


class SlurmRunningJob(RunningJob):
    """At its limit a job gets SIGTERM, and SIGKILL after KillWait."""

    kills_at_limit = warns_at_limit = True

    def id(self) -> str:
        return os.environ.get("SLURM_ARRAY_JOB_ID") or os.environ["SLURM_JOB_ID"]

    def task(self) -> str:
        return os.environ.get("SLURM_ARRAY_TASK_ID", "")

    def end_time(self, began: float) -> float | None:
        shown = self._field("%L")
        left = math.inf if shown == "UNLIMITED" else directives.seconds(shown)
        return None if left is None else time.time() + left

    def why_stopped(self) -> JobResult | None:
        state, _, reason = self._field("%T %r").partition(" ")
        if not state:
            return super().why_stopped()
        if state == "RUNNING":
            return None
        return OUT_OF_TIME if reason == "TimeLimit" else _STOPPED

    def warn_steps(self) -> None:
        with contextlib.suppress(SchedulerError):
            programs.run("scancel", "--signal=TERM", self._name(), deadline=Deadline(ANSWER_TIME))

    def requeue(self) -> int:
        programs.output("scontrol", "requeue", self._name())
        return 1

    def _name(self) -> str:
        """One task of an array has the whole array's id."""
        return "_".join(filter(None, [self.id(), self.task()]))

    def _field(self, fields: str) -> str:
        with contextlib.suppress(SchedulerError):
            command = ("squeue", "-ah", "--states=all", f"--jobs={self._name()}")
            done = programs.run(*command, f"--format={fields}", deadline=Deadline(ANSWER_TIME))
            return done.stdout.strip()
        return ""
