"""The prolog's and epilog's view of a Grid Engine job."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Mapping

from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import GpuClaimError, RequestError
from gpuclaim.base.processes import Process
from gpuclaim.claims.need import Need
from gpuclaim.claims.record import JobClaim
from gpuclaim.config import Config
from gpuclaim.node.names import parse_name, select_named
from gpuclaim.schedulers.adapter import Adapter, Demand, SchedulerChoice
from gpuclaim.schedulers.sge import job_files
from gpuclaim.schedulers.sge.spool import Spool

# Any other status from a hook, 0 apart, puts the whole queue in error.
_RESCHEDULE, _JOB_ERROR = 99, 100


class SgeAdapter(Adapter):
    """A job as its shepherd and its spool folder show it. The shepherd is the claim's owner."""

    output_reaches_owner = True

    def __init__(self, shepherd: Process, launcher: Process) -> None:
        self._shepherd, self._launcher = shepherd, launcher
        self.job, self.node = JobClaim("sge", "0", shepherd.id), os.uname().nodename
        # The epilog needs only the shepherd. The prolog meets the error again in `demand`.
        with contextlib.suppress(GpuClaimError, OSError):
            spool = self._spool
            marks = {"group_id": spool.group_id}
            self.job = self.job._replace(job=spool.job_and_task, user=spool.owner, marks=marks)

    @functools.cached_property
    def _spool(self) -> Spool:
        return Spool(self._shepherd, self._launcher)

    def demand(self, config: Config, deadline: Deadline) -> Demand:
        from gpuclaim.schedulers.sge import request, spooled_job

        if not (submission := spooled_job.read(self._spool)):
            from gpuclaim.schedulers.sge import qstat

            submission = qstat.ask(self._shepherd, self._spool, deadline)
        job = self.job._replace(user=submission.owner)
        requested = submission.requests_for(config.complex)
        default = request.ComplexRequest(config.complex_default, config.complex_default_per)
        slots = self._spool.slots_by_host()
        here, elsewhere = request.debited(requested or [default], slots)
        if elsewhere and not config.allow_multi_host:
            raise RequestError(
                "the job was also granted GPUs on other hosts, where Grid Engine runs no prolog; "
                "use a parallel environment that stays on one host"
            )
        count = request.whole_number(here, slots[0], config.complex)
        if count and requested and config.complex_type != "count":
            return Demand(job, self._read_rsmap(config, count))
        return Demand(job, Need(count))

    def _read_rsmap(self, config: Config, count: int) -> SchedulerChoice:
        """Returns the GPUs whose ids Grid Engine has granted from a resource map."""
        variable = f"SGE_HGR_{config.complex}"
        ids = (self._spool.variable(variable) or "").split()
        if len(ids) != count:
            raise RequestError(
                f"{variable} has {len(ids)} ids for a request of {count}; "
                f"if {config.complex} is not an RSMAP, remove complex_type from the configuration"
            )
        # An id is repeated for each share of a GPU.
        names = list(dict.fromkeys(map(_gpu_name, ids)))
        shared = config.complex_type == "shared-rsmap"
        return SchedulerChoice(lambda node, _: select_named(names, node), shared)

    def admit(self, variables: Mapping[str, str], warning: str = "") -> None:
        self._spool.set_variables(variables)
        job_files.write(self.job, variables)
        if warning:
            _tell_owner(f"warning: {warning}")

    def is_array_task(self, deadline: Deadline) -> bool:
        with contextlib.suppress(GpuClaimError, OSError):
            return self._spool.is_array_task
        return False

    def requeue(self, reason: str, deadline: Deadline) -> int:
        _tell_owner(f"{reason}. The job goes back to the queue.")
        return _RESCHEDULE

    def refuse(self, reason: str) -> int:
        number = self.job.job.partition(".")[0]
        _tell_owner(f"{reason}. The job is in error state; `qmod -cj {number}` tries it again.")
        return _JOB_ERROR

    def owns(self, claim: JobClaim) -> bool:
        # Not by job id: a rescheduled job keeps it, and its last run may live on as an orphan.
        return claim.owner == self._shepherd.id

    def clean_up(self) -> None:
        job_files.remove(self.job)


def _tell_owner(message: str) -> None:
    """Prints to the job's own error file, unless that is over its size limit."""
    with contextlib.suppress(OSError):
        print(f"gpuclaim: {message}", file=sys.stderr, flush=True)


def _gpu_name(rsmap_id: str) -> str:
    with contextlib.suppress(ValueError):
        return parse_name(rsmap_id)
    if numbered := re.fullmatch(r"[A-Za-z_/-]+([0-9]{1,4})", rsmap_id):
        return parse_name(numbered[1])
    raise RequestError(f"the RSMAP id {rsmap_id!r} names no GPU; use ids such as 0, gpu0 or a UUID")
