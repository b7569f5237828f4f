"""Judges a GPU's modes and health.

A fault keeps the GPU from jobs, because NVIDIA's documentation says that work on it would fail.
A warning is only shown.
"""

import ctypes
from typing import Any

import pynvml

from gpuclaim.base.errors import Problem
from gpuclaim.node.gpus import ECC_ERRORS, NO_FABRIC, PROHIBITED, RESET, Gpu
from gpuclaim.node.nvml.calls import Reader, ask

_RESET_WHEN_IDLE = "reset it when it is idle (nvidia-smi --gpu-reset)"
# NVML_FI_DEV_GET_GPU_RECOVERY_ACTION, and what its values ask for. Older pynvml names neither.
_RECOVERY_FIELD = 230
_WANTS_REBOOT = Problem("the driver wants the node rebooted", "reboot it")
_RECOVERY_ACTIONS = {
    1: Problem("the driver wants it reset", RESET),
    2: _WANTS_REBOOT,
    3: Problem("the driver wants its peer-to-peer traffic stopped", "let the node's jobs end"),
    4: Problem("the driver wants it drained and reset", _RESET_WHEN_IDLE),
    5: Problem("the driver wants its IMEX domain recovered", "check nvidia-imex"),
    6: Problem("the driver wants its PCIe bus reset", "reboot"),
    7: _WANTS_REBOOT,
}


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
    errors, fault = errors_and_fault(reader)
    faults = [fault, *(check(reader) for check in (_remapped_rows, _retired_pages, _fabric))]
    return gpu._replace(ecc_errors=errors, fault=gpu.fault or next(filter(None, faults), None))


def add_instance_health(gpu: Gpu, reader: Reader) -> Gpu:
    """Returns a MIG instance with its mode and any fault. It tells only of some ECC errors."""
    gpu = _add_compute_mode(gpu, reader)
    errors, fault = errors_and_fault(reader)
    return gpu._replace(ecc_errors=errors, fault=gpu.fault or fault)


def _add_compute_mode(gpu: Gpu, reader: Reader) -> Gpu:
    mode = ask(pynvml.nvmlDeviceGetComputeMode, reader.handle)
    if mode == pynvml.NVML_COMPUTEMODE_PROHIBITED:
        return gpu._replace(fault=PROHIBITED)
    return gpu._replace(exclusive=bool(mode))


def errors_and_fault(reader: Reader) -> tuple[int | None, Problem | None]:
    """Returns the uncorrected ECC errors since the last reset, and any need for another reset.

    The driver's recovery action decides. Where there is none to read, any such error is a fault.
    """
    kind = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    errors = ask(pynvml.nvmlDeviceGetTotalEccErrors, reader.handle, *kind)
    action = reader.read("recovery action", _recovery_action)
    wanted = None
    if action:
        unknown = Problem(f"the driver wants recovery action {action}", "see `nvidia-smi -q`")
        wanted = _RECOVERY_ACTIONS.get(action, unknown)
    if errors and action == 0:
        reader.warnings.append(contained(errors))
    elif errors:
        return errors, Problem(f"{ECC_ERRORS} ({errors})", wanted.remedy if wanted else RESET)
    return errors, wanted


def contained(errors: int) -> Problem:
    return Problem(f"{ECC_ERRORS} ({errors}), which the driver has contained", _RESET_WHEN_IDLE)


def _recovery_action(handle: Any) -> int | None:
    """Drivers have it from 565 on, for whole GPUs. pynvml does not check a field's own status."""
    (field,) = pynvml.nvmlDeviceGetFieldValues(handle, [_RECOVERY_FIELD])
    return int(field.value.uiVal) if field.nvmlReturn == pynvml.NVML_SUCCESS else None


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
