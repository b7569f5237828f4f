"""Finds out whether a job's GPUs are why it has ended."""

import contextlib
import os
from collections.abc import Collection

from gpuclaim import schedulers
from gpuclaim.base import files, processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import GpuClaimError
from gpuclaim.claims.faults import Fault
from gpuclaim.claims.ledger import HOLDER_MODULE
from gpuclaim.claims.record import JobClaim
from gpuclaim.claims.user_ledger import UserLedger
from gpuclaim.node import hardware_faults
from gpuclaim.node.gpus import Gpu, with_uuids
from gpuclaim.node.probe import Probe
from gpuclaim.node.withheld import Withheld
from gpuclaim.schedulers import watch
from gpuclaim.schedulers.watch import JobResult

FAULT_FILE = "GPUCLAIM_FAULT_FILE"
"""It names the file in which a job's parts leave a fault for the first node's supervisor."""
_DRIVER_TIME = 15.0
_LONGEST_FAULT = 500


def of_job() -> tuple[str, ...]:
    """Returns the UUIDs that a prolog has claimed here for this process's job."""
    claim = _own_claim()
    return claim.uuids if claim else ()


def claimed_by(pid: int) -> tuple[str, ...]:
    """Returns those that a local job's `gpuclaim run` has claimed."""
    with contextlib.suppress(GpuClaimError):
        own = [c for c in UserLedger().read() if (c.owner.pid, c.uid) == (pid, os.geteuid())]
        return own[0].uuids if own else ()
    return ()


def ended_as_idle() -> JobResult | None:
    """Returns the job's ending, if its monitor is ending it."""
    claim = _own_claim()
    seconds = schedulers.job_ledger().ending_now(claim).idle_seconds if claim else None
    return None if seconds is None else watch.ended_as_idle(seconds)


def find_fault(uuids: Collection[str]) -> str:
    """Checks the GPUs on which work has failed. Returns the first one's fault, or nothing.

    This user's own claims then avoid a GPU that gives no context. For jobs, root sees to that.
    """
    if not uuids:
        return ""
    with contextlib.suppress(GpuClaimError), Probe() as probe:
        node = probe.snapshot(Deadline(_DRIVER_TIME))  # Only all of them give the right indices.
        suspects = [gpu.uuid for gpu in with_uuids(node, uuids) if not _has_other_work(gpu)]
        problems = hardware_faults.after_work(uuids, node, suspects, Deadline(_DRIVER_TIME))
        claim = _own_claim()  # A job that is confined numbers its GPUs anew.
        labels = {gpu.uuid: gpu.label for gpu in node} | dict(claim.labels if claim else {})
        faults = [Fault.of_problem(uuid, labels.get(uuid, uuid), p) for uuid, p in problems.items()]
        if faults:
            Withheld.by_user().add_those_without_context(problems)
        return faults[0].describe() if faults else ""
    return ""


def pass_on_fault() -> None:
    """For a part that has failed: leaves any fault of this node's GPUs in the FAULT_FILE."""
    if (path := os.environ.get(FAULT_FILE)) and (fault := find_fault(of_job())):
        with contextlib.suppress(OSError):
            files.replace(path, fault, 0o600)


def take_fault(path: str) -> str:
    """Returns what a part has left in that file, and removes it."""
    with contextlib.suppress(OSError):
        os.listdir(os.path.dirname(path))  # This makes NFS look again for a file that was missing.
        fault = files.read_text(path, _LONGEST_FAULT)
        os.unlink(path)
        return fault
    return ""


def _has_other_work(gpu: Gpu) -> bool:
    """A context there would take the memory of those who share the GPU."""
    found = processes.among(each.pid for each in gpu.processes or () if not each.graphics)
    return any(f"\0{HOLDER_MODULE}\0" not in process.read("cmdline") for process in found)


def _own_claim() -> JobClaim | None:
    with contextlib.suppress(GpuClaimError):
        me, claims = processes.current(), schedulers.job_ledger().read()
        return next((claim for claim in claims if schedulers.is_part_of(claim, me)), None)
    return None
