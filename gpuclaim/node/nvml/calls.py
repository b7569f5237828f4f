"""Starts NVML, and tells a missing answer from a failure."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import pynvml

from gpuclaim.base.errors import DriverError, Problem
from gpuclaim.base.text import describe_exception
from gpuclaim.node.gpus import DENIED, LOST, NO_LIBRARY, NO_MODULE, RESET, UNREADABLE

_DRIVER_FAULTS = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: NO_LIBRARY,
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED: NO_MODULE,
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        Problem(
            "the NVIDIA library and kernel module differ in version", "reboot, or reload the module"
        )
    ),
    pynvml.NVML_ERROR_NO_PERMISSION: Problem(
        "access to /dev/nvidia* is denied", "check the files' modes"
    ),
}
_GPU_FAULTS = {
    pynvml.NVML_ERROR_GPU_IS_LOST: LOST,
    pynvml.NVML_ERROR_RESET_REQUIRED: Problem("the driver wants it reset", RESET),
    pynvml.NVML_ERROR_NO_PERMISSION: DENIED,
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
    """Runs NVML for the length of the block, and yields the number of GPUs, healthy or not."""
    try:
        pynvml.nvmlInit()
        count = pynvml.nvmlDeviceGetCount()
    except pynvml.NVMLError as error:
        fallback = Problem(f"NVML does not start ({error})", "see what `nvidia-smi` says")
        raise DriverError(*_DRIVER_FAULTS.get(error.value, fallback)) from None
    try:
        yield count
    finally:
        with contextlib.suppress(pynvml.NVMLError):
            pynvml.nvmlShutdown()


def driver_version() -> str | None:
    version: str | None = ask(pynvml.nvmlSystemGetDriverVersion)
    return version


def ask(call: Callable[..., Any], *arguments: Any) -> Any:
    """Returns the answer of an NVML call, or None where this GPU or this driver has none."""
    try:
        return call(*arguments)
    except pynvml.NVMLLibraryMismatchError:  # Not an NVMLError.
        return None
    except pynvml.NVMLError as error:
        if error.value in _NO_ANSWER:
            return None
        raise


def describe_fault(error: Exception) -> Problem:
    """Says what an error means for the GPU that was being read, and what to do about it."""
    if isinstance(error, pynvml.NVMLError):
        return _GPU_FAULTS.get(error.value, Problem(f"the driver fails on it ({error})", RESET))
    return Problem(
        f"{UNREADABLE} ({describe_exception(error)})",
        "upgrade nvidia-ml-py, or report this with `gpuclaim doctor --hardware --json`",
    )


class Reader:
    """Reads one GPU's figures, and collects a warning for each one that fails."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.warnings: list[Problem] = []

    def read(self, figure: str, call: Callable[..., Any], *arguments: Any) -> Any:
        """Returns `call(handle, *arguments)`, or None if that figure is unsupported or fails.

        It raises only if the error shows that the whole GPU is out of order.
        """
        try:
            return ask(call, self.handle, *arguments)
        except Exception as error:
            if isinstance(error, pynvml.NVMLError) and error.value in _GPU_FAULTS:
                raise
            self.warnings.append(
                Problem(f"its {figure} cannot be read ({describe_exception(error)})")
            )
            return None
