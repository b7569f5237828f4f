"""Slurm's list of a node's `gpu` devices, as `slurmd -G` prints it."""

import os
import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpuclaim.base.errors import NotEnoughGpusError
from gpuclaim.node.gpus import Gpu, cards
from gpuclaim.schedulers.slurm import hostlist


class Device(NamedTuple):
    """One of the things that Slurm counts as a GPU. It may be a MIG instance, or not NVIDIA's."""

    number: int
    """Its place in Slurm's list, which SLURM_JOB_GPUS gives."""
    type: str
    files: tuple[str, ...]
    by_uuid: bool = False
    """Slurm was told to put its UUID into CUDA_VISIBLE_DEVICES, if it knows that."""

    @property
    def is_instance(self) -> bool:
        return bool(self._capabilities)

    @property
    def _capabilities(self) -> list[str]:
        return [file for file in self.files if file.startswith("/dev/nvidia-caps/")]

    @property
    def minors(self) -> list[int]:
        """N of each /dev/nvidiaN among its files. A MIG instance has its parent's."""
        matches = (re.fullmatch(r"/dev/nvidia([0-9]+)", file) for file in self.files)
        return [int(match[1]) for match in matches if match]

    @property
    def is_ours(self) -> bool:
        """Whether it stands for NVIDIA GPUs or an instance of one. gpuclaim looks after those."""
        return bool(self.minors)

    @property
    def is_whole(self) -> bool:
        return self.is_ours and not self.is_instance

    @property
    def own_file(self) -> str:
        """A file that it has in common with no other device. For an instance, it is the highest."""
        if self.is_instance:
            return max(self._capabilities, key=lambda file: (len(file), file))
        return f"/dev/nvidia{self.minors[0]}" if self.minors else self.files[-1]

    def gpus(self, node: Sequence[Gpu]) -> list[Gpu]:
        """Returns those of the node's GPUs or instances that it stands for."""
        on_its_card = [gpu for gpu in node if gpu.minor in self.minors]
        if self.is_instance:
            return [g for g in on_its_card if g.instance and self.own_file in g.instance.files[1:]]
        return cards(on_its_card)


def parse(printed: str) -> list[Device]:
    """Reads the output of `slurmd -G`. Its lines are in Slurm's order, whatever `Index=` says."""
    devices: list[Device] = []
    for line in re.findall(r"Gres Name=gpu (.*)", printed):
        fields = dict(re.findall(r"(\w+)=(\S*)", line))
        files = [os.path.realpath(file) for file in hostlist.expand(fields.get("File", ""))]
        # `MultipleFiles=` and MIG instances have several files for a count of one.
        groups = [files] if files and fields["Count"] == "1" else [[file] for file in files]
        by_uuid = "UUID" in fields.get("Flags", "").split(",")
        for group in groups:
            devices.append(Device(len(devices), fields["Type"], tuple(group), by_uuid))
    return devices


def gpus_of(granted: Iterable[Device], node: Sequence[Gpu]) -> list[Gpu]:
    """Returns the GPUs that the devices stand for. Raises NotEnoughGpusError if one is missing."""
    chosen = []
    for device in filter(lambda device: device.is_ours, granted):
        if len(gpus := device.gpus(node)) < len(device.minors):
            silent = [f"GPU {gpu.number}: {gpu.fault}" for gpu in node if gpu.minor is None]
            advice = ". ".join(silent) or "Compare gres.conf with `nvidia-smi -q`"
            raise NotEnoughGpusError(
                f"Slurm granted {','.join(device.files)}, which the driver does not show. {advice}"
            )
        chosen += gpus
    return chosen


def unoffered(devices: Iterable[Device], node: Sequence[Gpu]) -> list[Gpu]:
    """Returns the GPUs that are in no device. Slurm keeps no job from opening those."""
    offered = {minor for device in devices for minor in device.minors}
    return [gpu for gpu in node if gpu.minor not in offered]
