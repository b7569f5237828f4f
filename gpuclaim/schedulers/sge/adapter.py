"""The prolog's and epilog's view of a Grid Engine job."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from gpuclaim.base import files
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import (
    GpuClaimError,
    NotEnoughGpusError,
    RequestError,
    SchedulerError,
    SetUpError,
)
from gpuclaim.base.processes import Process
from gpuclaim.base.text import comma_list
from gpuclaim.claims.availability import WHOLE, Rules, assess
from gpuclaim.claims.need import Need
from gpuclaim.claims.record import JobClaim, SchedulerDetails
from gpuclaim.config import Config
from gpuclaim.node import containers
from gpuclaim.node.gpus import Gpu
from gpuclaim.node.names import select_named
from gpuclaim.schedulers.adapter import (
    Adapter,
    CannotRequeueError,
    Demand,
    Execution,
    Limits,
    SchedulerChoice,
)
from gpuclaim.schedulers.sge import job_files, request
from gpuclaim.schedulers.sge.request import (
    QUEUES_VARIABLE,
    Granted,
    HostShare,
    JobRequest,
)
from gpuclaim.schedulers.sge.spool import Spool

if TYPE_CHECKING:
    from gpuclaim.schedulers.sge.programs import Programs

# Any other status from a hook, 0 apart, puts the whole queue in error.
_RESCHEDULE, JOB_ERROR = 99, 100


class SgeAdapter(Adapter):
    """A job as its shepherd and its spool folder show it. The shepherd is the claim's owner."""

    output_reaches_owner = True

    def __init__(self, shepherd: Process, script: Process, config: Config) -> None:
        self._shepherd, self._script, self._config = shepherd, script, config
        self.job, self.node = JobClaim("sge", "0", shepherd.id), os.uname().nodename
        self._has_slaves = False
        # The epilog needs only the shepherd. The prolog meets the error again in `demand`.
        with contextlib.suppress(GpuClaimError, OSError):
            spool = self._spool
            self.job = self.job._replace(
                job=spool.job_and_task,
                user=spool.owner,
                details=SchedulerDetails(group_id=spool.group_id),
                shown_as=None if spool.is_array_task else spool.job_and_task.partition(".")[0],
            )
            self._has_slaves = len(spool.granted) > 1

    @functools.cached_property
    def _spool(self) -> Spool:
        return Spool(self._shepherd, self._script)

    @functools.cached_property
    def _programs(self) -> "Programs":
        from gpuclaim.schedulers.sge.programs import Programs

        return Programs(self._shepherd, self._spool)

    def demand(self, deadline: Deadline) -> Demand:
        requested, execution = self._request(deadline), self._execution()
        granted = self._spool.granted or [Granted(self.node, 1, "")]
        (_, here), *rest = request.shares(granted).items()
        others = dict(rest)
        with_gpus = self._hosts_with_gpus(others, requested)
        # A hook's standard error is the job's.
        details = self.job.details._replace(
            output=files.path_of_errors(), other_hosts=comma_list(with_gpus)
        )
        job = self.job._replace(user=requested.owner, details=details)
        must_confine = bool(self._config.confine) and execution.can_be_confined
        elsewhere = self._plan_other_hosts(job, list(others), with_gpus, requested, must_confine)
        return Demand(job, self._gpus(requested, here), execution, claim_on_other_hosts=elsewhere)

    def _execution(self) -> Execution:
        spool = self._spool
        return Execution(
            needs_uuids=spool.isolates_devices,
            can_be_confined=not spool.gets_systemd_scope,
            may_escape=spool.may_leave_cgroup or containers.may_use_docker(self.job.user),
            cores_to_bind=0 if spool.has_binding else spool.most_slots,
        )

    def _request(self, deadline: Deadline) -> JobRequest:
        """Returns what was submitted, from execd's file if possible, and otherwise from qmaster."""
        from gpuclaim.schedulers.sge import spooled_job

        if requested := spooled_job.read(self._spool):
            return requested
        from gpuclaim.schedulers.sge import qstat_xml

        return qstat_xml.ask(self._programs, self._spool, self._config.complex, deadline)

    def _gpus(self, requested: JobRequest, share: HostShare) -> Need | SchedulerChoice:
        from gpuclaim.schedulers.sge import needs

        config = self._config
        need = needs.on_host(requested, share, config, lambda: self._queues(requested, share))
        is_mapped = config.complex_type != "count" and need.allocation_type == WHOLE
        if need.gpu_count and is_mapped and requested.requests_for(config.complex):
            return self._read_rsmap(config, need)
        return need

    def _queues(self, requested: JobRequest, share: HostShare) -> list[tuple[str, HostShare]]:
        """Returns the job's share of each of its queues on this host, as far as that is known."""
        if granted := requested.granted or self._spool.granted:
            return request.queue_shares(granted, granted[0].host)
        return [(self._spool.own_queue.queue, share)]

    def _hosts_with_gpus(self, shares: dict[str, HostShare], requested: JobRequest) -> list[str]:
        from gpuclaim.schedulers.sge import needs

        return [host for host in shares if needs.has_gpus(requested, shares[host], self._config)]

    def _plan_other_hosts(
        self,
        job: JobClaim,
        others: list[str],
        with_gpus: list[str],
        requested: JobRequest,
        must_confine: bool,
    ) -> Callable[[Deadline], None] | None:
        """Returns what has the other hosts claim their GPUs and confine the job, if any must.

        Raises RequestError if the job has GPUs there that it cannot be given.
        """
        if not others:
            return None
        from gpuclaim.schedulers.sge import other_hosts

        config = self._config
        required = [] if config.allow_multi_host else with_gpus
        controls_slaves = not requested.parallel or requested.parallel.control_slaves
        if required and not controls_slaves:
            raise RequestError(
                "the job was also granted GPUs on other hosts, which never hear of it; use a "
                "parallel environment that has `control_slaves TRUE`, or that stays on one host"
            )
        if required and not self._spool.has_shepherd_hook:
            raise other_hosts.NoShepherdHookError(self.node)
        hosts = others if must_confine else with_gpus
        if not (hosts and controls_slaves and self._spool.has_shepherd_hook):
            return None
        optional = [host for host in hosts if host not in required]
        return lambda deadline: other_hosts.claim(
            job, hosts, self._spool.granted, self._programs, deadline, optional
        )

    def _read_rsmap(self, config: Config, need: Need) -> SchedulerChoice:
        """Returns the GPUs whose ids Grid Engine has granted from a resource map."""
        from gpuclaim.schedulers.sge.resources import gpu_of_map_id

        variable, count = f"SGE_HGR_{config.complex}", need.gpu_count
        ids = (self._spool.variable(variable) or "").split()
        if len(ids) != count:
            raise SetUpError(
                f"{variable} has {len(ids)} ids for a request of {count}; "
                f"if {config.complex} is not an RSMAP, remove complex_type from the configuration"
            )
        # An id is repeated for each share of a GPU.
        names = list(dict.fromkeys(map(gpu_of_map_id, ids)))

        def select(node: Sequence[Gpu], _: Deadline) -> list[Gpu]:
            gpus = select_named(names, node)
            for status in assess(gpus, [], Rules.within_claim(config)):
                if reason := need._replace(allocation_type=status.allocation_type).mismatch(status):
                    raise NotEnoughGpusError(f"it was granted GPU {status.gpu.label}, but {reason}")
            return gpus

        return SchedulerChoice(select, shared=config.complex_type == "shared-rsmap")

    def client_variables(self) -> dict[str, str]:
        with contextlib.suppress(GpuClaimError, OSError):
            return self._programs.variables()
        return {}

    def has_failed(self) -> bool | None:
        status = self._script.environment().get("SGE_JOBEXIT_STAT", "")
        return int(status) != 0 if status.isdecimal() and len(status) < 4 else None

    def has_variable(self, name: str) -> bool:
        return name in self._spool.variables()

    def admit(self, variables: Mapping[str, str], warning: str, limits: Limits) -> None:
        variables = self._for_containers(variables, limits)
        self._spool.set_variables(variables)
        job_files.write(self.job, variables)
        if self._spool.is_parallel:
            job_files.remove_stale()
            job_files.write_for_tasks(self.job, self._spool.job_folder, variables, limits)
        if warning:
            _tell_owner(f"warning: {warning}")

    def _for_containers(self, variables: Mapping[str, str], limits: Limits) -> Mapping[str, str]:
        """Returns the variables, with those that get a container the same GPUs."""
        everything = containers.within(self._spool.variables(), variables, bool(limits.cgroup))
        # With a session bus, Apptainer and podman would move to the user's systemd, and lose them.
        return {**everything, "DBUS_SESSION_BUS_ADDRESS": ""} if limits.cgroup else everything

    def is_array_task(self, deadline: Deadline) -> bool:
        with contextlib.suppress(GpuClaimError, OSError):
            return self._spool.is_array_task
        return False

    def requeue(self, reason: str, needs_other_hosts: bool, deadline: Deadline) -> int:
        forbidden = ""
        if self._has_slaves:
            from gpuclaim.schedulers.sge import other_hosts

            with contextlib.suppress(RequestError, SchedulerError):
                forbidden = other_hosts.reschedule(self.job, self._programs, deadline)
        # Such a job may have no other hosts to go to, and would then wait for ever.
        if forbidden and needs_other_hosts:
            raise CannotRequeueError(forbidden)
        _tell_owner(f"{reason}. The job goes back to the queue.")
        return _RESCHEDULE

    def fail(self, reason: str, request_is_at_fault: bool) -> int:
        name = self.job.name
        if request_is_at_fault:
            remedy = (
                f"another try would fail too, so `qdel {name}`, and submit it once that is fixed"
            )
        elif self._has_slaves:  # Grid Engine may keep it off its other hosts from now on.
            remedy = f"`qdel {name}`, and submit it again"
        else:
            remedy = f"the request is not at fault, so once that is fixed, run `qmod -cj {name}`"
        message = f"{reason}. The job is in error state; {remedy}."
        _tell_owner(message)
        with contextlib.suppress(GpuClaimError, OSError):
            self._spool.set_error_reason(f"gpuclaim: {message}")
        return JOB_ERROR

    def owns(self, claim: JobClaim) -> bool:
        # Not by job id: a rescheduled job keeps it, and its last run may live on as an orphan.
        return claim.owner == self._shepherd.id

    def clean_up(self) -> None:
        job_files.remove(self.job)


def _tell_owner(message: str) -> None:
    """Prints to the job's own error file, unless that is over its size limit."""
    with contextlib.suppress(OSError):
        print(f"gpuclaim: {message}", file=sys.stderr, flush=True)


class TaskAdapter(SgeAdapter):
    """A parallel job on a host that is not its master, where Grid Engine runs no prolog.

    Its first task makes the claim for all. That task's shepherd, yet to start, is the owner.
    """

    can_requeue = False

    def demand(self, deadline: Deadline) -> Demand:
        from gpuclaim.schedulers.sge import spooled_job

        requested, job_file = self._request(deadline), spooled_job.path_of(self._spool)
        details = SchedulerDetails(
            job_folder=self._spool.job_folder,
            job_file=job_file if os.path.exists(job_file) else None,
            node=self._spool.own_queue.host,
            output=job_files.output_in(self._spool.variable(job_files.OUTPUT_VARIABLE)),
        )
        job = self.job._replace(user=requested.owner, details=details)
        share = HostShare(sum(self._slots_by_queue().values()), is_master=False)
        return Demand(job, self._gpus(requested, share), self._execution()._replace(epilog="none"))

    def _slots_by_queue(self) -> dict[str, int]:
        """Returns the job's slots on this host. Of several queues, execd knows only the first."""
        told = re.findall(r"([^/:]+):([0-9]{1,6})", self._spool.variable(QUEUES_VARIABLE) or "")
        own = self._spool.own_queue
        return {**{queue: int(slots) for queue, slots in told}, own.queue: own.slots}

    def _queues(self, requested: JobRequest, share: HostShare) -> list[tuple[str, HostShare]]:
        return [(queue, HostShare(n, False)) for queue, n in self._slots_by_queue().items()]

    def admit(self, variables: Mapping[str, str], warning: str, limits: Limits) -> None:
        job_files.remove_stale()
        job_files.write_for_tasks(
            self.job, self._spool.job_folder, self._for_containers(variables, limits), limits
        )

    def fail(self, reason: str, request_is_at_fault: bool) -> int:
        self._spool.set_variables({"GPUCLAIM_FAULT": reason[:2000]})
        return JOB_ERROR
