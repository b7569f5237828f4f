"""Scores how well each two GPUs are linked."""

import contextlib
import itertools
from collections import Counter
from typing import Any

import pynvml

from gpuclaim.node.gpus import format_bus_id
from gpuclaim.node.nvml import figures
from gpuclaim.node.nvml.calls import Reader

_SWITCH = "NVSwitch"
# The address that NVML gives for the far end of every link to an NVSwitch.
_NO_ADDRESS = "FFFFFFFF:FF:FF.0"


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
