"""The schedulers, by name. Code outside this package and `admin` treats them all alike.

Each has up to five parts, which are imported only when needed, since a hook must start quickly:

- an adapter, through which the prolog and the epilog see one job;
- a JobLiveness, which tells whether a job still exists;
- a JobControl, through which a monitor asks about a running job, and ends it;
- a client, which submits and cancels jobs for a user;
- a RunningJob, through which a job from `submit` learns its time limit and requeues itself.
"""

import importlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from gpuclaim.base import processes
from gpuclaim.base.checks import checked, one_of
from gpuclaim.base.errors import RequestError
from gpuclaim.base.processes import Process
from gpuclaim.claims import history
from gpuclaim.claims.folder import JobFolder
from gpuclaim.claims.ledger import Ledger
from gpuclaim.claims.record import AnyClaim, JobClaim
from gpuclaim.config import Config
from gpuclaim.node.gpus import GpuProcess, total_memory
from gpuclaim.schedulers.adapter import Adapter
from gpuclaim.schedulers.liveness import IN_DOUBT, JobLiveness

if TYPE_CHECKING:
    from gpuclaim.schedulers.client import BatchClient, Client
    from gpuclaim.schedulers.control import JobControl
    from gpuclaim.schedulers.running_job import RunningJob

# For each scheduler's package, the class in each of its modules.
_PARTS = {
    "sge": {
        "adapter": "SgeAdapter",
        "liveness": "SgeLiveness",
        "control": "SgeControl",
        "client": "SgeClient",
        "running_job": "SgeRunningJob",
    },
    "slurm": {
        "adapter": "SlurmAdapter",
        "liveness": "SlurmLiveness",
        "control": "SlurmControl",
        "client": "SlurmClient",
        "running_job": "SlurmRunningJob",
    },
    "local": {"client": "LocalClient"},
}
NAMES = tuple(_PARTS)


def adapter_for(
    name: str, daemon: Process, script: Process, config: Config, is_task: bool = False
) -> Adapter:
    """Returns the adapter for the job whose hook the scheduler's `daemon` has started."""
    adapter = _load(name, "adapter", "TaskAdapter" if is_task else "")
    return cast(Adapter, adapter(daemon, script, config))


def liveness_for(name: str) -> JobLiveness:
    """Returns the scheduler's check of its jobs, or a cautious one if the scheduler is unknown."""
    known = "liveness" in _PARTS.get(name, ())
    return cast(JobLiveness, _load(name, "liveness")()) if known else JobLiveness()


def control_for(claim: JobClaim) -> "JobControl":
    from gpuclaim.schedulers.control import JobControl

    known = "control" in _PARTS.get(claim.scheduler, ())
    return (
        cast(JobControl, _load(claim.scheduler, "control")(claim)) if known else JobControl(claim)
    )


def client_for(name: str | None) -> "Client":
    """Returns the client of the scheduler with this name, or else of the one that is found here."""
    if name is not None:
        return cast("Client", _load(checked("scheduler", one_of(*NAMES), name), "client")())
    clients = list(map(client_for, NAMES))
    set_up = [each for each in clients if each.is_set_up()]
    if len(set_up) > 1:
        titles = " and ".join(each.title for each in set_up)
        raise RequestError(f"scheduler: both {titles} are set up here; name one")
    return set_up[0] if set_up else next(each for each in clients if each.may_be_set_up())


def clients_here(name: str | None) -> list["Client"]:
    """Returns the client with this name, or else all through which jobs can be run from here."""
    if name is not None:
        return [client_for(name)]
    return [each for each in map(client_for, NAMES) if each.is_set_up() or each.may_be_set_up()]


def running_job_for(name: str, nodes: int = 1, requeues: int = 0) -> "RunningJob":
    """Returns the job of that scheduler's in which this process runs."""
    from gpuclaim.schedulers.running_job import RunningJob

    kind = _load(name, "running_job") if "running_job" in _PARTS[name] else RunningJob
    return cast(RunningJob, kind(nodes, requeues))


def batch_clients() -> list["BatchClient"]:
    """Returns the clients of the real schedulers, which are those with hooks."""
    return [_load(name, "client")() for name, parts in _PARTS.items() if "adapter" in parts]


def job_ledger() -> Ledger[JobClaim]:
    """Returns the ledger of jobs' claims. Whoever ends one through it also writes its history."""
    return Ledger(JobFolder(), _find_dead, history.write)


def in_doubt(claims: Sequence[JobClaim]) -> list[JobClaim]:
    """Returns the claims that are kept although their jobs show no sign of life."""
    liveness = _liveness_of(claims)
    return [claim for claim in claims if liveness[claim.scheduler].judge(claim) == IN_DOUBT]


def has_limited_gpus(environment: Mapping[str, str]) -> bool:
    """Whether this is the environment of a job whose GPUs a scheduler itself has set."""
    return any(liveness_for(name).has_limited_gpus(environment) for name in NAMES)


def job_of(process: Process) -> str | None:
    """Returns the job that a process runs in, as far as an ordinary user can tell."""
    return next(filter(None, (liveness_for(name).job_of(process) for name in NAMES)), None)


def started_without_hooks(process: Process) -> bool:
    """Whether a scheduler runs the process, in a job of which gpuclaim has not been told."""
    return not job_of(process) and any(liveness_for(n).is_supervised(process) for n in NAMES)


def job_shown_as(process: Process) -> str | None:
    """Returns what users call that job, if it is known to differ from the id."""
    return next(filter(None, (liveness_for(name).job_shown_as(process) for name in NAMES)), None)


def is_part_of(claim: AnyClaim, process: Process) -> bool:
    """Whether the process provably belongs to the claim's job, or was started by its owner."""
    if isinstance(claim, JobClaim):
        return liveness_for(claim.scheduler).belongs_to(claim, process)
    from gpuclaim.base.families import Family

    is_marked = Family.of_claim(claim.id).has(process.id.pid)
    return is_marked or any(each.id == claim.owner for each in (process, *process.ancestors()))


def memory_of(claim: AnyClaim, listed: Sequence[GpuProcess] | None) -> int | None:
    """Returns the bytes that the claim's processes use on a GPU, or None if that is unknown."""
    if listed is None:
        return None
    found = {entry: Process.find(entry.pid) for entry in listed}
    if own := [entry for entry, process in found.items() if process and is_part_of(claim, process)]:
        return total_memory(own)
    # A process that is out of sight, or has another namespace's pid, may be the claim's.
    return 0 if all(found.values()) else None


def is_confined() -> bool:
    """Whether this process is in a job or login that sees only some GPUs, numbered anew."""
    from gpuclaim.confinement import cgroups
    from gpuclaim.node import device_files

    me = processes.current()
    is_ours = cgroups.claim_id_of(me) or job_of(me) or "/user@" in me.read("cgroup")
    return bool(is_ours) and device_files.some_are_denied()


def _find_dead(claims: Sequence[JobClaim]) -> list[JobClaim]:
    liveness = _liveness_of(claims)
    return [claim for claim in claims if liveness[claim.scheduler].is_dead(claim)]


def _liveness_of(claims: Sequence[JobClaim]) -> dict[str, JobLiveness]:
    return {name: liveness_for(name) for name in {claim.scheduler for claim in claims}}


def _load(name: str, part: str, kind: str = "") -> Any:
    return getattr(importlib.import_module(f"{__name__}.{name}.{part}"), kind or _PARTS[name][part])
