"""Watches a claim's GPUs for as long as its work runs.

NVML keeps a GPU open from the first handle on it until it is shut down, and an open GPU cannot be
reset. So no handle on any other GPU is kept.
"""

import contextlib
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pynvml

from gpuclaim.base import processes
from gpuclaim.node.gpus import GpuProcess
from gpuclaim.node.nvml import figures
from gpuclaim.node.nvml.calls import started


class Load(NamedTuple):
    """One reading of a GPU: percent busy, bytes in use, and its energy counter."""

    utilization: int | None = None
    memory_used: int | None = None
    millijoules: int | None = None


class WatchedGpu:
    """A GPU that is kept open, to be read again and again. A failed reading is no error."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle

    def load(self) -> Load:
        rates = self._read(pynvml.nvmlDeviceGetUtilizationRates)
        memory = self._read(figures.memory)
        energy = self._read(pynvml.nvmlDeviceGetTotalEnergyConsumption)
        return Load(rates.gpu if rates else None, memory.used if memory else None, energy)

    def processes(self) -> tuple[GpuProcess, ...]:
        """Returns the compute processes, or none if they cannot be read."""
        return self.listed() or ()

    def listed(self) -> tuple[GpuProcess, ...] | None:
        """Returns the compute processes, or None if they cannot be read."""
        graphics = self._read(figures.graphics_processes) or ()
        listed: tuple[GpuProcess, ...] | None = self._read(figures.compute_processes, graphics)
        return listed

    def is_exclusive(self) -> bool:
        """Returns whether the GPU's compute mode keeps a second process out."""
        return bool(self._read(pynvml.nvmlDeviceGetComputeMode))

    def _read(self, call: Callable[..., Any], *arguments: Any) -> Any:
        """Returns `call(handle, *arguments)`, or None if NVML fails."""
        with contextlib.suppress(pynvml.NVMLError):
            return call(self._handle, *arguments)
        return None


class WatchedInstance(WatchedGpu):
    """A MIG instance. If it is removed, its handle may come to stand for another."""

    def __init__(self, handle: Any, uuid: str) -> None:
        super().__init__(handle)
        self._uuid = uuid

    def _read(self, call: Callable[..., Any], *arguments: Any) -> Any:
        is_same = super()._read(figures.uuid) == self._uuid
        return super()._read(call, *arguments) if is_same else None


def load_of_descendants(gpus: Iterable[WatchedGpu]) -> Load:
    """Returns the memory that this process's descendants use on these GPUs, if any is listed."""
    sizes = [p.memory for gpu in gpus for p in gpu.processes() if processes.is_descendant(p.pid)]
    known = [size for size in sizes if size is not None]
    return Load(memory_used=sum(known) if known else None)


@contextlib.contextmanager
def watching(bus_ids: Mapping[str, str]) -> Iterator[dict[str, WatchedGpu]]:
    """Opens the GPUs for the length of the block, and yields those that answer, by UUID.

    `bus_ids` maps each GPU's UUID to its bus id, or to "" where that is not known.
    """
    indices = _find_indices([uuid for uuid, bus_id in bus_ids.items() if not bus_id])
    with started():
        watched = {}
        for uuid, bus_id in bus_ids.items():
            with contextlib.suppress(pynvml.NVMLError):
                if bus_id:
                    card = pynvml.nvmlDeviceGetHandleByPciBusId(bus_id)
                elif uuid in indices:
                    card = pynvml.nvmlDeviceGetHandleByIndex(indices[uuid])
                else:
                    continue
                if not uuid.startswith("MIG-"):
                    watched[uuid] = WatchedGpu(card)
                elif handle := _instances(card).get(uuid):
                    watched[uuid] = WatchedInstance(handle, uuid)
        yield watched


def _instances(card: Any) -> dict[str, Any]:
    """Returns the handle of each of the GPU's MIG instances, by UUID."""
    return {figures.uuid(handle): handle for _, handle in figures.instance_handles(card)}


def _find_indices(uuids: Collection[str]) -> dict[str, int]:
    """Returns NVML's index of each UUID's GPU. The search opens others, so it ends in a shutdown.

    NVML's own look-up by UUID opens them too, and can fail while any of them is lost.
    """
    indices: dict[str, int] = {}
    if not uuids:
        return indices
    with started() as count:
        for index in range(count):
            with contextlib.suppress(pynvml.NVMLError, UnicodeError):
                card = pynvml.nvmlDeviceGetHandleByIndex(index)
                found = {figures.uuid(card), *_instances(card)}.intersection(uuids)
                indices.update(dict.fromkeys(found, index))
            if len(indices) == len(uuids):
                break
    return indices
