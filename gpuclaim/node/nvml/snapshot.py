"""Reads all that gpuclaim needs to know of one GPU."""

import pynvml

from gpuclaim.node import device_files
from gpuclaim.node.gpus import HIDDEN, Gpu, total_memory
from gpuclaim.node.nvml import figures
from gpuclaim.node.nvml.calls import Reader, describe_fault
from gpuclaim.node.nvml.health import add_health


def read_gpu(index: int) -> Gpu:
    """Returns what NVML tells of its GPU `index`. Any failure becomes the GPU's fault."""
    gpu = Gpu(index)
    try:
        reader = Reader(pynvml.nvmlDeviceGetHandleByIndex(index))
        gpu = _identify(index, reader)
        return add_health(_add_load(gpu, reader), reader)._replace(warnings=tuple(reader.warnings))
    except Exception as error:
        # nvml.h allows a driver to count a GPU that a cgroup hides, and then refuse it.
        refused = isinstance(error, pynvml.NVMLError_NoPermission) and not gpu.uuid
        if refused and device_files.some_are_denied():
            return gpu._replace(fault=HIDDEN)
        return gpu._replace(fault=describe_fault(error), cuda_may_skip=True)


def _identify(index: int, reader: Reader) -> Gpu:
    """Returns a `Gpu` with only its names, numbers and persistence mode."""
    persistence = reader.read("persistence mode", pynvml.nvmlDeviceGetPersistenceMode)
    return Gpu(
        index,
        uuid=figures.uuid(reader.handle),
        bus_id=reader.read("bus id", figures.bus_id) or "",
        model=reader.read("name", pynvml.nvmlDeviceGetName),
        minor=reader.read("minor number", pynvml.nvmlDeviceGetMinorNumber),
        persistent=None if persistence is None else bool(persistence),
    )


def _add_load(gpu: Gpu, reader: Reader) -> Gpu:
    """Returns the GPU with its memory, utilisation, processes and display state."""
    if memory := reader.read("memory", figures.memory):
        gpu = gpu._replace(
            memory_total=memory.total, memory_used=memory.used, memory_free=memory.free
        )
    rates = reader.read("utilisation", pynvml.nvmlDeviceGetUtilizationRates)
    graphics = reader.read("graphics processes", figures.graphics_processes) or ()
    return gpu._replace(
        utilization=rates.gpu if rates else None,
        processes=reader.read("processes", figures.compute_processes, graphics),
        explained_memory=total_memory(graphics),
        display=bool(reader.read("display state", pynvml.nvmlDeviceGetDisplayActive)),
    )
