"""A Grid Engine job, seen from within."""

import os

from gpuclaim.base import commands, processes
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

    def requeue(self) -> int:
        if self.nodes > 1:  # The status alone would keep the job off its other hosts for good.
            qmod = f"{os.environ['SGE_ROOT']}/bin/{os.environ['ARC']}/qmod"
            commands.output(qmod, "-rj", ".".join(filter(None, [self.id(), self.task()])))
        return _RUN_AGAIN

    def safe_status(self, status: int) -> int:
        return 1 if self.nodes > 1 and status in (_RUN_AGAIN, _ERROR) else status
