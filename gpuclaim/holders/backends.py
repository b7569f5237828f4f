"""Each back end makes a context on a CUDA device. The doctor runs this module to try one."""

import contextlib
import functools
import importlib
import os
import sys
from collections.abc import Callable
from typing import NamedTuple

from gpuclaim.node import cuda


class Context(NamedTuple):
    """A CUDA context that a back end has made, and the way to give it up."""

    handle: object
    """It must be kept alive."""
    release: Callable[[], object] = lambda: None
    """The frameworks keep their contexts until the process ends."""


def _driver(ordinal: int) -> Context:
    """Makes a context with the CUDA driver alone."""
    cuda.retain(ordinal)
    return Context(None, functools.partial(cuda.release, ordinal))


def _pycuda(ordinal: int) -> Context:
    import pycuda.driver

    pycuda.driver.init()
    # Unlike make_context, this pushes nothing. Exiting with a context pushed aborts the process.
    context = pycuda.driver.Device(ordinal).retain_primary_context()

    def release() -> None:
        # pycuda pushes the context to detach it, and does not pop a primary one afterwards.
        with cuda.keeping_current_context():
            context.detach()

    return Context(context, release)


def _torch(ordinal: int) -> Context:
    import torch

    return Context(torch.zeros(1, device=f"cuda:{ordinal}"))


def _cupy(ordinal: int) -> Context:
    import cupy

    with cupy.cuda.Device(ordinal):
        return Context(cupy.empty(1))


def _tensorflow(ordinal: int) -> Context:
    import tensorflow

    # Otherwise TensorFlow takes nearly all the memory of every GPU that it sees.
    for device in tensorflow.config.list_physical_devices("GPU"):
        # It refuses if it has started, or if the user has set a limit.
        with contextlib.suppress(RuntimeError, ValueError):
            tensorflow.config.experimental.set_memory_growth(device, True)
    with tensorflow.device(f"/GPU:{ordinal}"):
        tensor = tensorflow.identity(tensorflow.ones(1))
    # TensorFlow falls back on the CPU without a word.
    if not tensor.device.endswith(f"GPU:{ordinal}"):
        raise RuntimeError("this TensorFlow sees no such GPU")
    return Context(tensor)


def automatic() -> str:
    """Returns the back end that "auto" stands for: pycuda, if that can be imported."""
    try:
        importlib.import_module("pycuda.driver")
    except ImportError:
        return "driver"
    return "pycuda"


BACKENDS: dict[str, Callable[[int], Context]] = {
    "auto": lambda ordinal: BACKENDS[automatic()](ordinal),
    "pycuda": _pycuda,
    "driver": _driver,
    "torch": _torch,
    "cupy": _cupy,
    "tensorflow": _tensorflow,
}


# Each of these starts CUDA through its back end, and makes no context.
_START: dict[str, Callable[[], object]] = {
    "driver": cuda.start,
    "pycuda": lambda: importlib.import_module("pycuda.driver").init(),
    "torch": lambda: importlib.import_module("torch").cuda.init(),
    "cupy": lambda: importlib.import_module("cupy").cuda.runtime.getDeviceCount(),
}


def try_out(backend: str) -> None:
    """Makes a context on the GPU in CUDA_VISIBLE_DEVICES or, if that is unset, starts CUDA."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        BACKENDS[backend](0)
    else:
        _START[backend]()


if __name__ == "__main__":
    try_out(sys.argv[1])
