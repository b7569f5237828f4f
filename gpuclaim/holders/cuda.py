"""The few calls of the CUDA driver that a placeholder needs, through ctypes."""

import ctypes
import functools

from gpuclaim.base.errors import DriverError
from gpuclaim.node.gpus import format_bus_id, parse_bus_id

_LIBRARY = "libcuda.so.1"


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(_LIBRARY)
    except OSError as error:
        raise DriverError(f"cannot load the CUDA driver: {error}") from None


def _call(name: str, *arguments: object) -> None:
    if status := getattr(_driver(), name)(*arguments):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise DriverError(f"{name} failed: {(text.value or b'error').decode()} ({status})")


def _device(ordinal: int) -> ctypes.c_int:
    device = ctypes.c_int()
    _call("cuInit", 0)
    _call("cuDeviceGet", ctypes.byref(device), ordinal)
    return device


def check_bus_id(ordinal: int, intended: str) -> None:
    text = ctypes.create_string_buffer(32)
    _call("cuDeviceGetPCIBusId", text, len(text), _device(ordinal))
    reached = format_bus_id(*parse_bus_id(text.value.decode()))
    if reached != intended:
        raise DriverError(f"CUDA's device {ordinal} is at {reached}, not at {intended}")


def retain(ordinal: int) -> None:
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(ctypes.c_void_p()), _device(ordinal))


def reset(ordinal: int) -> None:
    """Destroys this process's primary context, whichever library made it."""
    _call("cuDevicePrimaryCtxReset_v2", _device(ordinal))
