"""Finds the GPUs that a job's CUDA will really open, given Slurm's indices for them."""

from collections.abc import Sequence

from gpuclaim.base.errors import NotEnoughGpusError
from gpuclaim.node.gpus import Gpu


def by_cuda_index(indices: Sequence[int], node: Sequence[Gpu]) -> list[Gpu]:
    """Returns the GPUs of a job that is not confined.

    It gets Slurm's indices in CUDA_VISIBLE_DEVICES, and CUDA counts in PCI order, whichever device
    files Slurm meant.
    """
    last = max(indices)
    if last >= len(node):
        raise NotEnoughGpusError(f"Slurm granted GPU {last}, but the driver shows {len(node)} GPUs")
    for gpu in node[: last + 1]:
        if gpu.cuda_may_skip:
            cause = gpu.fault or "its bus id is unknown"
            raise NotEnoughGpusError(
                f"CUDA may not count GPU {gpu.number}, so Slurm's numbers are in doubt: {cause}"
            )
    return [node[index] for index in indices]


def by_device_file(
    indices: Sequence[int], minors: Sequence[int], autodetect: str, node: Sequence[Gpu]
) -> list[Gpu]:
    """Returns the GPUs of a confined job: the device files at those places in Slurm's list."""
    listed: Sequence[int | None] = minors
    if autodetect != "off":
        found = [gpu.minor for gpu in node if not minors or gpu.minor in minors]
        # NVML's list is in PCI order. Slurm's own detection goes by the files' names.
        listed = found if autodetect == "nvml" else sorted(found, key=lambda minor: minor or 0)
    chosen = []
    for index in indices:
        minor = listed[index] if index < len(listed) else None
        matches = [gpu for gpu in node if minor is not None and gpu.minor == minor]
        if not matches:
            raise NotEnoughGpusError(
                f"Slurm granted its GPU {index}, which the driver does not show; "
                "compare gres.conf with `nvidia-smi -q`"
            )
        chosen += matches
    return sorted(chosen, key=lambda gpu: gpu.number)
