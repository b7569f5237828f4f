"""Each back end makes a context on a CUDA device, and returns what must be kept alive."""

import importlib
from collections.abc import Callable

from gpuclaim.holders import cuda

Backend = Callable[[int], object]


def _pycuda(ordinal: int) -> object:
    import pycuda.driver

    pycuda.driver.init()
    # Unlike make_context, this pushes nothing. Exiting with a context pushed aborts the process.
    return pycuda.driver.Device(ordinal).retain_primary_context()


def _torch(ordinal: int) -> object:
    import torch

    return torch.zeros(1, device=f"cuda:{ordinal}")


def _cupy(ordinal: int) -> object:
    import cupy

    with cupy.cuda.Device(ordinal):
        return cupy.empty(1)


def _auto(ordinal: int) -> object:
    try:
        importlib.import_module("pycuda.driver")
    except ImportError:
        cuda.retain(ordinal)
        return None
    return _pycuda(ordinal)


BACKENDS: dict[str, Backend] = {
    "auto": _auto,
    "pycuda": _pycuda,
    "driver": cuda.retain,
    "torch": _torch,
    "cupy": _cupy,
}
