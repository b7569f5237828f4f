"""A Grid Engine job, seen from within.

A job on one node is requeued by its exit status. On several, that would keep it off its other
hosts for good, and only an admin host may use `qmod -rj`. So such a job is submitted as an array
that runs one task at a time: each task is one of its runs, and the last run deletes the rest.
"""

import contextlib
import math
import os

from gpuclaim.base import commands, processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError
from gpuclaim.schedulers.running_job import ANSWER_TIME, RunningJob
from gpuclaim.schedulers.sge import qstat_xml

_RUN_AGAIN, _ERROR = 99, 100


class SgeRunningJob(RunningJob):
    """Grid Engine kills a job at its limit, with no warning."""

    kills_at_limit = True

    def id(self) -> str:
        return os.environ["JOB_ID"]

    def task(self) -> str:
        return "" if self.queued_run_number() else _task_number()

    def queued_run_number(self) -> int | None:
        task = _task_number()
        return int(task) if task and self.nodes > 1 and self.requeues else None

    def age(self) -> float:
        shepherds = (p for p in processes.current().ancestors() if p.name == "sge_shepherd")
        return next(shepherds, processes.current()).age

    def end_time(self, began: float) -> float | None:
        with contextlib.suppress(SchedulerError, ValueError):
            requests = qstat_xml.decode(_run("qstat", "-j", self.id(), "-xml")).requests
            limits = [float(each.amount) for each in requests if each.name == "h_rt"]
            return began + min(limits, default=math.inf)
        return None

    def requeue(self) -> int:
        if self.nodes > 1 and not self.queued_run_number():
            raise SchedulerError("on several nodes, it needs the `-t` of the built-in template")
        return 1 if self.queued_run_number() else _RUN_AGAIN

    def delete_later_runs(self) -> None:
        if (number := self.queued_run_number()) and number <= self.requeues:
            with contextlib.suppress(SchedulerError):  # They would find that the job has ended.
                _run("qdel", self.id(), "-t", f"{number + 1}-{self.requeues + 1}")

    def safe_status(self, status: int) -> int:
        return 1 if self.nodes > 1 and status in (_RUN_AGAIN, _ERROR) else status


def _task_number() -> str:
    task = os.environ.get("SGE_TASK_ID", "")
    return task if task.isdecimal() else ""


def _run(program: str, *arguments: str) -> str:
    path = f"{os.environ['SGE_ROOT']}/bin/{os.environ['ARC']}/{program}"
    return commands.run([path, *arguments], deadline=Deadline(ANSWER_TIME)).stdout
