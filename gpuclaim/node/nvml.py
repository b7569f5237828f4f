"""The only importer of pynvml. Any call here may block for good, so only expendable processes
import this module: the probe's child, the holder and a trial's supervisor."""

import contextlib
import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pynvml

from gpuclaim.base.errors import DriverError
from gpuclaim.node.gpus import Gpu, GpuProcess, format_bus_id

_RESET = "reset it (nvidia-smi --gpu-reset) or reboot"
_DRIVER_FAULTS = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: "libnvidia-ml.so.1 is missing; install the NVIDIA driver",
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: "the NVIDIA driver is not loaded; try `modprobe nvidia`",
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "the NVIDIA library and kernel module differ in version; reboot, or reload the module"
    ),
    pynvml.NVML_ERROR_NO_PERMISSION: "access to /dev/nvidia* is denied; check the files' modes",
}
_GPU_FAULTS = {
    pynvml.NVML_ERROR_GPU_IS_LOST: f"it has fallen off the bus; {_RESET}",
    pynvml.NVML_ERROR_RESET_REQUIRED: f"the driver wants it reset; {_RESET}",
    pynvml.NVML_ERROR_NO_PERMISSION: "access to its device file is denied",
}
_NO_ANSWER = {
    pynvml.NVML_ERROR_NOT_SUPPORTED,
    pynvml.NVML_ERROR_NO_PERMISSION,
    pynvml.NVML_ERROR_FUNCTION_NOT_FOUND,
    pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH,
    pynvml.NVML_ERROR_INVALID_ARGUMENT,
    pynvml.NVML_ERROR_INSUFFICIENT_SIZE,
}


@contextlib.contextmanager
def started() -> Iterator[int]:
    """Starts NVML and gives the number of GPUs, sick ones included."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        fallback = f"NVML does not start ({error}); see what `nvidia-smi` says"
        raise DriverError(_DRIVER_FAULTS.get(error.value, fallback)) from None
    try:
        yield count
    finally:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def _ask(call: Callable[..., Any], *arguments: Any) -> Any:
    """The answer, or None where this GPU or this driver has none."""
    try:
        return call(*arguments)
    except pynvml.NVMLLibraryMismatchError:  # Not an NVMLError.
        return None
    except pynvml.NVMLError as error:
        if error.value in _NO_ANSWER:
            return None
        raise


def _processes(handle: Any, kind: str) -> tuple[GpuProcess, ...] | None:
    for version in ("v3", "v2"):
        call = getattr(pynvml, f"nvmlDeviceGet{kind}RunningProcesses_{version}", None)
        if call and (listed := _ask(call, handle)) is not None:
            return tuple(GpuProcess(entry.pid, entry.usedGpuMemory) for entry in listed)
    return None


def _graphics_memory(handle: Any) -> int | None:
    sizes = [process.memory for process in _processes(handle, "Graphics") or ()]
    return None if None in sizes else sum(size or 0 for size in sizes)


def _sickness(handle: Any) -> str | None:
    kind = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    if errors := _ask(pynvml.nvmlDeviceGetTotalEccErrors, handle, *kind):
        return f"it has uncorrected ECC errors ({errors}); {_RESET}"
    rows = _ask(pynvml.nvmlDeviceGetRemappedRows, handle)
    if rows and rows[3]:
        return "it failed to remap faulty memory; have it replaced"
    return None


def _add_modes(gpu: Gpu, handle: Any) -> Gpu:
    mig = _ask(pynvml.nvmlDeviceGetMigMode, handle)
    if mig and mig[0]:
        fault = "it is in MIG mode, which gpuclaim skips; to use it whole, `nvidia-smi -mig 0`"
        return gpu._replace(fault=fault, mig=True, cuda_may_skip=True)
    mode = _ask(pynvml.nvmlDeviceGetComputeMode, handle)
    if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
        return gpu._replace(
            fault="its compute mode is prohibited; `nvidia-smi -c DEFAULT` ends that"
        )
    return gpu._replace(exclusive=bool(mode), fault=_sickness(handle))


def _memory(handle: Any) -> Any:
    # Only version 2 keeps the driver's own reservation out of the memory in use.
    memory = _ask(pynvml.nvmlDeviceGetMemoryInfo, handle, pynvml.nvmlMemory_v2)
    return memory or _ask(pynvml.nvmlDeviceGetMemoryInfo, handle)


def _add_load(gpu: Gpu, handle: Any) -> Gpu:
    if memory := _memory(handle):
        gpu = gpu._replace(
            memory_total=memory.total, memory_used=memory.used, memory_free=memory.free
        )
    rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
    return gpu._replace(
        utilization=rates.gpu if rates else None,
        processes=_processes(handle, "Compute"),
        explained_memory=_graphics_memory(handle),
        display=bool(_ask(pynvml.nvmlDeviceGetDisplayActive, handle)),
    )


def _bus_id(pci: Any) -> str:
    return format_bus_id(pci.domain, pci.bus, pci.device)


def read_gpu(index: int) -> Gpu:
    """What NVML tells of its GPU `index`. A failure becomes the GPU's fault."""
    gpu = Gpu(index)
    try:
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        gpu = gpu._replace(
            uuid=pynvml.nvmlDeviceGetUUID(handle),
            bus_id=_bus_id(pynvml.nvmlDeviceGetPciInfo(handle)),
            model=_ask(pynvml.nvmlDeviceGetName, handle),
            minor=_ask(pynvml.nvmlDeviceGetMinorNumber, handle),
        )
        return _add_modes(_add_load(gpu, handle), handle)
    except pynvml.NVMLError as error:
        fault = _GPU_FAULTS.get(error.value, f"the driver fails on it ({error}); {_RESET}")
        return gpu._replace(fault=fault, cuda_may_skip=True)


class Load(NamedTuple):
    utilization: int | None = None
    memory_used: int | None = None
    millijoules: int | None = None


def read_load(index: int) -> Load:
    with contextlib.suppress(pynvml.NVMLError):
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        rates, memory = _ask(pynvml.nvmlDeviceGetUtilizationRates, handle), _memory(handle)
        energy = _ask(pynvml.nvmlDeviceGetTotalEnergyConsumption, handle)
        return Load(rates and rates.gpu, memory and memory.used, energy)
    return Load()


def read_processes(index: int) -> tuple[GpuProcess, ...]:
    """The compute processes alone, for those who ask often."""
    with contextlib.suppress(pynvml.NVMLError):
        return _processes(pynvml.nvmlDeviceGetHandleByIndex(index), "Compute") or ()
    return ()


def find_index(uuid: str, count: int) -> int | None:
    """NVML's own look-up by UUID can fail while any other GPU is lost."""
    for index in range(count):
        with contextlib.suppress(pynvml.NVMLError):
            if pynvml.nvmlDeviceGetUUID(pynvml.nvmlDeviceGetHandleByIndex(index)) == uuid:
                return index
    return None


def read_links(count: int) -> dict[str, dict[str, int]]:
    """Points for each two GPUs, by bus id: 100 for each NVLink, and 10 to 60 for the PCIe path."""
    handles, peers = {}, {}
    for index in range(count):
        with contextlib.suppress(pynvml.NVMLError):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            bus_id = _bus_id(pynvml.nvmlDeviceGetPciInfo(handle))
            peers[bus_id] = _nvlink_peers(handle)
            handles[bus_id] = handle
    points: dict[str, dict[str, int]] = {bus_id: {} for bus_id in handles}
    for one, other in itertools.combinations(handles, 2):
        distance = _ask(pynvml.nvmlDeviceGetTopologyCommonAncestor, handles[one], handles[other])
        # Links that end on the same switch join the two as well.
        common = peers[one] & peers[other]
        switched = sum(links for peer, links in common.items() if peer not in handles)
        pcie = 0 if distance is None else 60 - distance
        points[one][other] = points[other][one] = pcie + 100 * (peers[one][other] + switched)
    return points


def _nvlink_peers(handle: Any) -> Counter[str]:
    peers: Counter[str] = Counter()
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        if _ask(pynvml.nvmlDeviceGetNvLinkState, handle, link) and (
            pci := _ask(pynvml.nvmlDeviceGetNvLinkRemotePciInfo, handle, link)
        ):
            peers[_bus_id(pci)] += 1
    return peers
