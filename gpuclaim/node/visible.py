"""Reads an inherited CUDA_VISIBLE_DEVICES as CUDA does."""

import re
from collections.abc import Mapping, Sequence

from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import DriverError
from gpuclaim.node import cuda_view
from gpuclaim.node.gpus import Gpu


def parse(value: str, counted: Sequence[Gpu]) -> list[Gpu]:
    """Returns the GPUs that the value names. The first bad entry silently ends the list.

    `counted` is every device, in CUDA's order.
    """
    visible: list[Gpu] = []
    for entry in (entry.strip() for entry in value.split(",")):
        if entry.startswith(("GPU-", "MIG-")):
            matches = [gpu for gpu in counted if gpu.uuid.startswith(entry)]
        else:
            index = re.match(r"\+?[0-9]{1,9}(?![0-9])", entry)
            matches = list(counted[int(index[0]) :][:1]) if index else []
        if len(matches) != 1:
            break
        if matches[0] in visible:
            return []
        visible += matches
    return visible


def gpus(environment: Mapping[str, str], node: Sequence[Gpu], deadline: Deadline) -> list[Gpu]:
    """Returns what CUDA would see in `environment`, in CUDA's order."""
    value = environment.get("CUDA_VISIBLE_DEVICES")
    by_index = value is None or re.search(r"(^|,)\s*\+?[0-9]", value)
    fastest_first = environment.get("CUDA_DEVICE_ORDER") != "PCI_BUS_ID"
    models = {gpu.model for gpu in node}
    may_be_mixed = len(node) > 1 and (len(models) > 1 or None in models)
    if by_index and ((fastest_first and may_be_mixed) or any(gpu.cuda_may_skip for gpu in node)):
        return _ask_cuda(environment, node, deadline)
    return list(node) if value is None else parse(value, node)


def _ask_cuda(environment: Mapping[str, str], node: Sequence[Gpu], deadline: Deadline) -> list[Gpu]:
    """Returns the GPUs in the order that CUDA gives. Only it knows which it thinks fastest."""
    try:
        devices = cuda_view.ask(environment, deadline).devices
    except DriverError as error:
        raise DriverError(f"cannot tell how CUDA numbers the GPUs: {error}") from None
    usable = [gpu for gpu in node if not gpu.mig]  # A split GPU has its instances' bus id.
    return [gpu for device in devices for gpu in usable if device.matches(gpu.identity)]
