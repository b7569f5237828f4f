"""The ways to name GPUs: in settings, and in CUDA_VISIBLE_DEVICES."""

import re
from collections.abc import Iterable, Sequence

from gpuclaim.base.errors import NotEnoughGpusError
from gpuclaim.base.text import comma_list
from gpuclaim.node.gpus import Gpu, format_bus_id, parse_bus_id

NO_GPUS = {
    "CUDA_VISIBLE_DEVICES": "",
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    "GPUCLAIM_UUIDS": "",
    "GPUCLAIM_CLAIM": "",
}


def parse_name(value: object) -> str:
    """Returns the standard spelling of an index, a UUID (or the start of one) or a bus id."""
    text = str(value).strip()
    if re.fullmatch(r"[0-9]{1,4}", text):
        return str(int(text))
    if re.fullmatch(r"(?i)(GPU|MIG)-[0-9a-f][0-9a-f-]{0,35}", text):
        return text[:4].upper() + text[4:].lower()
    if re.fullmatch(r"(?i)([0-9a-f]{1,8}:)?[0-9a-f]{2}:[0-9a-f]{2}(\.0)?", text):
        return format_bus_id(*parse_bus_id(text))
    raise ValueError(f"{value!r} is not a GPU's index, UUID or PCI bus id")


def is_named(gpu: Gpu, names: Iterable[str]) -> bool:
    """Whether any of the names, as `parse_name` spells them, means this GPU."""
    return any(name in (str(gpu.number), gpu.bus_id) or gpu.uuid.startswith(name) for name in names)


def select_named(names: Sequence[str], node: Sequence[Gpu]) -> list[Gpu]:
    """Returns the GPU of each name that a scheduler has granted, or raises NotEnoughGpusError."""
    chosen = []
    for name in names:
        matches = [gpu for gpu in node if is_named(gpu, [name])]
        if len(matches) != 1:
            raise NotEnoughGpusError(f"the scheduler granted GPU {name}, which is not on this node")
        chosen += matches
    return chosen


def visibility(
    chosen: Sequence[Gpu], node: Sequence[Gpu], prefer_uuids: bool = False
) -> dict[str, str]:
    """Returns the variables that show CUDA exactly the `chosen` GPUs."""
    uuids = comma_list(gpu.uuid for gpu in chosen)
    by_uuid = prefer_uuids or any(gpu.cuda_may_skip for gpu in node)
    return {
        "CUDA_VISIBLE_DEVICES": uuids if by_uuid else comma_list(gpu.number for gpu in chosen),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "GPUCLAIM_UUIDS": uuids,
    }
