"""gpu_allocator's interface: `from gpuclaim.compat import gpu_allocator`."""

import os

from gpuclaim.base.checks import checked
from gpuclaim.base.errors import DriverError
from gpuclaim.base.units import MIB
from gpuclaim.compat import safe_gpu
from gpuclaim.node.names import parse_names
from gpuclaim.user_claims.claimant import within_reach
from gpuclaim.user_claims.in_process import claim

__all__ = ["allocate", "get_free_gpus", "get_memory_usage", "use_gpu"]


def allocate(n: int = 1) -> None:
    """Claims `n` GPUs until this process ends."""
    _count_in_pci_order()
    claim(n)


def use_gpu(gpu: str = "auto", n_autoalloc: int = 1) -> None:
    """Claims `n_autoalloc` free GPUs for "auto", none for "none", or those listed, as in "0,2"."""
    wish = str(gpu).strip().lower()
    if wish in ("auto", ""):
        allocate(n_autoalloc)
    elif wish == "none":
        allocate(0)
    else:
        names = checked("gpu", parse_names, [wish])
        _count_in_pci_order()
        claim(len(names), include=names)


def get_free_gpus() -> list[int] | None:
    """Returns the indices of the free GPUs, or None if the driver does not work."""
    _count_in_pci_order()
    try:
        return safe_gpu.get_free_gpus()
    except DriverError:
        return None


def get_memory_usage() -> dict[int, int] | None:
    """Returns the MiB in use on each GPU by index, or None if the driver does not work.

    A GPU whose memory is unknown is left out.
    """
    _count_in_pci_order()
    try:
        gpus = [status.gpu for status in within_reach()]
    except DriverError:
        return None
    return {gpu.number: gpu.memory_used // MIB for gpu in gpus if gpu.memory_used is not None}


def _count_in_pci_order() -> None:
    """Makes an inherited CUDA_VISIBLE_DEVICES mean what it means to the original."""
    os.environ.setdefault("CUDA_DEVICE_ORDER", "PCI_BUS_ID")
