"""Judges a GPU's modes and health.

A fault keeps the GPU from jobs, because NVIDIA's documentation says that work on it would fail.
A warning is only shown.
"""

import ctypes
from typing import Any

import pynvml

from gpuclaim.base.errors import Problem
from gpuclaim.node.gpus import NO_FABRIC, Gpu
from gpuclaim.node.nvml.calls import RESET, Reader, ask

_RESET_WHEN_IDLE = "reset it when it is idle (nvidia-smi --gpu-reset)"


class _FabricInfo(ctypes.Structure):
    """nvmlGpuFabricInfo_t. Older versions of pynvml lay it out wrongly, and so read only zeros."""

    _fields_ = (
        ("cluster_uuid", ctypes.c_ubyte * 16),
        ("status", ctypes.c_int),
        ("clique_id", ctypes.c_uint),
        ("state", ctypes.c_ubyte),
    )


def add_health(gpu: Gpu, reader: Reader) -> Gpu:
    """Returns the GPU with its modes and any fault. Warnings go to the reader."""
    in_mig, mig_after_reset = ask(pynvml.nvmlDeviceGetMigMode, reader.handle) or (0, 0)
    if in_mig != mig_after_reset:
        change = "enter" if mig_after_reset else "leave"
        reader.warnings.append(
            Problem(
                f"it will {change} MIG mode at its next reset",
                f"`nvidia-smi -mig {in_mig}` cancels that",
            )
        )
    gpu = gpu._replace(mig=bool(in_mig), cuda_may_skip=bool(in_mig))
    if not in_mig:  # Otherwise each instance has a mode of its own.
        gpu = _add_compute_mode(gpu, reader)
    faults = [check(reader) for check in (_ecc, _remapped_rows, _retired_pages, _fabric)]
    return gpu._replace(fault=gpu.fault or next(filter(None, faults), None))


def add_instance_health(gpu: Gpu, reader: Reader) -> Gpu:
    """Returns a MIG instance with its mode and any fault. It tells only of some ECC errors."""
    gpu = _add_compute_mode(gpu, reader)
    return gpu._replace(fault=gpu.fault or _ecc(reader))


def _add_compute_mode(gpu: Gpu, reader: Reader) -> Gpu:
    mode = ask(pynvml.nvmlDeviceGetComputeMode, reader.handle)
    if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
        return gpu._replace(
            fault=Problem("its compute mode is prohibited", "`nvidia-smi -c DEFAULT` ends that")
        )
    return gpu._replace(exclusive=bool(mode))


def _ecc(reader: Reader) -> Problem | None:
    """Returns a fault if the GPU has had uncorrected ECC errors since its last reset."""
    kind = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    if errors := ask(pynvml.nvmlDeviceGetTotalEccErrors, reader.handle, *kind):
        return Problem(f"it has uncorrected ECC errors ({errors})", RESET)
    return None


def _remapped_rows(reader: Reader) -> Problem | None:
    """Returns a fault if a row of memory failed to remap, and warns if one is waiting to."""
    _, _, pending, failed = ask(pynvml.nvmlDeviceGetRemappedRows, reader.handle) or (0, 0, 0, 0)
    if failed:
        return Problem("it failed to remap faulty memory", "have it replaced")
    if pending:
        reader.warnings.append(
            Problem("a row of its memory is waiting to be remapped", _RESET_WHEN_IDLE)
        )
    return None


def _retired_pages(reader: Reader) -> Problem | None:
    """Returns a fault if a page awaits retirement and the GPU has had a double-bit error.

    The driver then makes no context until the page has been retired. Pages are also retired as a
    precaution, after errors that were corrected, and that is only a warning.
    """
    if not reader.read("page retirement", pynvml.nvmlDeviceGetRetiredPagesPendingStatus):
        return None
    pending = "a page of its memory is waiting to be retired"
    cause = pynvml.NVML_PAGE_RETIREMENT_CAUSE_DOUBLE_BIT_ECC_ERROR
    if reader.read("retired pages", pynvml.nvmlDeviceGetRetiredPages, cause):
        return Problem(f"{pending}, and it has had a double-bit error", RESET)
    reader.warnings.append(Problem(pending, _RESET_WHEN_IDLE))
    return None


def _fabric(reader: Reader) -> Problem | None:
    """Returns a fault if the NVLink fabric has not started, and warns if joining it failed.

    On an NVSwitch board, CUDA does not start until the GPU has tried to join the fabric.
    """
    if not (fabric := reader.read("NVLink fabric state", _fabric_info)):
        return None
    if fabric.state in (
        pynvml.NVML_GPU_FABRIC_STATE_NOT_STARTED,
        pynvml.NVML_GPU_FABRIC_STATE_IN_PROGRESS,
    ):
        return NO_FABRIC
    if fabric.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and fabric.status:
        reader.warnings.append(
            Problem(
                "it failed to join the NVLink fabric, so it cannot use NVLink",
                "see /var/log/fabricmanager.log",
            )
        )
    return None


def _fabric_info(handle: Any) -> _FabricInfo:
    info = _FabricInfo()
    pynvml.nvmlDeviceGetGpuFabricInfo(handle, ctypes.byref(info))
    return info
