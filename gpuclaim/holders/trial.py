"""Tries a back end for the doctor, in a process of its own. A failure is its traceback."""

import importlib
import os
import sys
from collections.abc import Callable

from gpuclaim.holders.backends import BACKENDS
from gpuclaim.node import cuda

# Each of these starts CUDA through its back end, and makes no context.
_START: dict[str, Callable[[], object]] = {
    "driver": cuda.start,
    "pycuda": lambda: importlib.import_module("pycuda.driver").init(),
    "torch": lambda: importlib.import_module("torch").cuda.init(),
    "cupy": lambda: importlib.import_module("cupy").cuda.runtime.getDeviceCount(),
}


def main(backend: str) -> None:
    """Makes a context on the GPU in CUDA_VISIBLE_DEVICES or, if that is unset, starts CUDA."""
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        BACKENDS[backend](0)
    else:
        _START[backend]()


if __name__ == "__main__":
    main(sys.argv[1])
