"""Reads a user's table of points, and saves a result."""

import os
import secrets
import stat
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpuclaim.base import files
from gpuclaim.base.errors import GpuClaimError, RequestError

_REMEDY = "save one array of numbers with numpy.save"


def open_points(path: str) -> NDArray[Any]:
    """One row for each point, mapped rather than read. A 1-D array is one column."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise RequestError(f"{path} is not a regular file")
        with open(path, "rb") as file:
            _check_format(path, file.read(1024))
        points: NDArray[Any] = np.load(path, mmap_mode="r", allow_pickle=False)
    except OSError as error:
        raise RequestError(f"cannot read {path}: {error.strerror or error}") from error
    except (ValueError, EOFError) as error:
        raise RequestError(f"{path} is cut short or damaged: {error}") from error
    if points.dtype.kind not in "biuf":
        raise RequestError(f"{path} holds dtype {points.dtype}, not real numbers")
    if points.ndim not in (1, 2):
        raise RequestError(f"{path} has shape {points.shape}: reshape it to (points, features)")
    if not points.size:
        raise RequestError(f"{path} holds no data: its shape is {points.shape}")
    return np.asarray(points[:, None] if points.ndim == 1 else points)


def _check_format(path: str, start: bytes) -> None:
    if not start:
        raise RequestError(f"{path} is empty")
    if start.startswith(b"PK"):
        raise RequestError(f"{path} is an archive, such as .npz: {_REMEDY}")
    if start.startswith(b"\x80"):
        raise RequestError(f"{path} is a pickle, which is unsafe to load: {_REMEDY}")
    if not start.startswith(b"\x93NUMPY"):
        raise RequestError(f"{path} is not a .npy file: {_REMEDY}")
    if b"'|O'" in start.partition(b"}")[0]:
        raise RequestError(f"{path} holds pickled objects, which are unsafe to load: {_REMEDY}")


def check_destination(path: str, input_path: str) -> None:
    """Finds out before the work, not after it, that the result has nowhere to go."""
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
    """Readers see the old file or the whole new one. No suffix is added to the name."""
    real = os.path.realpath(path)
    # Jobs on several hosts may share the folder, so a process id is not unique enough.
    draft = os.path.join(os.path.dirname(real), f".{secrets.token_hex(8)}.draft")
    try:
        with open(draft, "xb") as file:
            np.save(file, array)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, real)
    except OSError as error:
        raise GpuClaimError(f"cannot write {path}: {error.strerror or error}") from error
    finally:
        files.remove(draft)
