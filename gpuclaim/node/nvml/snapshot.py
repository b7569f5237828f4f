"""Reads all that gpuclaim needs to know of one GPU."""

from typing import Any

import pynvml

from gpuclaim.base.errors import Problem
from gpuclaim.node import device_files
from gpuclaim.node.gpus import HIDDEN, SPLIT, Gpu, total_memory
from gpuclaim.node.nvml import figures
from gpuclaim.node.nvml.calls import Reader, ask, describe_fault
from gpuclaim.node.nvml.health import add_health, add_instance_health

_NO_INSTANCES = Problem(
    "it is in MIG mode, but has no instances",
    "make some with `nvidia-smi mig -cgi PROFILE -C`, or leave that mode with `nvidia-smi -mig 0`",
)
_OLD_UUID = Problem("its UUID is of an old form", "update the driver to 470.42 or later")


def read_gpu(index: int) -> list[Gpu]:
    """Returns NVML's GPU `index`, and then its instances. Any failure becomes the GPU's fault."""
    gpu = Gpu(index)
    try:
        reader = Reader(pynvml.nvmlDeviceGetHandleByIndex(index))
        gpu = _identify(index, reader)
        gpu = add_health(_add_load(gpu, reader), reader)._replace(warnings=tuple(reader.warnings))
        gpu = _add_sensors(gpu, reader.handle)
        if not gpu.mig:
            return [gpu]
        instances = _read_instances(gpu, reader.handle)
        fault = gpu.fault or (SPLIT if instances else _NO_INSTANCES)
        return [gpu._replace(fault=fault), *instances]
    except Exception as error:
        # nvml.h allows a driver to count a GPU that a cgroup hides, and then refuse it.
        refused = isinstance(error, pynvml.NVMLError_NoPermission) and not gpu.uuid
        if refused and device_files.some_are_denied():
            return [gpu._replace(fault=HIDDEN)]
        # The instances of such a GPU are out of service, and not merely split off.
        return [gpu._replace(fault=describe_fault(error), cuda_may_skip=True, mig=False)]


def _read_instances(parent: Gpu, parent_handle: Any) -> list[Gpu]:
    """Returns the GPU's instances. They have its fault, if it has one."""
    from gpuclaim.node.nvml import figures

    common = Gpu(
        parent.number,
        bus_id=parent.bus_id,
        model=parent.model,
        minor=parent.minor,
        capability=parent.capability,
    )
    found = []
    for place, handle in figures.instance_handles(parent_handle):
        reader = Reader(handle)
        # A handle dies with its instance, which an admin may remove at any moment.
        if instance := ask(figures.describe_instance, parent, parent_handle, place, handle):
            gpu = common._replace(uuid=figures.uuid(handle), cuda_may_skip=True, instance=instance)
            gpu = add_instance_health(_add_load(gpu, reader), reader)
            if instance.shares_memory:  # What is in use may be a neighbour's.
                gpu = gpu._replace(explained_memory=None)
            fault = parent.fault or gpu.fault or (_OLD_UUID if "/" in gpu.uuid else None)
            found.append(gpu._replace(fault=fault, warnings=tuple(reader.warnings)))
    return found


def _identify(index: int, reader: Reader) -> Gpu:
    """Returns a `Gpu` with only its names, numbers, capability and persistence mode."""
    persistence = reader.read("persistence mode", pynvml.nvmlDeviceGetPersistenceMode)
    return Gpu(
        index,
        uuid=figures.uuid(reader.handle),
        bus_id=reader.read("bus id", figures.bus_id) or "",
        model=reader.read("name", pynvml.nvmlDeviceGetName),
        minor=reader.read("minor number", pynvml.nvmlDeviceGetMinorNumber),
        persistent=None if persistence is None else bool(persistence),
        capability=reader.read("compute capability", pynvml.nvmlDeviceGetCudaComputeCapability),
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


def _add_sensors(gpu: Gpu, handle: Any) -> Gpu:
    """Returns the GPU with its power and temperature. A failure there earns no warning."""
    reader = Reader(handle)
    return gpu._replace(
        milliwatts=reader.read("power", pynvml.nvmlDeviceGetPowerUsage),
        celsius=reader.read("temperature", figures.temperature),
    )
