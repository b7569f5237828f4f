"""The task hook's view of a parallel job, on a host that is not its master.

Grid Engine runs no prolog there. So the job's first task makes the claim, for all of its tasks.
"""

import os
from collections.abc import Mapping

from gpuclaim.base.deadline import Deadline
from gpuclaim.config import Config
from gpuclaim.schedulers.adapter import Demand, Limits
from gpuclaim.schedulers.sge import job_files, spooled_job, task_variables
from gpuclaim.schedulers.sge.adapter import JOB_ERROR, SgeAdapter
from gpuclaim.schedulers.sge.request import HostShare
from gpuclaim.schedulers.sge.witness import JOB_FILE, JOB_FOLDER


class TaskAdapter(SgeAdapter):
    """A task as its spool folder shows it. Its shepherd, yet to start, is the claim's owner."""

    can_requeue = False
    has_epilog = False

    def demand(self, config: Config, deadline: Deadline) -> Demand:
        submission = self._submission(config, deadline)
        self._serves_containers = config.container_variables
        job_file = spooled_job.path_of(self._spool)
        marks = {
            JOB_FOLDER: self._spool.job_folder,
            JOB_FILE: job_file if os.path.exists(job_file) else None,
        }
        job = self.job._replace(user=submission.owner, marks=marks)
        share = HostShare(self._spool.slots_here, is_master=False)
        return Demand(job, self._gpus(submission, share, config))

    def admit(self, variables: Mapping[str, str], warning: str, limits: Limits) -> None:
        job_files.remove_stale()
        task_variables.write(
            self.job, self._spool.job_folder, self._with_copies(variables, limits), limits
        )

    def refuse(self, reason: str) -> int:
        self._spool.set_variables({"GPUCLAIM_FAULT": reason[:2000]})
        return JOB_ERROR
