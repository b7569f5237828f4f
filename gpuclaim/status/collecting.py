"""Makes the status document of this machine."""

import contextlib
import os
import time
from collections.abc import Iterator, Sequence

from gpuclaim import config
from gpuclaim.base import processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError
from gpuclaim.base.processes import Process
from gpuclaim.base.units import MIB
from gpuclaim.claims.availability import FREE, Rules, Standing, assess
from gpuclaim.claims.ledger import Ledger
from gpuclaim.claims.policies import runs_flat_out
from gpuclaim.claims.record import Record
from gpuclaim.claims.shared_ledger import SharedLedger
from gpuclaim.local.claimant import is_stopped
from gpuclaim.node.gpus import Gpu, GpuProcess, with_uuids
from gpuclaim.node.probe import Probe
from gpuclaim.schedulers.membership import job_of
from gpuclaim.schedulers.slurm.conf import DEFAULT_PATH, SlurmConf
from gpuclaim.schedulers.slurm.controller import Controller
from gpuclaim.status.schema import (
    ClaimEntry,
    GpuEntry,
    IntruderEntry,
    ProcessEntry,
    Status,
    WaiterEntry,
)

_CONTROLLER_TIME = 2.0


def collect() -> Status:
    """Returns the document that `gpuclaim status --json` prints."""
    settings = config.load()
    with Probe() as probe:
        node = probe.snapshot(Deadline(settings.driver_wait))
    claims = [*_live_job_claims(), *SharedLedger().live()]
    standings = assess(node, claims, Rules.of_site(settings))
    return {
        "host": os.uname().nodename,
        "gpus": [_describe_gpu(standing, claims, settings.idle_after) for standing in standings],
        "queue": [
            _describe_waiter(waiter, node) for waiter in SharedLedger(section="queue").live()
        ],
    }


def _live_job_claims() -> list[Record]:
    ledger = Ledger()
    claims = ledger.live()
    unseen = [claim for claim in ledger.in_doubt if claim.scheduler == "slurm"]
    conf_path = os.environ.get("SLURM_CONF", DEFAULT_PATH)
    with contextlib.suppress(SchedulerError):
        if unseen and (os.geteuid() == 0 or not SlurmConf(conf_path, "").hides_jobs):
            controller = Controller(conf_path, os.environ.get("PATH", os.defpath))
            ended = controller.ended(unseen, Deadline(_CONTROLLER_TIME))
            return [claim for claim in claims if claim not in ended]
    return claims


def _describe_gpu(standing: Standing, everyone: Sequence[Record], idle_after: float) -> GpuEntry:
    gpu, idle = standing.gpu, _idle_seconds(standing)
    claims = [_describe_claim(claim) for claim in standing.claims]
    return {
        "index": gpu.number,
        "uuid": gpu.uuid or None,
        "bus_id": gpu.bus_id or None,
        "model": gpu.model,
        "memory_total_mib": _mib(gpu.memory_total),
        "memory_used_mib": _mib(gpu.memory_used),
        "memory_free_mib": _mib(gpu.memory_free),
        "utilization_percent": gpu.utilization,
        "state": standing.state,
        "reason": standing.reason(),
        "warnings": _warnings(standing),
        "job": claims[0]["job"] if claims else None,
        "user": claims[0]["user"] if claims else None,
        "age_seconds": claims[0]["age_seconds"] if claims else None,
        "idle": idle is not None and idle >= idle_after,
        "idle_seconds": idle,
        "intruders": list(_intruders(standing, everyone)),
        "claims": claims,
        "processes": None if gpu.processes is None else list(map(_describe_process, gpu.processes)),
    }


def _warnings(standing: Standing) -> list[str]:
    warnings = list(standing.gpu.warnings)
    if standing.state == FREE and runs_flat_out(standing.gpu):
        warnings.append("it runs flat out with no listed work, so it is picked last")
    return warnings


def _idle_seconds(standing: Standing) -> int | None:
    """Only a holder that is still sampling knows."""
    for claim in standing.claims:
        ledger = SharedLedger() if claim.scheduler == "local" else Ledger()
        holder, seconds = (
            ledger.holder_of(claim),
            ledger.usage_of(claim)[standing.gpu.uuid].idle_seconds,
        )
        if holder and holder.alive() and seconds is not None:
            return 0 if standing.gpu.utilization else int(seconds)
    return None


def _intruders(standing: Standing, everyone: Sequence[Record]) -> Iterator[IntruderEntry]:
    """Processes that belong to a job or a claim, but not to one that has this GPU."""
    for process in filter(None, (Process.find(p.pid) for p in standing.gpu.processes or ())):
        job, family = job_of(process), {p.id for p in (process, *process.ancestors())}
        own = [
            c for c in everyone if c.job == job or (c.scheduler == "local" and c.owner in family)
        ]
        if (job or own) and not set(own) & set(standing.claims):
            yield {"pid": process.id.pid, "job": job, "user": processes.owner_name(process)}


def _describe_claim(claim: Record) -> ClaimEntry:
    local = claim.scheduler == "local"
    return {
        "scheduler": claim.scheduler,
        "job": None if local else claim.job,
        "pid": claim.owner.pid if local else None,
        "command": claim.label[:60] or None,
        "user": claim.user,
        "age_seconds": None if claim.created is None else max(0, int(time.time() - claim.created)),
        "shared": claim.shared,
        "nested": bool(claim.parents),
    }


def _describe_waiter(waiter: Record, node: Sequence[Gpu]) -> WaiterEntry:
    return {
        **_describe_claim(waiter),
        "count": waiter.wanted,
        "candidates": [gpu.number for gpu in with_uuids(node, waiter.uuids)],
        "stopped": is_stopped(waiter),
    }


def _describe_process(listed: GpuProcess) -> ProcessEntry:
    process = Process.find(listed.pid)
    return {
        "pid": listed.pid,
        "name": process.name if process else None,
        "user": processes.owner_name(process) if process else None,
        "memory_mib": _mib(listed.memory),
    }


def _mib(size: int | None) -> int | None:
    return None if size is None else size // MIB
