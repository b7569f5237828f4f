"""The prolog's and epilog's view of a Grid Engine job."""

import contextlib
import functools
import re
import sys
from collections.abc import Mapping, Sequence

from gpuclaim.base import files
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import GpuClaimError, RequestError, SchedulerError
from gpuclaim.base.processes import Process
from gpuclaim.claims.ledger import Ledger
from gpuclaim.claims.record import Record
from gpuclaim.config import Config
from gpuclaim.node.names import parse_name, select_named
from gpuclaim.schedulers.protocol import Grant
from gpuclaim.schedulers.sge.spool import Spool

# Any other status from a hook puts the whole queue in error.
START, RESCHEDULE, JOB_ERROR = 0, 99, 100


class GridEngine:
    def __init__(self, shepherd: Process, launcher: Process, ledger: Ledger) -> None:
        self._shepherd, self._launcher, self._ledger = shepherd, launcher, ledger
        self.exit_status = JOB_ERROR
        self.job = Record("sge", "0", shepherd.id)
        # The epilog needs only the shepherd. The prolog meets the error again in `demand`.
        with contextlib.suppress(GpuClaimError, OSError):
            spool = self._spool
            self.job = self.job._replace(
                job=spool.job_and_task, user=spool.owner, group_id=spool.group_id
            )

    @functools.cached_property
    def _spool(self) -> Spool:
        return Spool(self._shepherd, self._launcher)

    def demand(self, config: Config, deadline: Deadline) -> int | Grant:
        from gpuclaim.schedulers.sge import qstat, request

        number = self._spool.job_and_task.partition(".")[0]
        document = qstat.describe_job(number, self._shepherd, self._spool, deadline)
        self.job = self.job._replace(user=request.read_owner(document))
        requested = request.read_requests(document, config.complex)
        default = request.Request(config.complex_default, config.complex_default_per)
        slots = self._spool.slots_by_host()
        here, elsewhere = request.debited(requested or [default], slots)
        if elsewhere and not config.allow_multi_host:
            raise RequestError(
                "the job was also granted GPUs on other hosts, where Grid Engine runs no prolog; "
                "use a parallel environment that stays on one host"
            )
        count = request.whole_number(here, slots[0], config.complex)
        if count and requested and config.complex_type != "count":
            return self._read_grant(config, count)
        return count

    def _read_grant(self, config: Config, count: int) -> Grant:
        variable = f"SGE_HGR_{config.complex}"
        ids = (self._spool.variable(variable) or "").split()
        if len(ids) != count:
            raise RequestError(
                f"{variable} has {len(ids)} ids for a request of {count}; "
                f"if {config.complex} is not an RSMAP, remove complex_type from the configuration"
            )
        # An id is repeated for each share of a GPU.
        names = list(dict.fromkeys(map(_gpu_name, ids)))
        return Grant(functools.partial(select_named, names), config.complex_type == "shared-rsmap")

    def ended(self, claims: Sequence[Record], deadline: Deadline) -> list[Record]:
        """qmaster forgets a job whose orphans live on, so its word counts for nothing."""
        return []

    def admit(self, variables: Mapping[str, str], warning: str = "") -> None:
        self._spool.set_variables(variables)
        # For the profile snippet and `gpuclaim status`. A job can run without it.
        with contextlib.suppress(GpuClaimError, OSError):
            self._ledger.prepare("jobs")
            lines = [
                f"{self._shepherd.id.pid} {self.job.job}",
                *(f"{k}={v}" for k, v in variables.items()),
            ]
            files.replace(self._profile_path, "".join(f"{line}\n" for line in lines))
        self.exit_status = START

    def put_off(self, reason: str, deadline: Deadline) -> bool:
        _tell_owner(f"{reason}. The job goes back to the queue.")
        self.exit_status = RESCHEDULE
        return True

    def refuse(self, reason: str) -> None:
        number = self.job.job.partition(".")[0]
        _tell_owner(f"{reason}. The job is in error state; `qmod -cj {number}` tries it again.")
        self.exit_status = JOB_ERROR

    def drain(self, reason: str, deadline: Deadline) -> None:
        raise SchedulerError("gpuclaim never disables a Grid Engine queue")

    def owns(self, claim: Record) -> bool:
        """Not by job id: a rescheduled job keeps it, and its last run may live on as an orphan."""
        return claim.owner == self._shepherd.id

    def clean_up(self) -> None:
        files.remove(self._profile_path)

    @property
    def _profile_path(self) -> str:
        return f"{self._ledger.folder}/jobs/sge-group-{self.job.group_id}"


def _tell_owner(message: str) -> None:
    """A hook's output goes to the job's own files, which may be over their size limit."""
    with contextlib.suppress(OSError):
        print(f"gpuclaim: {message}", file=sys.stderr, flush=True)


def _gpu_name(rsmap_id: str) -> str:
    with contextlib.suppress(ValueError):
        return parse_name(rsmap_id)
    if numbered := re.fullmatch(r"[A-Za-z_/-]+([0-9]{1,4})", rsmap_id):
        return parse_name(numbered[1])
    raise RequestError(f"the RSMAP id {rsmap_id!r} names no GPU; use ids such as 0, gpu0 or a UUID")
