"""Tells a claim's own processes from others on its GPUs."""

import os
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from gpuclaim import schedulers
from gpuclaim.base import processes
from gpuclaim.base.processes import Process, ProcessId
from gpuclaim.claims.ledger import HOLDER_MODULE
from gpuclaim.claims.record import AnyClaim, JobClaim, UserClaim
from gpuclaim.claims.usage import IntruderRecord
from gpuclaim.node.gpus import GpuProcess, ignored_processes

# It does the work of jobs, so it is on their GPUs by right.
_MPS_SERVER = "nvidia-cuda-mps-server"


class Intruder(NamedTuple):
    """A process on a GPU that it was not given. Under hidepid, only its pid is known."""

    pid: int
    name: str | None = None
    user: str | None = None
    job: str | None = None
    shown_as: str | None = None

    def on(self, uuid: str, seconds: int = 0) -> IntruderRecord:
        """Returns the record of its visit to that GPU."""
        job = self.shown_as or self.job
        return IntruderRecord(uuid, self.pid, self.name, self.user, job, seconds)


def among(
    listed: Sequence[GpuProcess],
    claims: Sequence[AnyClaim],
    ignored_names: Collection[str],
    everyone: Sequence[AnyClaim] = (),
) -> Iterator[Intruder]:
    """Yields the intruders among the processes of a GPU that has these `claims`, or none.

    A process of a job, or of one of `everyone`'s claims, intrudes on any GPU but its own. Any other
    process intrudes only on a claim that has the GPU for itself.
    """
    harmless = ignored_processes(listed, [*ignored_names, _MPS_SERVER])
    for entry in (entry for entry in listed if entry not in harmless):
        if not (process := Process.find(entry.pid)):
            if _is_hidden_stranger(entry.pid, claims):
                yield Intruder(entry.pid)
            continue
        if process.ended or any(_is_own(claim, process) for claim in claims):
            continue
        job, user = schedulers.job_of(process), processes.owner_name(process)
        elsewhere = [claim for claim in everyone if schedulers.is_part_of(claim, process)]
        in_doubt = any(_may_be_own(claim, process) for claim in claims)
        if job or elsewhere or (_keep_others_out(claims) and not in_doubt):
            names = (claim.shown_as for claim in elsewhere if isinstance(claim, JobClaim))
            shown_as = next(filter(None, names), None) or schedulers.job_shown_as(process)
            yield Intruder(entry.pid, process.name, user, job, shown_as)


def _is_own(claim: AnyClaim, process: Process) -> bool:
    command = process.read("cmdline")
    if any(f"\0{HOLDER_MODULE}\0{each}\0" in command for each in (claim.id, *claim.parents)):
        return True
    if schedulers.is_part_of(claim, process):
        return True
    if isinstance(claim, JobClaim) and schedulers.job_of(process) == claim.job:
        return True
    # A process that has left its family still has the claim's variables.
    if process.environment().get("GPUCLAIM_CLAIM") == claim.id:
        return True
    # Docker's daemon starts a container, so only the client that asked for it is the claim's.
    clients = processes.mentioning("comm", "docker") if "docker" in process.read("cgroup") else ()
    return any(schedulers.is_part_of(claim, client) for client in clients)


def _may_be_own(claim: AnyClaim, process: Process) -> bool:
    """Whether it belongs to the claim's user, and what would tell more cannot be seen from here."""
    if claim.user != processes.owner_name(process):
        return False
    if isinstance(claim, UserClaim):
        return not os.access(f"/proc/{process.id.pid}/environ", os.R_OK)
    # Without the shepherd hook, nothing says which job a task is of.
    return schedulers.liveness_for(claim.scheduler).is_supervised(process)


def _keep_others_out(claims: Sequence[AnyClaim]) -> bool:
    """A user who asks to share, and books no share, has agreed to join whatever is there."""
    return any(isinstance(c, JobClaim) or not c.shared or c.parts for c in claims)


def _is_hidden_stranger(pid: int, claims: Sequence[AnyClaim]) -> bool:
    """Whether hidepid hides the process, although it would show those of all the claims' users."""
    me = processes.user_name(os.geteuid())
    are_all_mine = all(claim.user == me and not claim.shared for claim in claims)
    return bool(claims) and are_all_mine and ProcessId(pid, 0).alive()
