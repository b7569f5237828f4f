"""Processes that keep a CUDA context without working on the GPU, such as a desktop's daemons."""

from collections.abc import Collection, Iterable

from gpuclaim.base.units import MIB
from gpuclaim.node.gpus import GpuProcess

# A remote-desktop daemon takes up to about 500 MiB, most of it for the bare context.
_MOST_DESKTOP_MEMORY = 640 * MIB
# The kernel cuts a process's name to this many bytes.
_NAME_LENGTH = 15


def among(processes: Iterable[GpuProcess], ignored_names: Collection[str]) -> list[GpuProcess]:
    """Returns the bystanders: small processes that also draw, and those with an ignored name."""
    names = {name.encode()[:_NAME_LENGTH].decode(errors="replace") for name in ignored_names}
    return [process for process in processes if process.name in names or _is_desktop(process)]


def _is_desktop(process: GpuProcess) -> bool:
    small = process.memory is not None and process.memory <= _MOST_DESKTOP_MEMORY
    return process.graphics and small
