"""The few calls of the CUDA driver that gpuclaim needs, through ctypes."""

import contextlib
import ctypes
import functools
import os
from collections.abc import Iterator
from uuid import UUID

from gpuclaim.base.errors import DriverError
from gpuclaim.node.gpus import Identity, format_bus_id, parse_bus_id

_LIBRARY = "libcuda.so.1"
_OUT_OF_MEMORY, _NOT_INITIALIZED, _NO_DEVICE, _INVALID_DEVICE = 2, 3, 100, 101
# Also a stub library, one that does not suit the driver, and a sandbox.
_CALLERS_FAULTS = (_NO_DEVICE, _INVALID_DEVICE, 34, 35, 803, 804, 304)
_COMPUTE_MODE = 20


class CudaError(DriverError):
    """A call of the CUDA driver has failed."""

    def __init__(self, cause: str, call: str, status: int) -> None:
        super().__init__(cause)
        self.may_be_callers_fault = status == _OUT_OF_MEMORY or (
            call in ("cuInit", "cuDeviceGet") and status in _CALLERS_FAULTS
        )
        """A sound GPU gives this error too, if it is full or out of the caller's reach."""


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(_LIBRARY)
    except OSError as error:
        raise DriverError(f"cannot load the CUDA driver: {error}") from None


def _call(name: str, *arguments: object) -> None:
    """Calls a function of the CUDA driver, and raises DriverError if it fails."""
    if not hasattr(_driver(), name):
        raise DriverError(f"the CUDA driver is too old to have {name}")
    if status := getattr(_driver(), name)(*arguments):
        if (name, status) == ("cuInit", _NOT_INITIALIZED):
            raise DriverError(
                "CUDA does not start; had it already started before this process forked?"
            )
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, ctypes.byref(text))
        raise CudaError(
            f"{name} failed: {(text.value or b'error').decode()} ({status})", name, status
        )


def _device(ordinal: int) -> ctypes.c_int:
    """Starts CUDA if need be, and returns its handle for device `ordinal`."""
    device = ctypes.c_int()
    _call("cuInit", 0)
    _call("cuDeviceGet", ctypes.byref(device), ordinal)
    return device


def count_if_started() -> int | None:
    """Returns how many GPUs CUDA sees, or None if it has not started in this process.

    Asking does not start it.
    """
    try:
        ctypes.CDLL(_LIBRARY, mode=os.RTLD_NOLOAD)
    except OSError:
        return None
    count = ctypes.c_int()
    return None if _driver().cuDeviceGetCount(ctypes.byref(count)) else count.value


def start() -> int:
    """Starts CUDA in this process, and returns how many GPUs it sees."""
    if _driver().cuInit(0) in (_NO_DEVICE, _INVALID_DEVICE):
        return 0
    _call("cuInit", 0)
    return count_if_started() or 0


def identify(ordinal: int) -> Identity:
    """Returns the UUID and the bus id of CUDA's device `ordinal`, as far as CUDA tells them."""
    device, uuid, bus_id = _device(ordinal), "", ""
    answer = ctypes.create_string_buffer(32)
    with contextlib.suppress(DriverError):
        _call("cuDeviceGetUuid_v2", answer, device)
        uuid = f"GPU-{UUID(bytes=answer.raw[:16])}"
    with contextlib.suppress(DriverError):
        _call("cuDeviceGetPCIBusId", answer, len(answer), device)
        bus_id = format_bus_id(*parse_bus_id(answer.value.decode()))
    return Identity(uuid, bus_id)


def check_identity(ordinal: int, intended: Identity) -> None:
    """Raises DriverError unless CUDA's device `ordinal` is the intended GPU."""
    reached = identify(ordinal)
    if reached.matches(intended):
        return
    if reached.bus_id and intended.bus_id and reached.bus_id != intended.bus_id:
        difference = f"at {reached.bus_id}, not at {intended.bus_id}"
    else:
        difference = f"{reached.uuid or 'unknown'}, not {intended.uuid}"
    raise DriverError(f"CUDA's device {ordinal} is {difference}")


def is_exclusive(ordinal: int) -> bool:
    """Returns whether the device's compute mode keeps a second process out."""
    mode = ctypes.c_int()
    _call("cuDeviceGetAttribute", ctypes.byref(mode), _COMPUTE_MODE, _device(ordinal))
    return bool(mode.value)


def retain(ordinal: int) -> None:
    """Takes a reference to the device's primary context, which creates it if need be."""
    _call("cuDevicePrimaryCtxRetain", ctypes.byref(ctypes.c_void_p()), _device(ordinal))


def release(ordinal: int) -> None:
    """Gives back a reference that `retain` took. The last one takes the context with it."""
    _call("cuDevicePrimaryCtxRelease_v2", _device(ordinal))


def reset(ordinal: int) -> None:
    """Destroys this process's primary context, whichever library made it."""
    _call("cuDevicePrimaryCtxReset_v2", _device(ordinal))


@contextlib.contextmanager
def keeping_current_context() -> Iterator[None]:
    """Pops a context that the block has pushed, and left current in this thread."""
    before = _current_context()
    yield
    if _current_context() not in (before, None):
        _call("cuCtxPopCurrent_v2", ctypes.byref(ctypes.c_void_p()))


def _current_context() -> int | None:
    context = ctypes.c_void_p()
    _call("cuCtxGetCurrent", ctypes.byref(context))
    return context.value
