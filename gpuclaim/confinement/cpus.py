"""Keeps a process on the CPUs of its GPUs' NUMA nodes."""

import os
from collections.abc import Sequence

from gpuclaim.base import files
from gpuclaim.node.gpus import Gpu


def bind(pid: int, gpus: Sequence[Gpu], cores_needed: int) -> list[int]:
    """Narrows the process's CPUs to those near the GPUs, and returns them.

    It changes nothing, and returns none, if those are all of its CPUs or have too few cores.
    """
    allowed = os.sched_getaffinity(pid)
    near = allowed & {cpu for gpu in gpus for cpu in _near(gpu)}
    if near == allowed or len(set(map(_core_of, near))) < cores_needed:
        return []
    os.sched_setaffinity(pid, near)
    return sorted(near)


def _near(gpu: Gpu) -> set[int]:
    return _read_list(f"/sys/bus/pci/devices/{gpu.bus_id.lower()}/local_cpulist")


def _core_of(cpu: int) -> int:
    """Returns the first of the CPUs that are threads of the same core."""
    return min(_read_list(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list"))


def _read_list(path: str) -> set[int]:
    """Reads a list in the kernel's format, such as 0-7,16-23."""
    spans = (part.split("-") for part in files.read_text(path).replace(",", " ").split())
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
