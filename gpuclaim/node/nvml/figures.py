"""What takes more than one plain call to read, MIG instances included. It needs no privilege."""

import contextlib
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any

import pynvml

from gpuclaim.base.processes import Process
from gpuclaim.node import device_files
from gpuclaim.node.gpus import Gpu, GpuProcess, Instance, format_bus_id
from gpuclaim.node.names import PROFILE
from gpuclaim.node.nvml import figures
from gpuclaim.node.nvml.calls import Reader, ask

_SWITCH = "NVSwitch"
# The address that NVML gives for the far end of every link to an NVSwitch.
_NO_ADDRESS = "FFFFFFFF:FF:FF.0"


def uuid(handle: Any) -> str:
    """Returns the UUID in the form GPU-… or MIG-…. A Jetson gives it without a prefix."""
    text: str = pynvml.nvmlDeviceGetUUID(handle)
    return text if text.startswith(("GPU-", "MIG-")) else f"GPU-{text}"


def bus_id(handle: Any) -> str:
    pci = pynvml.nvmlDeviceGetPciInfo(handle)
    return format_bus_id(pci.domain, pci.bus, pci.device)


def memory(handle: Any) -> Any:
    """Returns NVML's record of the total, used and free bytes, or None if it has none."""
    # Only version 2 keeps the driver's own reservation out of the memory in use.
    newer = ask(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    return newer or ask(pynvml.nvmlDeviceGetMemoryInfo, handle)


def temperature(handle: Any) -> int | None:
    """Returns degrees Celsius. Old drivers lack the first call, and CUDA 14 drops the second."""
    for name in ("nvmlDeviceGetTemperatureV", "nvmlDeviceGetTemperature"):
        call = getattr(pynvml, name, None)
        if call and (celsius := ask(call, handle, pynvml.NVML_TEMPERATURE_GPU)) is not None:
            return int(celsius)
    return None


def graphics_processes(handle: Any) -> tuple[GpuProcess, ...]:
    listed = _listed(handle, "Graphics") or ()
    return tuple(GpuProcess(entry.pid, entry.usedGpuMemory, graphics=True) for entry in listed)


def compute_processes(
    handle: Any, graphics: tuple[GpuProcess, ...]
) -> tuple[GpuProcess, ...] | None:
    """Returns the compute processes, or None if the driver has no such list.

    Those that are also in `graphics` are marked as such.
    """
    if (listed := _listed(handle, "Compute")) is None:
        return None
    drawing = {process.pid for process in graphics}
    return tuple(
        GpuProcess(entry.pid, entry.usedGpuMemory, _name_of(entry.pid), entry.pid in drawing)
        for entry in listed
    )


def _listed(handle: Any, kind: str) -> Any:
    """Returns NVML's "Compute" or "Graphics" processes by the newest call that works, or None."""
    for version in ("v3", "v2"):
        call = getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses_{version}", None)
        if call and (listed := ask(call, handle)) is not None:
            return listed
    return None


def _name_of(pid: int) -> str | None:
    process = Process.find(pid)
    return process.name if process else None


def instance_handles(parent: Any) -> Iterator[tuple[int, Any]]:
    """Yields the place and the handle of each instance. Places in between may be empty."""
    for place in range(ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, parent) or 0):
        try:
            handle = ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, parent, place)
        except pynvml.NVMLError_NotFound:
            continue
        if handle is not None:
            yield place, handle


def describe_instance(parent: Gpu, parent_handle: Any, place: int, handle: Any) -> Instance:
    """Returns what sets the instance apart from its GPU."""
    size = pynvml.nvmlDeviceGetAttributes(handle)
    own, shared = size.computeInstanceSliceCount, size.gpuInstanceSliceCount
    # Only the name has a suffix such as +me. Older drivers leave the profile out of it.
    named = re.search(rf"MIG ({PROFILE})$", pynvml.nvmlDeviceGetName(handle))
    built = f"{f'{own}c.' if own < shared else ''}{shared}g.{-(-size.memorySizeMB // 1024)}gb"
    ids = pynvml.nvmlDeviceGetGpuInstanceId(handle), pynvml.nvmlDeviceGetComputeInstanceId(handle)
    return Instance(
        place,
        named[1] if named else built,
        parent.uuid,
        fraction=own / pynvml.nvmlDeviceGetMaxMigDeviceCount(parent_handle),
        shares_memory=own < shared,
        files=device_files.of_instance(parent.minor, *ids),
    )


def read_links(count: int) -> dict[str, dict[str, int]]:
    """Returns a score for each two GPUs, by their bus ids.

    Each NVLink counts 100 points, and the PCIe path 10 to 60.
    """
    readers, peers = {}, {}
    for index in range(count):
        with contextlib.suppress(pynvml.NVMLError):
            reader = Reader(pynvml.nvmlDeviceGetHandleByIndex(index))
            bus_id = figures.bus_id(reader.handle)
            peers[bus_id] = _count_nvlinks(reader)
            readers[bus_id] = reader
    points: dict[str, dict[str, int]] = {bus_id: {} for bus_id in readers}
    for one, other in itertools.combinations(readers, 2):
        nvlinks = peers[one][other] + min(peers[one][_SWITCH], peers[other][_SWITCH])
        pcie = _pcie_points(readers[one], readers[other].handle)
        points[one][other] = points[other][one] = 100 * nvlinks + pcie
    return points


def _pcie_points(reader: Reader, other: Any) -> int:
    """Returns 10 to 60 points, more for a shorter PCIe path, or 0 if the path is unknown."""
    distance = reader.read("PCIe path", pynvml.nvmlDeviceGetTopologyCommonAncestor, other)
    return 0 if distance is None else 60 - int(distance)


def _count_nvlinks(reader: Reader) -> Counter[str]:
    """Counts a GPU's active links by their far end: a bus id, or the board's switches."""
    return Counter(
        _far_end(reader, link)
        for link in range(pynvml.NVML_NVLINK_MAX_LINKS)
        if reader.read("NVLink state", pynvml.nvmlDeviceGetNvLinkState, link)
    )


def _far_end(reader: Reader, link: int) -> str:
    """Returns where an NVLink leads: a bus id, `_SWITCH`, or "" if that is unknown."""
    kind = reader.read("NVLink peer", pynvml.nvmlDeviceGetNvLinkRemoteDeviceType, link)
    pci = reader.read("NVLink peer", pynvml.nvmlDeviceGetNvLinkRemotePciInfo, link)
    address = format_bus_id(pci.domain, pci.bus, pci.device) if pci else ""
    is_switch = kind == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH or address == _NO_ADDRESS
    return _SWITCH if is_switch else address
