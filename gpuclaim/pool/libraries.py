"""Finds out whether CuPy has the CUDA libraries that the driver does not bring."""

import logging
from typing import Any

from gpuclaim.base.text import describe_exception, printable

NVRTC, CUBLAS = "NVRTC", "cuBLAS"
_CONSEQUENCES = {NVRTC: "kernels", CUBLAS: "matrix products"}
_LONGEST_CAUSE = 120


def missing(xp: Any) -> dict[str, str]:
    """Returns the error from each library that does not work on the current device, by name."""
    errors = {}
    try:
        xp.zeros(1) + 1.0  # CuPy compiles a kernel for this, or finds it in its cache.
    except (MemoryError, OSError, xp.cuda.runtime.CUDARuntimeError, xp.cuda.driver.CUDADriverError):
        pass  # The GPU or the disk is at fault, and the first real call will say so.
    except Exception as error:  # The type depends on what is missing, and on CuPy's version.
        errors[NVRTC] = describe_exception(error)
    try:
        getattr(xp.cuda, "cublas", None)  # This loads the library, and takes no GPU memory.
    except ImportError as error:
        errors[CUBLAS] = describe_exception(error)
    return errors


def warn_if_missing(xp: Any) -> None:
    """Logs one line if a library is missing. That is no error yet: the pool can still copy."""
    if not (errors := missing(xp)):
        return
    logging.getLogger("gpuclaim").warning(
        "gpuclaim: CuPy cannot use %s, so %s will fail; install gpuclaim's extra cupy-cuda12x or "
        "cupy-cuda13x, or a CUDA toolkit (%s)",
        " or ".join(errors),
        " and ".join(_CONSEQUENCES[name] for name in errors),
        printable(next(iter(errors.values()))[:_LONGEST_CAUSE]),
    )
