"""The ways to name GPUs: in settings, and in CUDA_VISIBLE_DEVICES."""

import itertools
import re
from collections.abc import Iterable, Sequence
from typing import Any

from gpuclaim.base.errors import NotEnoughGpusError
from gpuclaim.base.text import comma_list
from gpuclaim.node.gpus import Gpu, format_bus_id, parse_bus_id

NO_GPUS = {
    "CUDA_VISIBLE_DEVICES": "",
    "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
    "GPUCLAIM_UUIDS": "",
    "GPUCLAIM_CLAIM": "",
}
PROFILE = r"(?:[0-9]{1,2}c\.)?[0-9]{1,2}g\.[0-9]{1,4}gb(?:[+-][a-z.]{1,16})?"
"""What the name of a MIG profile looks like: 1g.10gb, 1c.3g.20gb or 1g.10gb+me."""


def parse_name(value: object) -> str:
    """Returns the standard spelling of an index, a UUID (or the start of one) or a bus id.

    A MIG instance has an index such as 2.0.
    """
    text = str(value).strip()
    if re.fullmatch(r"[0-9]{1,4}", text):
        return str(int(text))
    if match := re.fullmatch(r"([0-9]{1,4})\.([0-9])", text):
        return f"{int(match[1])}.{match[2]}"
    if re.fullmatch(r"(?i)(GPU|MIG)-[0-9a-f][0-9a-f-]{0,35}", text):
        return text[:4].upper() + text[4:].lower()
    if re.fullmatch(r"(?i)([0-9a-f]{1,8}:)?[0-9a-f]{2}:[0-9a-f]{2}(\.0)?", text):
        return format_bus_id(*parse_bus_id(text))
    raise ValueError(f"{value!r} is not a GPU's index, UUID or PCI bus id")


def parse_names(values: Iterable[object]) -> tuple[str, ...]:
    """Returns the names in a list. An entry may be a range such as 0-2, or several with commas."""
    names: list[str] = []
    lists = (value.split(",") if isinstance(value, str) else [value] for value in values)
    for entry in itertools.chain.from_iterable(lists):
        if not (span := re.fullmatch(r"\s*([0-9]{1,3})\s*-\s*([0-9]{1,3})\s*", str(entry))):
            names.append(parse_name(entry))
        elif numbers := range(int(span[1]), int(span[2]) + 1):
            names += map(str, numbers)
        else:
            raise ValueError(f"the range {span[0].strip()} runs backwards")
    return tuple(names)


def model_and_profile(model: Any, profile: Any) -> tuple[Any, Any]:
    """Takes a model such as 1g.10gb for a slice, since `status` shows it in that column."""
    is_profile = profile is None and re.fullmatch(PROFILE, str(model).lower())
    return (None, model) if is_profile else (model, profile)


def parse_profile(value: object) -> str:
    """Returns the standard spelling of a MIG profile."""
    if not re.fullmatch(PROFILE, text := str(value).strip().lower()):
        raise ValueError(f"{value!r} is not a MIG profile such as '1g.10gb'; see `gpuclaim status`")
    return text


def is_named(gpu: Gpu, names: Iterable[str]) -> bool:
    """Whether any of the names, as `parse_name` spells them, means this device or its GPU."""
    of_card = (str(gpu.number), gpu.bus_id)
    return any(is_own_name(gpu, n) or n in of_card or gpu.card_uuid.startswith(n) for n in names)


def is_own_name(gpu: Gpu, name: str) -> bool:
    """Whether the name means just this device. A GPU's name does not mean its instances."""
    by_bus_id = name == gpu.bus_id and not gpu.instance
    return by_bus_id or name == gpu.label or gpu.uuid.startswith(name)


def select_named(names: Sequence[str], node: Sequence[Gpu]) -> list[Gpu]:
    """Returns the GPU of each name that a scheduler has granted, or raises NotEnoughGpusError."""
    chosen = []
    for name in names:
        matches = [gpu for gpu in node if is_own_name(gpu, name)]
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


def gib_of_profile(profile: str) -> int:
    """Returns 10 for 1g.10gb."""
    return int(re.findall(r"([0-9]+)gb", profile)[0])
