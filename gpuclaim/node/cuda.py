"""The few calls of the CUDA driver that gpuclaim needs, through ctypes.

Run as a program, it prints the bus id of each GPU that CUDA sees.
"""

import ctypes
import functools
import os
import sys

from gpuclaim.base.errors import DriverError
from gpuclaim.node.gpus import format_bus_id, parse_bus_id

_LIBRARY = "libcuda.so.1"
_NOT_INITIALIZED, _NO_DEVICE, _INVALID_DEVICE = 3, 100, 101


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(_LIBRARY)
    except OSError as error:
        raise DriverError(f"cannot load the CUDA driver: {error}") from None


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        if (name, status) == ("cuInit", _NOT_INITIALIZED):
            raise DriverError(
                "CUDA does not start; had it already started before this process forked?"
            )
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise DriverError(f"{name} failed: {(text.value or b'error').decode()} ({status})")


def _device(ordinal: int) -> ctypes.c_int:
    device = ctypes.c_int()
    _call("cuInit", 0)
    _call("cuDeviceGet", ctypes.byref(device), ordinal)
    return device


def count_if_started() -> int | None:
    """How many GPUs CUDA sees, or None if it has not started here. It does not start it."""
    try:
        ctypes.CDLL(_LIBRARY, mode=os.RTLD_NOLOAD)
    except OSError:
        return None
    count = ctypes.c_int()
    return None if _driver().cuDeviceGetCount(ctypes.byref(count)) else count.value


def _bus_id(ordinal: int) -> str:
    text = ctypes.create_string_buffer(32)
    _call("cuDeviceGetPCIBusId", text, len(text), _device(ordinal))
    return format_bus_id(*parse_bus_id(text.value.decode()))


def check_bus_id(ordinal: int, intended: str) -> None:
    reached = _bus_id(ordinal)
    if reached != intended:
        raise DriverError(f"CUDA's device {ordinal} is at {reached}, not at {intended}")


def retain(ordinal: int) -> None:
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(ctypes.c_void_p()), _device(ordinal))


def release(ordinal: int) -> None:
    _call("cuDevicePrimaryCtxRelease_v2", _device(ordinal))


def reset(ordinal: int) -> None:
    """Destroys this process's primary context, whichever library made it."""
    _call("cuDevicePrimaryCtxReset_v2", _device(ordinal))


if __name__ == "__main__":
    try:
        if _driver().cuInit(0) not in (_NO_DEVICE, _INVALID_DEVICE):
            _call("cuInit", 0)
            print(*map(_bus_id, range(count_if_started() or 0)))
    except DriverError as error:
        sys.exit(str(error))
