"""Reads the instances into which an admin has split a GPU. It needs no privilege."""

import re
from collections.abc import Iterator
from typing import Any

import pynvml

from gpuclaim.node import device_files
from gpuclaim.node.gpus import Gpu, Instance
from gpuclaim.node.names import PROFILE
from gpuclaim.node.nvml.calls import ask


def handles(parent: Any) -> Iterator[tuple[int, Any]]:
    """Yields the place and the handle of each instance. Places in between may be empty."""
    for place in range(ask(pynvml.nvmlDeviceGetMaxMigDeviceCount, parent) or 0):
        try:
            handle = ask(pynvml.nvmlDeviceGetMigDeviceHandleByIndex, parent, place)
        except pynvml.NVMLError_NotFound:
            continue
        if handle is not None:
            yield place, handle


def describe(parent: Gpu, parent_handle: Any, place: int, handle: Any) -> Instance:
    """Returns what sets the instance apart from its GPU."""
    size = pynvml.nvmlDeviceGetAttributes(handle)
    own, shared = size.computeInstanceSliceCount, size.gpuInstanceSliceCount
    # Only the name has a suffix such as +me. Older drivers leave the profile out of it.
    named = re.search(rf"MIG ({PROFILE})$", pynvml.nvmlDeviceGetName(handle))
    built = f"{f'{own}c.' if own < shared else ''}{shared}g.{-(-size.memorySizeMB // 1024)}gb"
    ids = pynvml.nvmlDeviceGetGpuInstanceId(handle), pynvml.nvmlDeviceGetComputeInstanceId(handle)
    return Instance(
        place,
        named[1] if named else built,
        parent.uuid,
        fraction=own / pynvml.nvmlDeviceGetMaxMigDeviceCount(parent_handle),
        shares_memory=own < shared,
        files=device_files.of_instance(parent.minor, *ids),
    )
