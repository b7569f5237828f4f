"""Tells a broken GPU from all else that keeps a job off a GPU."""

import contextlib
import os
import re
import time
from collections.abc import Collection, Sequence

from gpuclaim.base import files
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import DriverStartingError, GpuClaimError, ProbeError, Problem
from gpuclaim.node import withheld
from gpuclaim.node.gpus import DENIED, LOST, NO_FABRIC, PROHIBITED, UNREADABLE, Gpu, with_uuids
from gpuclaim.node.probe import is_silent, is_still_waking

_KERNELS_GPUS = "/proc/driver/nvidia/gpus"
_SECONDS_FOR_FABRIC = 600


def is_broken(gpu: Gpu) -> bool:
    """Whether the GPU itself is out of order, and will stay so until an admin acts."""
    if gpu.mig or may_be_transient(gpu):
        return False
    return bool(gpu.fault) or (gpu.processes is None and gpu.memory_used is None)


def after_work(
    uuids: Collection[str], node: Sequence[Gpu], suspects: Collection[str], deadline: Deadline
) -> dict[str, Problem]:
    """Returns the fault of each of these GPUs that is broken. `suspects` must give a context."""
    faults = {uuid: fault for uuid in uuids if (fault := _fault_of(uuid, node))}
    if doubtful := [gpu for gpu in with_uuids(node, suspects) if not gpu.fault]:
        from gpuclaim.node import context_check

        errors = context_check.errors(doubtful, deadline)
        faults.update({uuid: withheld.fault(error) for uuid, error in errors.items() if error})
    return faults


def _fault_of(uuid: str, node: Sequence[Gpu]) -> Problem | None:
    # A GPU that is lost no longer tells its UUID.
    candidates = with_uuids(node, [uuid]) or [gpu for gpu in node if not gpu.uuid]
    if not candidates:
        return LOST if uuid.startswith("GPU-") and has_lost_a_gpu(node) else None
    # A driver may be silent for a while as it clears away a large job.
    if all(
        is_broken(gpu) and not is_silent(gpu) and gpu.fault not in (PROHIBITED, DENIED)
        for gpu in candidates
    ):
        return candidates[0].fault
    return None


def has_lost_a_gpu(node: Sequence[Gpu]) -> bool:
    """Whether the driver leaves out a GPU that is not merely hidden from this process."""
    return any(os.access(path, os.R_OK) for path in lost_files(node))


def may_be_transient(gpu: Gpu) -> bool:
    """Whether its fault may only be a slow start, or one of gpuclaim's own."""
    if gpu.fault == NO_FABRIC:
        return time.clock_gettime(time.CLOCK_BOOTTIME) < _SECONDS_FOR_FABRIC
    return is_still_waking([gpu]) or str(gpu.fault).startswith(UNREADABLE)


def error_may_be_transient(error: GpuClaimError) -> bool:
    """The same for the whole driver. The probe can fail while gpuclaim is being upgraded."""
    return isinstance(error, DriverStartingError | ProbeError)


def lost_files(node: Sequence[Gpu]) -> list[str]:
    """Returns the file of each GPU that the kernel has, and that the driver could not start.

    NVML leaves such a GPU out, just as if the node had never had it.
    """
    if any(gpu.minor is None for gpu in node):
        return []
    minors: set[int] = set()
    with contextlib.suppress(OSError):
        for bus_id in files.list_folder(_KERNELS_GPUS):
            facts = files.read_text(f"{_KERNELS_GPUS}/{bus_id}/information")
            if not re.search(r"GPU Excluded:\s*Yes", facts):
                minors.update(map(int, re.findall(r"Device Minor:\s*([0-9]+)", facts)))
    return [f"/dev/nvidia{minor}" for minor in sorted(minors - {gpu.minor for gpu in node})]
