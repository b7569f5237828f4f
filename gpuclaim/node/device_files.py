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
# A MIG instance also needs two of these files, which are likewise made on first use.
# The table gives the number in each one's name.
_CAPABILITY, _CAPABILITY_TABLE = (
    "/dev/nvidia-caps/nvidia-cap",
    "/proc/driver/nvidia-caps/mig-minors",
)


def has_nvidia_files() -> bool:
    """Whether the node may have NVIDIA GPUs. This does not ask the driver."""
    return any(name.startswith("nvidia") for name in os.listdir("/dev"))


def path_of(minor: int) -> str:
    return f"/dev/nvidia{minor}"


def of_instance(minor: int | None, gpu_instance: int, compute_instance: int) -> list[str]:
    """Returns the files that a MIG instance needs besides its GPU's, as far as they are known."""
    table = _capabilities(minor)
    names = (f"gi{gpu_instance}", f"gi{gpu_instance}/ci{compute_instance}")
    return [f"{_CAPABILITY}{table[name]}" for name in names if name in table]


def of_own_instances(own: Sequence[Gpu]) -> list[str]:
    return [path for gpu in own if gpu.instance for path in gpu.instance.files]


def of_other_gpus(own: Sequence[Gpu]) -> list[str]:
    """Returns the files of every NVIDIA GPU and instance but these.

    It needs no driver, so unhealthy GPUs count.
    """
    minors, bus_ids = {gpu.minor for gpu in own}, {gpu.bus_id for gpu in own}
    siblings = (f"{_CAPABILITY}{number}" for number in _sibling_capabilities(own))
    return [
        *(path_of(minor) for minor in _minors() if minor not in minors),
        *(path for path, bus_id in _graphics_files().items() if bus_id not in bus_ids),
        *filter(os.path.exists, siblings),
    ]


def numbers_of_later_files(own: Sequence[Gpu]) -> set[int]:
    """Returns the device numbers that the driver would give to any other GPU or instance."""
    minors = set(range(_MOST_GPUS)) - {gpu.minor for gpu in own}
    numbers = {os.makedev(_MAJOR, minor) for minor in minors}
    if (siblings := _sibling_capabilities(own)) and (major := capability_major()):
        numbers.update(os.makedev(major, minor) for minor in siblings)
    return numbers


def capability_major() -> int | None:
    """Returns the major number of instances' files. It differs from one boot to the next."""
    found = re.search(r"(?m)^ *(\d+) nvidia-caps$", files.read_text("/proc/devices"))
    return int(found[1]) if found else None


def is_denied(path: str) -> bool:
    """Whether a cgroup keeps this process from opening the file. If not, the GPU may wake."""
    try:
        os.close(os.open(path, os.O_RDONLY | os.O_NONBLOCK))
    except OSError as error:
        return error.errno == errno.EPERM  # A file's own mode gives EACCES.
    return False


def some_are_denied() -> bool:
    """Whether a cgroup hides any GPU or instance from this process. It wakes none."""
    folder = os.path.dirname(_CAPABILITY)
    paths = [*map(path_of, _minors()), *(f"{folder}/{name}" for name in files.list_folder(folder))]
    return any(not os.access(path, os.R_OK) and is_denied(path) for path in paths)


def _minors() -> list[int]:
    names = (re.fullmatch(r"nvidia([0-9]+)", name) for name in os.listdir("/dev"))
    return sorted(int(name[1]) for name in names if name)


def _capabilities(minor: int | None) -> dict[str, int]:
    """Returns the number of each file that the GPU's instances can have, by a name like gi1/ci0."""
    with contextlib.suppress(FileNotFoundError):
        rows = re.findall(
            rf"(?m)^gpu{minor}/(\S+)/access (\d+)", files.read_text(_CAPABILITY_TABLE)
        )
        return {name: int(number) for name, number in rows}
    return {}


def _sibling_capabilities(own: Sequence[Gpu]) -> list[int]:
    """Returns the numbers of the files of all other instances on the same GPUs."""
    kept, split = of_own_instances(own), {gpu.minor for gpu in own if gpu.instance}
    numbers = (number for minor in split for number in _capabilities(minor).values())
    return [number for number in numbers if f"{_CAPABILITY}{number}" not in kept]


def _graphics_files() -> dict[str, str]:
    """Returns the files in /dev/dri that belong to NVIDIA GPUs, each with its GPU's bus id."""
    found = {}
    for name in sorted(files.list_folder("/dev/dri")):
        card = f"/sys/class/drm/{name}/device"
        with contextlib.suppress(OSError):
            if files.read_text(f"{card}/vendor").strip() == _NVIDIA_VENDOR:
                found[f"/dev/dri/{name}"] = os.path.basename(os.readlink(card)).upper()
    return found
