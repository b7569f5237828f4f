"""Bridges Slurm's numbers for GPUs and CUDA's.

Slurm puts places in its own list into CUDA_VISIBLE_DEVICES, and CUDA reads them as places in its
own. Where the two lists differ, hooks/gpuclaim-task-prolog translates, by a table written here.
The table is the node's and not a job's, so that a job whose Prolog has failed follows it too.

Its first line says what a task's numbers count: ALL_DEVICES, OPEN_DEVICES if the task is confined,
or KEEP if they need no change. Each device then has a line of `NUMBER NAME UUIDS FILE`, in which
NAME is what CUDA is to be given. A device that is not ours has "-" for its NAME and UUIDS.
"""

import itertools
from collections.abc import Sequence

from gpuclaim.base.text import comma_list
from gpuclaim.node.gpus import Gpu
from gpuclaim.node.names import visibility
from gpuclaim.schedulers.slurm import task_files
from gpuclaim.schedulers.slurm.devices import Device, unoffered

KEEP, ALL_DEVICES, OPEN_DEVICES = "keep", "all-devices", "open-devices"
_TABLE = "slurm-numbering"
_NOT_OURS, _NO_GPU = "-", "-1"


def opened(
    granted: Sequence[Device], devices: Sequence[Device], counted: Sequence[Gpu], confined: bool
) -> list[Gpu]:
    """Returns the GPUs that a job opens if nothing translates. CUDA sees `counted`, in order."""
    if not confined:
        return [counted[d.number] for d in granted if d.is_ours and d.number < len(counted)]
    # Slurm then counts from 0, and CUDA counts the files that the job may open.
    reachable = unoffered(devices, counted) + [gpu for d in granted for gpu in d.gpus(counted)]
    return [gpu for gpu in counted if gpu in reachable][: sum(d.is_ours for d in granted)]


def misleads(devices: Sequence[Device], counted: Sequence[Gpu], confined: bool) -> bool:
    """Whether Slurm's numbers could make CUDA open other GPUs than those granted."""
    if not confined:
        # After a GPU that CUDA may skip, no number is certain.
        counted = list(itertools.takewhile(lambda gpu: not gpu.cuda_may_skip, counted))
    for device in filter(lambda device: device.is_whole, devices):
        reached = [gpu.minor for gpu in opened([device], devices, counted, confined)]
        if reached != device.minors:
            return True
    return False


def write_table(
    devices: Sequence[Device], node: Sequence[Gpu], confined: bool, prefer_uuids: bool
) -> str:
    """Writes the table for the node as it is now, and returns its first line."""
    mode = OPEN_DEVICES if confined else ALL_DEVICES
    # Beside MIG instances, CUDA's numbers mean nothing fixed.
    has_instances = any(device.is_instance for device in devices)
    mode = mode if has_instances or misleads(devices, node, confined) else KEEP
    old = task_files.read(_TABLE) or ""
    # A GPU that is slow to answer may still be serving a job, whose next step needs its name.
    known = {row[3]: row[2] for line in old.splitlines() if len(row := line.split(" ", 3)) == 4}
    lines = [mode]
    for device in devices:
        if not device.is_ours:
            lines.append(f"{device.number} {_NOT_OURS} {_NOT_OURS} {device.own_file}")
            continue
        file = device.own_file
        name = uuids = known.get(file, _NO_GPU)
        if (gpus := device.gpus(node)) and all(gpu.uuid for gpu in gpus):
            name = visibility(gpus, node, prefer_uuids or confined)["CUDA_VISIBLE_DEVICES"]
            uuids = comma_list(gpu.uuid for gpu in gpus)
        lines.append(f"{device.number} {name} {uuids} {file}")
    task_files.write(_TABLE, "\n".join(lines) + "\n")
    return mode


def has_table() -> bool:
    return task_files.read(_TABLE) is not None


def remove_table() -> None:
    task_files.remove(_TABLE)
