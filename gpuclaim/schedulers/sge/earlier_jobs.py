"""Gives claims to the jobs that started before the hooks were installed, so they keep their GPUs.

Such a job has the GPUs that it has open, and those that its CUDA_VISIBLE_DEVICES names. If it
asked for more, it gets the first free ones, since those are what CUDA would give it.
"""

import contextlib
import glob
from collections.abc import Iterator, Mapping, Sequence

from gpuclaim.base import files, processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import GpuClaimError
from gpuclaim.base.processes import Process
from gpuclaim.base.text import comma_list
from gpuclaim.claims import log
from gpuclaim.claims.availability import FREE, WHOLE, Rules, assess
from gpuclaim.claims.ledger import Ledger
from gpuclaim.claims.record import JobClaim, SchedulerDetails
from gpuclaim.config import Config
from gpuclaim.node import visible
from gpuclaim.node.gpus import Gpu
from gpuclaim.schedulers.sge import host_resources, request, spooled_job
from gpuclaim.schedulers.sge.liveness import SgeLiveness
from gpuclaim.schedulers.sge.request import HostShare
from gpuclaim.schedulers.sge.spool import Spool


def keep_hook_off_tasks(execd_spool: str) -> None:
    """Has the shepherd hook pass over the tasks that the present jobs start from now on."""
    for folder in glob.glob(f"{glob.escape(execd_spool)}/active_jobs/*"):
        with contextlib.suppress(OSError):
            if not glob.glob(f"{glob.escape(folder)}/gpuclaim.*"):
                files.replace(f"{folder}/gpuclaim.earlier", "")


def adopt(
    ledger: Ledger[JobClaim], node: Sequence[Gpu], config: Config, deadline: Deadline
) -> list[JobClaim]:
    """Makes a claim for each such job that has GPUs and no claim yet. Returns the new claims."""
    liveness, known = SgeLiveness(), {claim.owner for claim in ledger.read()}
    found = [
        (job, _in_use(job, spool, asked, node, liveness, deadline), asked)
        for job, spool, asked in _jobs(liveness, config)
        if job.owner not in known
    ]
    # Those whose GPUs are known come first, so that no guess takes one of theirs.
    found.sort(key=lambda each: each[2] > len(each[1]))
    made = []
    for job, gpus, asked in found:
        with ledger.folder.locked(deadline):
            others = ledger.read()
            if any(other.id == job.id for other in others):
                continue
            statuses = assess(node, others, Rules.as_configured(config))
            free = [s.gpu for s in statuses if s.state == FREE and s.allocation_type == WHOLE]
            gpus += [gpu for gpu in free if gpu not in gpus][: max(0, asked - len(gpus))]
            if not gpus:
                continue
            details = job.details._replace(is_uncounted=len(gpus) > asked)
            ledger.add(claim := job.on(gpus)._replace(details=details))
        ledger.back_up(claim)
        log.write(claim, f"started before the hooks, and keeps uuids={comma_list(claim.uuids)}")
        made.append(claim)
    return made


def _jobs(liveness: SgeLiveness, config: Config) -> Iterator[tuple[JobClaim, Spool, int]]:
    """Yields each job or task that has no hooks, with the GPUs that Grid Engine counts for it."""
    for shepherd in liveness.job_daemons():
        with contextlib.suppress(GpuClaimError, OSError):  # It may end at any moment.
            if not (spool := Spool(shepherd, shepherd)).has_hooks:
                queue = spool.own_queue.queue
                details = SchedulerDetails(group_id=spool.group_id, queue=queue, queues=queue)
                job = spool.job(details)._replace(boot=processes.boot_id())
                yield job, spool, _asked(spool, config)


def _asked(spool: Spool, config: Config) -> int:
    if spool.is_task or not (requested := spooled_job.read(spool)):
        return 0
    config = host_resources.read().config_for(spool.own_queue.queue, config)
    with contextlib.suppress(GpuClaimError):  # It may have asked for a fraction.
        return request.gpus(requested, HostShare(spool.slots_here, is_master=True), config)
    return 1


def _in_use(
    job: JobClaim,
    spool: Spool,
    asked: int,
    node: Sequence[Gpu],
    liveness: SgeLiveness,
    deadline: Deadline,
) -> list[Gpu]:
    """Returns the GPUs that the job has open, or has named."""
    own = [process for process in liveness.members(job) if liveness.belongs_to(job, process)]
    pids = {process.id.pid for process in own}
    uuids = {gpu.uuid for gpu in node if any(each.pid in pids for each in gpu.processes or ())}
    for environment in _choices([spool.variables(), *map(Process.environment, own)]):
        with contextlib.suppress(GpuClaimError):
            named = visible.gpus(environment, node, deadline)
            # A profile may name all the GPUs for every job.
            if asked or len(named) < len(node):
                uuids.update(gpu.uuid for gpu in named)
    return [gpu for gpu in node if gpu.uuid in uuids and not gpu.mig]


def _choices(environments: Sequence[Mapping[str, str]]) -> list[dict[str, str]]:
    """Returns each different way in which they name GPUs."""
    keys = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
    naming = (each for each in environments if each.get(keys[0]))
    distinct = {tuple((key, each[key]) for key in keys if key in each) for each in naming}
    return list(map(dict, distinct))
