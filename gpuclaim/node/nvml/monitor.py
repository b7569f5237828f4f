"""Watches a claim's GPUs for as long as its work runs.

NVML keeps a GPU open from the first handle on it until it is shut down, and an open GPU cannot be
reset. So no handle on any other GPU is kept.
"""

import contextlib
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pynvml

from gpuclaim.base import processes
from gpuclaim.base.errors import Problem
from gpuclaim.node.gpus import GpuProcess
from gpuclaim.node.nvml import figures, health
from gpuclaim.node.nvml.calls import Reader, describe_fault, started

_NO_INSTANCE = 0xFFFFFFFF
# A GPU can raise Xids faster than they are read.
_MOST_XIDS_AT_ONCE = 1000


class Load(NamedTuple):
    """One reading of a GPU: percent busy, bytes in use, and its energy counter."""

    utilization: int | None = None
    memory_used: int | None = None
    millijoules: int | None = None
    is_not_idle: bool = False
    """It is not idle, even at 0%: it has worked since the last reading, or could not."""


class WatchedGpu:
    """A GPU that is kept open, to be read again and again. A failed reading is no error."""

    def __init__(self, handle: Any, card: Any = None) -> None:
        self._handle, self._card = handle, card or handle
        self._events: Any = None
        self._last_sample = time.time_ns() // 1000

    def load(self) -> Load:
        rates = self._read(pynvml.nvmlDeviceGetUtilizationRates)
        memory = self._read(figures.memory)
        energy = self._read(pynvml.nvmlDeviceGetTotalEnergyConsumption)
        has_worked = bool(rates) and not rates.gpu and bool(rates.memory or self._has_worked())
        return Load(rates.gpu if rates else None, memory and memory.used, energy, has_worked)

    def _has_worked(self) -> bool:
        """Whether it codes video, or has run a kernel between two readings."""
        video = (pynvml.nvmlDeviceGetEncoderUtilization, pynvml.nvmlDeviceGetDecoderUtilization)
        if any(percent for percent, _ in filter(None, map(self._read, video))):
            return True
        kind, since = pynvml.NVML_GPU_UTILIZATION_SAMPLES, self._last_sample
        _, samples = self._read(pynvml.nvmlDeviceGetSamples, kind, since) or (None, ())
        new = [sample for sample in samples if sample.timeStamp > since]
        self._last_sample = max((sample.timeStamp for sample in new), default=since)
        return any(sample.sampleValue.uiVal for sample in new)

    def errors_and_fault(self) -> tuple[int | None, Problem | None]:
        """Returns its count of uncorrected ECC errors, and any fault that needs a reset."""
        try:
            return health.errors_and_fault(Reader(self._card))
        except pynvml.NVMLError as error:
            codes = (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED)
            return None, describe_fault(error) if error.value in codes else None

    def listen(self) -> bool:
        """Has the driver keep the GPU's Xids from now on. Returns False if it cannot."""
        with contextlib.suppress(pynvml.NVMLError):
            events = pynvml.nvmlEventSetCreate()
            pynvml.nvmlDeviceRegisterEvents(
                self._card, pynvml.nvmlEventTypeXidCriticalError, events
            )
            self._events = events
        return self._events is not None

    def new_xids(self) -> list[int]:
        """Returns those since the last call, without waiting for any."""
        xids = []
        with contextlib.suppress(pynvml.NVMLError):  # With none left, it is a timeout.
            for _ in range(_MOST_XIDS_AT_ONCE if self._events else 0):
                event = pynvml.nvmlEventSetWait_v2(self._events, 0)
                if self._is_meant(event.gpuInstanceId):
                    xids.append(event.eventData)
        return xids

    def _is_meant(self, gpu_instance: int) -> bool:
        return True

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

    def __init__(self, handle: Any, card: Any, uuid: str) -> None:
        super().__init__(handle, card)
        self._uuid = uuid
        self._gpu_instance = self._read(pynvml.nvmlDeviceGetGpuInstanceId)

    def errors_and_fault(self) -> tuple[int | None, Problem | None]:
        errors, own = self._read(lambda h: health.errors_and_fault(Reader(h))) or (None, None)
        return errors, super().errors_and_fault()[1] or own

    def _is_meant(self, gpu_instance: int) -> bool:
        return gpu_instance in (_NO_INSTANCE, self._gpu_instance)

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
                    watched[uuid] = WatchedInstance(handle, card, uuid)
        yield watched


def processes_of_node() -> dict[str, tuple[GpuProcess, ...]]:
    """Returns the processes of each GPU and MIG instance, by UUID. It keeps no GPU open."""
    listed = {}
    with started() as count:
        for index in range(count):
            with contextlib.suppress(pynvml.NVMLError, UnicodeError):
                card = pynvml.nvmlDeviceGetHandleByIndex(index)
                for uuid, handle in (_instances(card) or {figures.uuid(card): card}).items():
                    listed[uuid] = WatchedGpu(handle).processes()
    return listed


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
