"""Reads a user's table of points, and saves a result."""

import os
import stat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuclaim.base import files
from gpuclaim.base.errors import GpuClaimError, RequestError

_REMEDY = "save one array of numbers with numpy.save"


def open_points(path: str) -> NDArray[Any]:
    """Maps a .npy file as a table with one row for each point. A 1-D array is one column."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise RequestError(f"{path} is not a regular file")
        points: NDArray[Any] = np.lib.format.open_memmap(path, "r")
    except OSError as error:
        raise RequestError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError) as error:
        raise RequestError(f"{path} is not a whole .npy file ({error}); {_REMEDY}") from error
    if points.dtype.kind not in "biuf":
        raise RequestError(f"{path} holds dtype {points.dtype}, not real numbers")
    if points.ndim not in (1, 2):
        raise RequestError(f"{path} has shape {points.shape}: reshape it to (points, features)")
    if not points.size:
        raise RequestError(f"{path} holds no data: its shape is {points.shape}")
    return np.asarray(points[:, None] if points.ndim == 1 else points)


def check_destination(path: str, input_path: str) -> None:
    """Raises RequestError if the result could not be saved. Call it before the work."""
    folder = os.path.dirname(real := os.path.realpath(path))
    if path.endswith("/") or (os.path.exists(real) and not os.path.isfile(real)):
        raise RequestError(f"cannot write {path}: it is not a regular file")
    if os.path.exists(real) and os.path.samefile(real, input_path):
        raise RequestError(f"{path} is the input: name another file with --out")
    if not os.path.isdir(folder):
        raise RequestError(f"cannot write {path}: there is no folder {folder}")
    if not os.access(folder, os.W_OK | os.X_OK):
        raise RequestError(f"cannot write {path}: the folder {folder} is not writable")


def save(path: str, array: NDArray[Any]) -> None:
    """Replaces the file with the array. No suffix is added to the name."""
    try:
        with files.replacing(os.path.realpath(path), durably=True) as file:
            np.save(file, array)
    except OSError as error:
        raise GpuClaimError(f"cannot write {path}: {error.strerror or error}") from error
