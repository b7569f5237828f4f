"""The prolog's and epilog's view of a Grid Engine job."""

import contextlib
import functools
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from gpuclaim.base import files
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import (
    GpuClaimError,
    NotEnoughGpusError,
    RequestError,
    SchedulerError,
    SetUpError,
    StateError,
)
from gpuclaim.base.processes import Process
from gpuclaim.base.text import comma_list, printable
from gpuclaim.claims import log
from gpuclaim.claims.availability import WHOLE, Rules, assess
from gpuclaim.claims.choice import Choice
from gpuclaim.claims.ledger import Ledger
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
from gpuclaim.schedulers.sge import host_resources, job_files, request
from gpuclaim.schedulers.sge.host_resources import HostResources
from gpuclaim.schedulers.sge.request import (
    BY_UUID,
    FIRST_RUN,
    FLAGS_VARIABLE,
    GIVES_WAY,
    QUEUES_VARIABLE,
    RERUNS,
    Granted,
    HostShare,
    JobRequest,
)
from gpuclaim.schedulers.sge.spool import Spool

if TYPE_CHECKING:
    from gpuclaim.schedulers.sge.programs import Programs
    from gpuclaim.schedulers.sge.qmaster import RemoteJob

# Any other status from a hook, 0 apart, puts the whole queue in error.
_RESCHEDULE, JOB_ERROR = 99, 100
_LAST_WORDS_TIME = 0.4


class SgeAdapter(Adapter):
    """A job as its shepherd and its spool folder show it. The shepherd is the claim's owner."""

    output_reaches_owner = True

    def __init__(self, shepherd: Process, script: Process, config: Config) -> None:
        self._shepherd, self._script, self._config = shepherd, script, config
        self.job, self.node = JobClaim("sge", "0", shepherd.id), os.uname().nodename
        self._has_slaves = False
        self._flags: list[str] = []
        """Those of FIRST_RUN, GIVES_WAY and RERUNS that `demand` has found to hold."""
        # The epilog needs only the shepherd. The prolog meets the error again in `demand`.
        with contextlib.suppress(GpuClaimError, OSError):
            spool = self._spool
            self.job = spool.job(SchedulerDetails(group_id=spool.group_id))
            self._has_slaves = len(spool.granted) > 1

    @functools.cached_property
    def _spool(self) -> Spool:
        return Spool(self._shepherd, self._script)

    @functools.cached_property
    def _programs(self) -> "Programs":
        from gpuclaim.schedulers.sge.programs import Programs

        return Programs(self._shepherd, self._spool)

    @functools.cached_property
    def _installed(self) -> HostResources:
        """A job without GPUs must start even if that file is damaged. Others read it again."""
        with contextlib.suppress(StateError):
            return host_resources.read()
        return HostResources()

    def _remote(self, deadline: Deadline) -> "RemoteJob":
        from gpuclaim.schedulers.sge.qmaster import RemoteJob

        return RemoteJob(self.job.job, deadline, self._programs.variables())

    def demand(self, deadline: Deadline) -> Demand:
        requested, execution = self._request(deadline), self._execution()
        queue, *_ = queues = self._own_queues(requested)
        self._config = self._installed.config_for(queue, self._config)
        granted = self._spool.granted or [Granted(self.node, 1, "")]
        (_, here), *rest = request.shares(granted).items()
        others, gpus = dict(rest), self._gpus(requested, here)
        with_gpus = self._hosts_with_gpus(others, requested)
        has_gpus = not isinstance(gpus, Need) or bool(gpus.gpu_count)
        self._set_flags(self._find_flags(requested, queue, has_gpus))
        # A hook's standard error is the job's.
        details = self.job.details._replace(
            output=files.path_of_errors(),
            other_hosts=comma_list(with_gpus),
            queues=comma_list(queues),
            queue=self._installed.original_of(queue),
            gives_way=GIVES_WAY in self._flags,
        )
        job = self.job._replace(user=requested.owner, details=details)
        must_confine = bool(self._config.confine) and execution.can_be_confined
        elsewhere = self._plan_other_hosts(job, list(others), with_gpus, requested, must_confine)
        return Demand(
            job,
            gpus,
            execution,
            claim_on_other_hosts=elsewhere,
            check_quota=self._quota_check(requested.owner),
            make_room=self._displacer(job, queue) if has_gpus else None,
        )

    def _own_queues(self, requested: JobRequest) -> list[str]:
        if granted := requested.granted or self._spool.granted:
            return [row.queue for row in granted if row.host == granted[0].host]
        return [self._spool.own_queue.queue]

    def _find_flags(self, requested: JobRequest, queue: str, has_gpus: bool) -> Iterator[str]:
        if request.never_ran_key(self.job.job) in requested.context:
            yield FIRST_RUN
        if has_gpus and self._installed.gives_way(queue):
            yield GIVES_WAY
            if requested.may_rerun and not self._spool.is_interactive:
                yield RERUNS

    def _set_flags(self, flags: Iterable[str]) -> None:
        """This comes before the claim, since a job may be displaced as soon as it has one."""
        self._flags = list(flags)
        if RERUNS in self._flags:
            with files.explained("write in", self._spool.job_folder):
                files.replace(f"{self._spool.job_folder}/{job_files.RERUNS}", "")

    def _quota_check(self, user: str) -> Callable[[Deadline], None] | None:
        def check(deadline: Deadline) -> None:
            from gpuclaim.schedulers.sge import quota_sums

            variables = self.client_variables()
            try:
                quota_sums.check(self._spool, user, quotas, self._config, variables, deadline)
            except SchedulerError as error:  # The job has at least kept to each single limit.
                log.write(self.job, f"its quotas were not added up: {error}")

        return check if (quotas := self._installed.quotas.split()) else None

    def _displacer(self, job: JobClaim, queue: str) -> Callable[[Choice, Deadline], bool] | None:
        if not (below := self._installed.below(queue)):
            return None
        from gpuclaim.schedulers.sge.preemption import Displacer, SitesDisplacer

        if self._installed.requeuer == host_resources.SITE:
            return SitesDisplacer(below).make_room
        return Displacer(job, self.node, below, self.client_variables()).make_room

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
    ) -> Callable[[bool], bool] | None:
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
        hosts = others if must_confine or RERUNS in self._flags else with_gpus
        if not (hosts and controls_slaves and self._spool.has_shepherd_hook):
            return None

        def claim(by_uuid: bool) -> bool:
            tasks = other_hosts.OtherHosts(job, self._spool.granted, self._programs)
            optional = [host for host in hosts if host not in required]
            devices = tasks.claim(hosts, optional, [job.id, *self._flags, *[BY_UUID] * by_uuid])
            if len(devices) < len(hosts):
                # Grid Engine deletes a job whose task is killed on a host that has no hook.
                self._flags = [flag for flag in self._flags if flag != RERUNS]
                files.remove(f"{self._spool.job_folder}/{job_files.RERUNS}")
            return any("-" in names for names in devices.values())

        return claim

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
        if self._why_displaced():
            return False
        status = self._script.environment().get("SGE_JOBEXIT_STAT", "")
        return int(status) != 0 if status.isdecimal() and len(status) < 4 else None

    def has_variable(self, name: str) -> bool:
        return name in self._spool.variables()

    def admit(self, variables: Mapping[str, str], warning: str, limits: Limits) -> None:
        variables = self._completed(variables, limits)
        self._spool.set_variables(variables)
        job_files.write(self.job, variables)
        if self._spool.is_parallel:
            job_files.remove_stale()
            job_files.write_for_tasks(self.job, self._spool.job_folder, variables, limits)
        if warning:
            _tell_owner(f"warning: {warning}")

    def _completed(self, variables: Mapping[str, str], limits: Limits) -> Mapping[str, str]:
        """Returns the variables, with those for containers, and RESTARTED for a first run."""
        everything = containers.within(self._spool.variables(), variables, bool(limits.cgroup))
        if limits.cgroup:
            # With a session bus, Apptainer and podman would move to the user's systemd.
            everything["DBUS_SESSION_BUS_ADDRESS"] = ""
        if FIRST_RUN in self._flags:
            everything["RESTARTED"] = "0"
        return everything

    def start(self, deadline: Deadline) -> None:
        # If the mark stayed, a later run would take itself for the first, and not resume.
        if FIRST_RUN in self._flags:
            self._remote(deadline).set_context(request.never_ran_key(self.job.job), None)

    def postpone(self, seconds: float, deadline: Deadline) -> None:
        with contextlib.suppress(GpuClaimError, OSError):
            self._remote(deadline).postpone(seconds)

    def adopt_earlier_jobs(
        self, ledger: Ledger[JobClaim], node: Sequence[Gpu], deadline: Deadline
    ) -> None:
        from gpuclaim.schedulers.sge import earlier_jobs

        earlier_jobs.adopt(ledger, node, self._config, deadline)

    def is_array_task(self, deadline: Deadline) -> bool:
        with contextlib.suppress(GpuClaimError, OSError):
            return self._spool.is_array_task
        return False

    def requeue(self, reason: str, needs_other_hosts: bool, deadline: Deadline) -> int:
        # Such a job may have no other hosts to go to, and would then wait for ever.
        if (obstacle := self._prepare_return(deadline)) and needs_other_hosts:
            raise CannotRequeueError(obstacle)
        _tell_owner(f"{reason}. The job goes back to the queue.")
        return _RESCHEDULE

    def _prepare_return(self, deadline: Deadline) -> str:
        """Sees that the job can come back as if it had not been here. Returns what forbids that."""
        from gpuclaim.schedulers.sge.qmaster import ForbiddenError

        try:
            remote = self._remote(deadline)
            if self._has_slaves:
                remote.allow_return_to_hosts()
        except ForbiddenError as error:
            return str(error)
        except (GpuClaimError, OSError):
            return ""
        with contextlib.suppress(GpuClaimError, OSError):
            if self._spool.variables().get("RESTARTED") == "0":
                remote.set_context(request.never_ran_key(self.job.job), "yes")
        return ""

    def fail(self, reason: str, request_is_at_fault: bool) -> int:
        name = self.job.name
        if request_is_at_fault:
            remedy = (
                f"another try would fail too, so `qdel {name}`, and submit it once that is fixed"
            )
        elif self._has_slaves and self._prepare_return(Deadline(_LAST_WORDS_TIME)):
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
        if reason := self._why_displaced():
            _tell_owner(printable(reason))

    def finish(self, deadline: Deadline) -> None:
        if self._why_displaced() and self._spool.is_parallel:
            from gpuclaim.schedulers.sge import preemption, qmaster

            preemption.end_tasks(self._spool.folder, deadline)
            if self._has_slaves:
                self.postpone(qmaster.TIME_TO_LEAVE_HOSTS, deadline)

    def _why_displaced(self) -> str:
        with contextlib.suppress(GpuClaimError, OSError):
            return files.read_text(f"{self._spool.folder}/{job_files.DISPLACED}")
        return ""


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
        queue = self._spool.own_queue.queue
        self._config = self._installed.config_for(queue, self._config)
        self._set_flags((self._spool.variable(FLAGS_VARIABLE) or "").split("/"))
        details = self.job.details._replace(
            group_id=None,  # Each task has its own.
            queue=self._installed.original_of(queue),
            queues=comma_list(dict.fromkeys([queue, *self._slots_by_queue()])),
            gives_way=GIVES_WAY in self._flags and self._installed.gives_way(queue),
            job_folder=self._spool.job_folder,
            job_file=job_file if os.path.exists(job_file) else None,
            node=self._spool.own_queue.host,
            output=job_files.output_in(self._spool.variable(job_files.OUTPUT_VARIABLE)),
        )
        job = self.job._replace(user=requested.owner, details=details)
        share = HostShare(sum(self._slots_by_queue().values()), is_master=False)
        execution = self._execution()._replace(epilog="none")
        return Demand(
            job, self._gpus(requested, share), execution, make_room=self._displacer(job, queue)
        )

    def start(self, deadline: Deadline) -> None:
        """The master host does all that is needed."""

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
            self.job, self._spool.job_folder, self._completed(variables, limits), limits
        )

    def fail(self, reason: str, request_is_at_fault: bool) -> int:
        self._spool.set_variables({"GPUCLAIM_FAULT": reason[:2000]})
        return JOB_ERROR
