"""Makes the status document of this machine."""

import os
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from gpuclaim import config, schedulers
from gpuclaim.base import processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.processes import Process
from gpuclaim.base.units import MIB, format_capability, format_duration
from gpuclaim.claims import shares, whole_node
from gpuclaim.claims.availability import BUSY, FREE, SHARE, GpuStatus, Rules, assess
from gpuclaim.claims.faults import of_ended_jobs
from gpuclaim.claims.ledger import HOLDER_MODULE, Ledger
from gpuclaim.claims.policies import runs_flat_out
from gpuclaim.claims.record import USERS_KIND, AnyClaim, JobClaim, UserClaim, Waiter, share_of
from gpuclaim.claims.user_ledger import Queue, UserLedger, is_stopped
from gpuclaim.node.gpus import SPLIT, Gpu, GpuProcess, with_uuids
from gpuclaim.node.probe import take_snapshot
from gpuclaim.schedulers import intruders
from gpuclaim.status import faults
from gpuclaim.status.schema import (
    ClaimEntry,
    DeviceEntry,
    FaultEntry,
    GpuEntry,
    IntruderEntry,
    ProcessEntry,
    Status,
    WaiterEntry,
)
from gpuclaim.user_claims import keeper, scope

_SCHEDULER_TIME = 2.0


def collect(name_jobs: bool = True, snapshot: Sequence[Gpu] | None = None) -> Status:
    """Returns the document that `gpuclaim status --json` prints.

    Without `name_jobs`, the scheduler is spared the question of what it calls each job.
    With a `snapshot`, the driver is spared too.
    """
    confined, settings = schedulers.is_confined(), config.load()
    # The driver hides GPUs from a login as it does from a job, but a login is there to look.
    is_login = confined and not schedulers.job_of(processes.current()) and whole_node.read()
    copy = whole_node.current() if is_login else None
    node = copy.gpus if copy else snapshot or take_snapshot(settings.driver_wait)
    if confined and not copy:
        settings = whole_node.by_uuid(settings)
    jobs = _live_job_claims()
    claims: list[AnyClaim] = [*(_named(jobs) if name_jobs else jobs), *UserLedger().live()]
    seen = [*of_ended_jobs(), *(f for c in claims for f in faults.of_claim(c, _ledger_of(c)))]
    # A confined process misses other jobs' GPUs too, and so cannot tell whose is lost.
    is_whole = bool(copy) or not confined
    gpus, shown_under = faults.with_lost_gpus(node, claims, seen) if is_whole else (node, {})
    shown = [c._replace(uuids=tuple(shown_under.get(u, u) for u in c.uuids)) for c in claims]
    statuses = assess(gpus, shown, Rules.of_site(settings))
    by_gpu: dict[str, list[FaultEntry]] = {}
    for past in sorted(seen, key=lambda past: past.fault.time):
        uuid = shown_under.get(past.fault.uuid, past.fault.uuid)
        by_gpu.setdefault(uuid, []).append(faults.describe(past))
    document: Status = {
        "host": os.uname().nodename,
        "gpus": _describe_gpus(statuses, claims, by_gpu, settings.idle_after),
        "queue": [_describe_waiter(waiter, node) for waiter in Queue().waiters()],
    }
    if copy:
        document["age_seconds"] = int(copy.age)
    elif confined:
        document["confined"] = True
    return document


def _live_job_claims() -> list[JobClaim]:
    """Returns the jobs' claims, without those in doubt that their scheduler says are over."""
    live, ended = schedulers.job_ledger().live(), []
    in_doubt = schedulers.in_doubt(live)
    for name in {claim.scheduler for claim in in_doubt}:
        theirs = [claim for claim in in_doubt if claim.scheduler == name]
        ended += schedulers.liveness_for(name).ask_scheduler(theirs, Deadline(_SCHEDULER_TIME))
    return [claim for claim in live if claim not in ended]


def _named(claims: Sequence[JobClaim]) -> list[JobClaim]:
    """Returns the claims with the names that their schedulers show."""
    names = {}
    for scheduler in {claim.scheduler for claim in claims}:
        theirs = [claim for claim in claims if claim.scheduler == scheduler]
        liveness = schedulers.liveness_for(scheduler)
        names[scheduler] = liveness.names(theirs, Deadline(_SCHEDULER_TIME))
    return [c._replace(shown_as=names[c.scheduler].get(c.job, c.shown_as)) for c in claims]


def _describe_gpus(
    statuses: Sequence[GpuStatus],
    everyone: Sequence[AnyClaim],
    seen: Mapping[str, list[FaultEntry]],
    idle_after: float,
) -> list[GpuEntry]:
    """Returns the GPUs, each with its instances inside, so that an index means one entry."""
    gpus: list[GpuEntry] = []
    for status in statuses:
        gpu, entry = status.gpu, _describe_device(status, everyone, idle_after)
        entry["faults"] = seen.get(gpu.uuid, [])
        if gpu.instance:
            instances = gpus[-1]["instances"]
            instances.append({"name": gpu.label, "slice": status.allocation_type, **entry})
        else:
            gpus.append({**entry, "instances": []} if gpu.mig else cast(GpuEntry, entry))
    return gpus


def _describe_device(
    status: GpuStatus, everyone: Sequence[AnyClaim], idle_after: float
) -> DeviceEntry:
    gpu, idle = status.gpu, _idle_seconds(status)
    claims = [_with_share(claim, gpu) for claim in status.claims]
    entry: DeviceEntry = {
        "index": gpu.number,
        "uuid": gpu.uuid or None,
        "bus_id": gpu.bus_id or None,
        "model": gpu.model,
        "short_model": status.model,
        "compute_capability": format_capability(gpu.capability) if gpu.capability else None,
        "memory_total_mib": _mib(gpu.memory_total),
        "memory_used_mib": _mib(gpu.memory_used),
        "memory_free_mib": _mib(gpu.memory_free),
        "utilization_percent": gpu.utilization,
        "power_watts": None if gpu.milliwatts is None else gpu.milliwatts / 1000,
        "temperature_celsius": gpu.celsius,
        "state": status.state,
        "reason": status.reason(),
        "advice": _advice(status),
        "warnings": _warnings(status),
        "unhealthy": gpu.fault not in (None, SPLIT),
        "job": claims[0]["job"] if claims else None,
        "user": claims[0]["user"] if claims else None,
        "age_seconds": claims[0]["age_seconds"] if claims else None,
        "idle": idle is not None and idle >= idle_after,
        "idle_seconds": idle,
        # A split GPU lists the processes of its instances, and they are judged there.
        "intruders": [] if gpu.mig else list(_intruders(status, everyone)),
        "claims": claims,
        "processes": None if gpu.processes is None else list(map(_describe_process, gpu.processes)),
    }
    if status.allocation_type == SHARE:
        entry.update({"shares": status.capacity, "free_shares": status.free_capacity})
    return entry


def _with_share(claim: AnyClaim, gpu: Gpu) -> ClaimEntry:
    """Describes the claim, and how it stands with its share of the GPU if it has one."""
    entry = _describe_claim(claim)
    if share := share_of(claim, gpu.uuid):
        used = _mib(schedulers.memory_of(claim, gpu.processes))
        over = shares.is_over(share, used)
        entry.update({"share_mib": _mib(share.memory), "memory_mib": used, "over_share": over})
    return entry


def _warnings(status: GpuStatus) -> list[str]:
    warnings = list(map(str, status.gpu.warnings))
    if status.state == FREE and runs_flat_out(status.gpu):
        warnings.append("it runs flat out with no listed work, so it is picked last")
    return warnings


def _ledger_of(claim: AnyClaim) -> Ledger[Any]:
    return UserLedger() if isinstance(claim, UserClaim) else schedulers.job_ledger()


def _idle_seconds(status: GpuStatus) -> int | None:
    """Returns for how long the GPU has done nothing, if a monitor is still sampling it."""
    for claim in status.claims:
        ledger = _ledger_of(claim)
        # Where a claim has no monitor, as a user's has not, its holder samples.
        sampler = ledger.monitor_of(claim) or ledger.holder_of(claim)
        seconds = ledger.usage_of(claim)[status.gpu.uuid].idle_seconds
        if sampler and sampler.alive() and seconds is not None:
            return 0 if status.gpu.utilization else int(seconds)
    return None


def _intruders(status: GpuStatus, everyone: Sequence[AnyClaim]) -> Iterator[IntruderEntry]:
    listed, ignored = status.gpu.processes or (), status.rules.ignore_processes
    for found in intruders.among(listed, status.claims, ignored, everyone):
        entry: IntruderEntry = {"pid": found.pid, "job": found.job, "user": found.user}
        if found.shown_as:
            entry["shown_as"] = found.shown_as
        yield entry


def _advice(status: GpuStatus) -> str | None:
    """Says for how long a busy GPU has been blocked, and what would free it."""
    if status.state != BUSY:
        return None
    found = list(processes.among(process.pid for process in status.blockers))
    if _has_hidden_claim(status.gpu, found):
        return "it has a job or a claim that cannot be seen from this container"
    if not found:
        return "as root, `fuser -v /dev/nvidia*` shows what has it open"
    if any(map(schedulers.started_without_hooks, found)):
        return "a job that started before gpuclaim's hooks has it, until that job ends"
    users = " and ".join(dict.fromkeys(processes.owner_name(each) or "its user" for each in found))
    pids = " ".join(str(process.id.pid) for process in found)
    age = format_duration(max(process.age for process in found))
    return f"started {age} ago; ask {users} to free it, or run `kill {pids}`"


def _has_hidden_claim(gpu: Gpu, on_it: Sequence[Process]) -> bool:
    """Whether our own variables, or those processes' command lines, name a claim out of sight."""
    commands = (process.read("cmdline") for process in on_it)
    ids = [command.partition(f"\0{HOLDER_MODULE}\0")[2].rstrip("\0") for command in commands]
    if gpu.uuid in os.environ.get("GPUCLAIM_UUIDS", "").split(","):
        ids.append(os.environ.get("GPUCLAIM_CLAIM", ""))
    return any(map(scope.is_hidden, filter(None, ids)))


def _pid_of(claim: UserClaim) -> int:
    """Returns the owner's pid as it is known here or, once that has gone, its oldest worker's."""
    owner = processes.find_in_any_namespace(claim.owner)
    found = owner if owner and not owner.ended else keeper.oldest_worker(claim.id)
    return found.id.pid if found else claim.owner.pid


def _describe_claim(claim: AnyClaim) -> ClaimEntry:
    entry: ClaimEntry = {
        "scheduler": USERS_KIND,
        "job": None,
        "pid": None,
        "command": None,
        "user": claim.user,
        "age_seconds": None if claim.created is None else max(0, int(time.time() - claim.created)),
        "shared": claim.shared,
        "nested": bool(claim.parents),
    }
    if isinstance(claim, JobClaim):
        if claim.shown_as:
            entry["shown_as"] = claim.shown_as
        return {**entry, "scheduler": claim.scheduler, "job": claim.job}
    return {**entry, "pid": _pid_of(claim), "command": claim.label[:60] or None}


def _describe_waiter(waiter: Waiter, node: Sequence[Gpu]) -> WaiterEntry:
    return {
        **_describe_claim(waiter.claim),
        "count": waiter.wanted,
        "candidates": [gpu.number for gpu in with_uuids(node, waiter.candidates)],
        "stopped": is_stopped(waiter),
    }


def _describe_process(listed: GpuProcess) -> ProcessEntry:
    process = Process.find(listed.pid)
    return {
        "pid": listed.pid,
        "name": process.name if process else None,
        "user": processes.owner_name(process) if process else None,
        "memory_mib": _mib(listed.memory),
        "age_seconds": int(process.age) if process else None,
    }


def _mib(size: int | None) -> int | None:
    return None if size is None else size // MIB
