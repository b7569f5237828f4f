"""The files in /dev through which a process opens a GPU."""

import contextlib
import errno
import os
import re
from collections.abc import Sequence

from gpuclaim.base import files
from gpuclaim.node.gpus import Gpu

_NVIDIA_VENDOR = "0x10de"
# The driver makes a GPU's file on first use, perhaps while a job runs, and with these numbers.
_MAJOR, _MOST_GPUS = 195, 32


def path_of(minor: int) -> str:
    return f"/dev/nvidia{minor}"


def of_other_gpus(own: Sequence[Gpu]) -> list[str]:
    """Returns the files of every NVIDIA GPU but these. It needs no driver, so sick GPUs count."""
    minors, bus_ids = {gpu.minor for gpu in own}, {gpu.bus_id for gpu in own}
    return [
        *(path_of(minor) for minor in _minors() if minor not in minors),
        *(path for path, bus_id in _graphics_files().items() if bus_id not in bus_ids),
    ]


def numbers_of_later_files(own: Sequence[Gpu]) -> set[int]:
    """Returns the device numbers that the driver would give to any other GPU's file."""
    minors = set(range(_MOST_GPUS)) - {gpu.minor for gpu in own}
    return {os.makedev(_MAJOR, minor) for minor in minors}


def is_denied(path: str) -> bool:
    """Whether a cgroup keeps this process from opening the file. If not, the GPU may wake."""
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        return error.errno == errno.EPERM  # A file's own mode gives EACCES.
    return False


def some_are_denied() -> bool:
    """Whether a cgroup hides any GPU from this process. It wakes none."""
    paths = map(path_of, _minors())
    return any(not os.access(path, os.R_OK) and is_denied(path) for path in paths)


def _minors() -> list[int]:
    names = (re.fullmatch(r"nvidia([0-9]+)", name) for name in os.listdir("/dev"))
    return sorted(int(name[1]) for name in names if name)


def _graphics_files() -> dict[str, str]:
    """Returns the files in /dev/dri that belong to NVIDIA GPUs, each with its GPU's bus id."""
    found = {}
    for name in sorted(files.list_folder("/dev/dri")):
        card = f"/sys/class/drm/{name}/device"
        with contextlib.suppress(OSError):
            if files.read_text(f"{card}/vendor").strip() == _NVIDIA_VENDOR:
                found[f"/dev/dri/{name}"] = os.path.basename(os.readlink(card)).upper()
    return found
