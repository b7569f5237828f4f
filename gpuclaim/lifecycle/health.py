"""Takes a GPU out of service when it has broken under a job."""

import contextlib
from collections.abc import Callable, Sequence

from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import GpuClaimError, SchedulerError
from gpuclaim.base.text import printable
from gpuclaim.claims import log
from gpuclaim.claims.faults import Fault
from gpuclaim.claims.ledger import ClaimEnd
from gpuclaim.claims.record import JobClaim, is_shared
from gpuclaim.holders.launch import FAILURE_MESSAGE
from gpuclaim.monitor import launch as monitors
from gpuclaim.node import hardware_faults, xids
from gpuclaim.node.gpus import Gpu, with_uuids
from gpuclaim.node.withheld import Withheld
from gpuclaim.schedulers.adapter import Adapter

# A GPU that has had this much in use has given a context.
_SMALLEST_CONTEXT_MIB = 64


def check(
    claim: JobClaim,
    seen: ClaimEnd,
    has_failed: bool | None,
    node: Sequence[Gpu],
    deadline: Deadline,
) -> list[Fault]:
    """Returns what is wrong with the GPUs of a job that is over. It withholds any that need it."""
    suspects = [
        gpu.uuid
        for gpu in with_uuids(node, claim.uuids)
        if _is_suspect(gpu.uuid, seen, has_failed)
        and not (is_shared(claim, gpu.uuid) and gpu.processes)
    ]
    problems = hardware_faults.after_work(claim.uuids, node, suspects, deadline)
    Withheld.by_root().add_those_without_context(problems)
    return [Fault.of_problem(uuid, claim.labels.get(uuid, uuid), p) for uuid, p in problems.items()]


def _is_suspect(uuid: str, seen: ClaimEnd, has_failed: bool | None) -> bool:
    """Whether to spend a second or two on making a context there."""
    has_had_context = (seen.usage[uuid].peak_memory_mib or 0) >= _SMALLEST_CONTEXT_MIB
    return (
        (not has_had_context if has_failed is None else has_failed)
        or FAILURE_MESSAGE in seen.holder_log
        or any(fault.uuid == uuid and fault.blame != xids.PROGRAM for fault in seen.faults)
    )


def drain_node(
    adapter: Adapter,
    drain: Callable[[str, Deadline], bool],
    reason: str,
    deadline: Deadline,
    until_mended: Sequence[str] | None,
) -> None:
    """Drains the node, and logs that.

    With `until_mended`, it returns by itself once its GPUs are sound, and those UUIDs are there.
    """
    try:
        if not drain(printable(reason), deadline):
            return
    except SchedulerError as error:
        log.write(adapter.job, f"could not drain the node: {error}")
        return
    log.write(adapter.job, f"drained the node: {reason}")
    if until_mended is not None:
        with contextlib.suppress(GpuClaimError, OSError):
            arguments = [adapter.job.scheduler, adapter.node, *until_mended]
            monitors.start_for_node(monitors.RECOVERY, arguments, adapter.client_variables())
