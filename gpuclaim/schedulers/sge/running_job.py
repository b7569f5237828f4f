"""A Grid Engine job, seen from within."""

import os
import re

from gpuclaim.base import commands, processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError
from gpuclaim.schedulers.running_job import RunningJob

_RUN_AGAIN, _ERROR = 99, 100


class SgeRunningJob(RunningJob):
    """Grid Engine kills a job at its limit, with no warning."""

    kills_at_limit = True

    def id(self) -> str:
        return os.environ["JOB_ID"]

    def task(self) -> str:
        task = os.environ.get("SGE_TASK_ID", "")
        return task if task.isdecimal() else ""

    def age(self) -> float:
        shepherds = (p for p in processes.current().ancestors() if p.name == "sge_shepherd")
        return next(shepherds, processes.current()).age

    def requeue(self, limit: Deadline) -> int:
        if self.nodes > 1:  # The status alone would keep the job off its other hosts for good.
            # So would a task that qmaster still takes to be running.
            while self._has_tasks():
                if not limit.pause(0.2):
                    raise SchedulerError("it still has tasks on its other nodes")
            _run("qmod", "-rj", ".".join(filter(None, [self.id(), self.task()])))
        return _RUN_AGAIN

    def safe_status(self, status: int) -> int:
        return 1 if self.nodes > 1 and status in (_RUN_AGAIN, _ERROR) else status

    def _has_tasks(self) -> bool:
        """Whether qmaster knows of any that `qrsh -inherit` has started, and that have not ended."""
        records = _run("qstat", "-j", self.id(), "-xml").split("<JAT_task_number>")
        own = (text for text in records if text.startswith(f"{self.task() or 1}<"))
        return any(re.search(r"<PET_id>[0-9]", text) for text in own)


def _run(program: str, *arguments: str) -> str:
    return commands.output(
        f"{os.environ['SGE_ROOT']}/bin/{os.environ['ARC']}/{program}", *arguments
    )
