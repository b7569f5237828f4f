"""What a user asks for."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

from gpuclaim.base.checks import checked, one_of, optional, whole_number
from gpuclaim.base.units import format_size, parse_duration, parse_memory
from gpuclaim.config import POLICIES
from gpuclaim.node.gpus import Gpu
from gpuclaim.node.names import is_named, parse_name

Names = int | str | Iterable[int | str]
MAX_GPUS = 1024


class Request(NamedTuple):
    gpus: int
    min_memory: int = 0
    model: str | None = None
    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    policy: str | None = None
    wait: float = 0
    share: bool = False
    leave_free: int = 0
    only: tuple[str, ...] = ()
    """The UUIDs to which CUDA has already been bound, if it has."""

    def objection(self, gpu: Gpu) -> str | None:
        """Why the GPU would not do even if nobody were using it."""
        if is_named(gpu, self.exclude) or not (self.include is None or is_named(gpu, self.include)):
            return "not among those asked for"
        if self.only and gpu.uuid not in self.only:
            return "CUDA has already started in this process without it"
        if self.model and self.model.casefold() not in (gpu.model or "").casefold():
            return f"its model is {gpu.model or 'unknown'}"
        if self.min_memory and (gpu.memory_free is None or gpu.memory_used is None):
            return "its memory is unknown"
        capacity = (gpu.memory_free or 0) + (gpu.memory_used or 0)
        return f"it has only {format_size(capacity)}" if capacity < self.min_memory else None


def has_room(gpu: Gpu, min_memory: int) -> bool:
    return (gpu.memory_free or 0) >= min_memory


def parse(
    count: int,
    min_memory: int | str | None = None,
    model: str | None = None,
    include: Names | None = None,
    exclude: Names | None = None,
    policy: str | None = None,
    wait: bool | float | str | None = None,
    share: bool = False,
) -> Request:
    return Request(
        checked("count", whole_number(0, MAX_GPUS), count),
        checked("min_memory", parse_memory, min_memory or 0),
        None if model is None else str(model),
        optional("include", _names, include),
        optional("exclude", _names, exclude) or (),
        optional("policy", one_of(*POLICIES), policy),
        math.inf
        if wait is True or wait in ("forever", math.inf)
        else checked("wait", parse_duration, wait or 0),
        bool(share),
    )


def _names(value: Any) -> tuple[str, ...]:
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return tuple(parse_name(name) for item in items for name in str(item).split(","))
