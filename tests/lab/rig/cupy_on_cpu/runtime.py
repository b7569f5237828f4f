"""CUDA's runtime, on the simulated driver: devices, memory, streams and events."""

import ctypes
import itertools
import os
import threading
from ctypes import byref, c_int, c_size_t, c_void_p

from cupy_backends.cuda.api import runtime

from .replacing import replace

_COMPUTE_CAPABILITY_MAJOR = 75  # The attribute's number.
_NEVER_WRITTEN = 0xA5
_MOST_PEERS, _TOO_MANY_PEERS = 8, 711
_PEER_ACCESS = os.environ.get("LAB_PEER_ACCESS", "1")

_cuda, _libc = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL(None)
_libc.malloc.restype = c_void_p
_thread, _contexts, _making_context = threading.local(), {}, threading.Lock()
_handles, _device_of = itertools.count(64, 64), {}
_blocks, _peers = {}, set()


def _call(name, *arguments):
    # The runtime and the driver number their errors alike.
    if status := getattr(_cuda, name)(*arguments):
        raise runtime.CUDARuntimeError(status)


# Devices


def _count_devices():
    count = c_int()
    _call("cuInit", 0)
    _call("cuDeviceGetCount", byref(count))
    return count.value


def _current_device():
    return getattr(_thread, "device", 0)


def _use_context():
    """Makes the current device's primary context current, as the runtime does at its first use."""
    device = _current_device()
    with _making_context:
        if device not in _contexts:
            context = c_void_p()
            _call("cuInit", 0)
            _call("cuDevicePrimaryCtxRetain", byref(context), device)
            _contexts[device] = context
    _call("cuCtxSetCurrent", _contexts[device])


def _set_device(device):
    _thread.device = device
    _use_context()


def _bus_id(device):
    text = ctypes.create_string_buffer(32)
    _call("cuInit", 0)
    _call("cuDeviceGetPCIBusId", text, len(text), device)
    return text.value.decode()


def _enable_peer_access(peer):
    pair = frozenset([_current_device(), peer])
    for device in pair:
        if sum(device in other for other in _peers - {pair}) >= _MOST_PEERS:
            raise runtime.CUDARuntimeError(_TOO_MANY_PEERS)
    _peers.add(pair)


# Memory


def _allocate(size):
    address = c_size_t()
    _use_context()
    _call("cuMemAlloc_v2", byref(address), c_size_t(size))
    ctypes.memset(address.value, _NEVER_WRITTEN, size)
    _blocks[address.value] = size, _current_device()
    return address.value


def _free(address):
    _use_context()
    if address:
        del _blocks[address]
        _call("cuMemFree_v2", c_size_t(address))


def _memory_info():
    free, total = c_size_t(), c_size_t()
    _use_context()
    _call("cuMemGetInfo_v2", byref(free), byref(total))
    return free.value, total.value


def _holder_of(address):
    blocks = list(_blocks.items())
    return next((device for start, (size, device) in blocks if 0 <= address - start < size), None)


def _copy(target, source, size, *_):
    if _PEER_ACCESS != "lossy" or frozenset(map(_holder_of, (target, source))) not in _peers:
        ctypes.memmove(target, source, size)


def _copy_between_devices(target, _target_device, source, _source_device, size, *_):
    _copy(target, source, size)


def _fill(target, value, size, *_):
    ctypes.memset(target, value, size)


# Streams and events


def new_handle(*_):
    """Returns a new stream, event or cuBLAS handle, which belongs to the current device."""
    handle = next(_handles)
    _device_of[handle] = _current_device()
    return handle


def check_stream(stream, device=None):
    """CUDA refuses a launch or an event on another device's stream."""
    device = _current_device() if device is None else device
    owner = _device_of.get(stream, _current_device())  # The default streams follow the device.
    if owner != device:
        raise RuntimeError(f"work for device {device} was put on a stream of device {owner}")


def _nothing(*_):
    return None


def _zero(*_):
    return 0


_REPLACEMENTS = {
    "getDeviceCount": _count_devices,
    "getDevice": _current_device,
    "setDevice": _set_device,
    "_ensure_context": _use_context,
    "deviceGetPCIBusId": _bus_id,
    "getDeviceProperties": lambda device: {"name": b"Simulated"},
    "deviceGetAttribute": lambda number, _: 8 if number == _COMPUTE_CAPABILITY_MAJOR else 0,
    "deviceCanAccessPeer": lambda *_: int(_PEER_ACCESS != "0"),
    "deviceEnablePeerAccess": _enable_peer_access,
    "_deviceEnsurePeerAccess": _enable_peer_access,
    "deviceSynchronize": _nothing,
    "malloc": _allocate,
    "free": _free,
    "memGetInfo": _memory_info,
    "hostAlloc": lambda size, _flags: _libc.malloc(c_size_t(size)),
    "freeHost": lambda address: _libc.free(c_size_t(address)),
    # To CuPy's question whether host memory is pinned, these say no.
    "pointerGetMemoryType": _zero,
    "pointerGetAttributes": lambda address: runtime.PointerAttributes(-1, 0, 0, 0),
    "memcpy": _copy,
    "memcpyAsync": _copy,
    "memcpyPeer": _copy_between_devices,
    "memcpyPeerAsync": _copy_between_devices,
    "memset": _fill,
    "memsetAsync": _fill,
    "streamCreate": new_handle,
    "streamCreateWithFlags": new_handle,
    "streamCreateWithPriority": new_handle,
    "streamIsCapturing": _zero,
    "streamQuery": _zero,
    "streamSynchronize": _nothing,
    "streamWaitEvent": _nothing,
    "streamDestroy": _nothing,
    "eventCreate": new_handle,
    "eventCreateWithFlags": new_handle,
    "eventRecord": lambda event, stream: check_stream(stream, _device_of[event]),
    "eventQuery": _zero,
    "eventSynchronize": _nothing,
    "eventDestroy": _nothing,
}


def install():
    for name, function in _REPLACEMENTS.items():
        if name in runtime.__pyx_capi__:  # The wide tier's older CuPy lacks one.
            replace(runtime, name, function)
