"""Tells a broken GPU, for which a node is drained, from all else that keeps a job off a GPU."""

import contextlib
import re
import time
from collections.abc import Sequence

from gpuclaim.base import files
from gpuclaim.base.errors import DriverStartingError, GpuClaimError, ProbeError
from gpuclaim.node.gpus import NO_FABRIC, UNREADABLE, Gpu
from gpuclaim.node.probe import is_still_waking

_KERNELS_GPUS = "/proc/driver/nvidia/gpus"
_SECONDS_FOR_FABRIC = 600


def is_broken(gpu: Gpu) -> bool:
    """Whether the GPU itself is out of order, and will stay so until an admin acts."""
    if gpu.mig or may_pass(gpu):
        return False
    return bool(gpu.fault) or (gpu.processes is None and gpu.memory_used is None)


def may_pass(gpu: Gpu) -> bool:
    """Whether its fault may only be a slow start, or one of gpuclaim's own."""
    if gpu.fault == NO_FABRIC:
        return time.clock_gettime(time.CLOCK_BOOTTIME) < _SECONDS_FOR_FABRIC
    return is_still_waking([gpu]) or str(gpu.fault).startswith(UNREADABLE)


def error_may_pass(error: GpuClaimError) -> bool:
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
