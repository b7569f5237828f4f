"""The shepherd hook's view of a parallel job, on a host that is not its master.

Grid Engine runs no prolog there. So the job's first task makes the claim, for all of its tasks.
"""

import os
import re
from collections.abc import Mapping

from gpuclaim.base.deadline import Deadline
from gpuclaim.claims.record import SchedulerDetails
from gpuclaim.schedulers.adapter import Demand, Limits
from gpuclaim.schedulers.sge import job_files, spooled_job, task_variables
from gpuclaim.schedulers.sge.adapter import JOB_ERROR, SgeAdapter
from gpuclaim.schedulers.sge.request import QUEUES_VARIABLE, HostShare, JobRequest


class TaskAdapter(SgeAdapter):
    """A task as its spool folder shows it. Its shepherd, yet to start, is the claim's owner."""

    can_requeue = False

    def demand(self, deadline: Deadline) -> Demand:
        submission, job_file = self._submission(deadline), spooled_job.path_of(self._spool)
        details = SchedulerDetails(
            job_folder=self._spool.job_folder,
            job_file=job_file if os.path.exists(job_file) else None,
        )
        job = self.job._replace(user=submission.owner, details=details)
        share = HostShare(sum(self._slots_by_queue().values()), is_master=False)
        return Demand(job, self._gpus(submission, share), self._execution()._replace(epilog="none"))

    def _slots_by_queue(self) -> dict[str, int]:
        """Returns the job's slots on this host. Of several queues, execd knows only the first."""
        told = re.findall(r"([^/:]+):([0-9]{1,6})", self._spool.variable(QUEUES_VARIABLE) or "")
        own = self._spool.own_queue
        return {**{queue: int(slots) for queue, slots in told}, own.queue: own.slots}

    def _queues(self, submission: JobRequest, share: HostShare) -> list[tuple[str, HostShare]]:
        return [(queue, HostShare(n, False)) for queue, n in self._slots_by_queue().items()]

    def admit(self, variables: Mapping[str, str], warning: str, limits: Limits) -> None:
        job_files.remove_stale()
        task_variables.write(
            self.job, self._spool.job_folder, self._with_copies(variables, limits), limits
        )

    def fail(self, reason: str, request_is_at_fault: bool) -> int:
        self._spool.set_variables({"GPUCLAIM_FAULT": reason[:2000]})
        return JOB_ERROR
