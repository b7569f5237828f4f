"""What a user asks for."""

import math
import operator
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

from gpuclaim.base.errors import RequestError
from gpuclaim.base.units import MIB, format_size, parse_duration, parse_size
from gpuclaim.config import POLICIES, one_of
from gpuclaim.node.gpus import Gpu
from gpuclaim.node.names import is_named, parse_name

Names = int | str | Iterable[int | str]
MAX_GPUS = 1024
T = TypeVar("T")


class Request(NamedTuple):
    gpus: int
    min_memory: int = 0
    model: str | None = None
    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    policy: str | None = None
    wait: float = 0
    share: bool = False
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
        checked("min_memory", memory, min_memory or 0),
        None if model is None else str(model),
        None if include is None else checked("include", _names, include),
        () if exclude is None else checked("exclude", _names, exclude),
        None if policy is None else checked("policy", one_of(*POLICIES), policy),
        math.inf
        if wait is True or wait in ("forever", math.inf)
        else checked("wait", parse_duration, wait or 0),
        bool(share),
    )


def checked(name: str, parser: Callable[[Any], T], value: object) -> T:
    try:
        return parser(value)
    except (TypeError, ValueError) as error:
        raise RequestError(f"{name}: {error}") from None


def whole_number(least: int, most: int) -> Callable[[Any], int]:
    def parse(value: Any) -> int:
        whole = hasattr(value, "__index__") and not isinstance(value, bool)
        if not whole or not least <= value <= most:
            raise ValueError(f"{value!r} is not a whole number from {least} to {most}")
        return operator.index(value)

    return parse


def memory(value: Any) -> int:
    """A number is bytes. A small one was surely meant as something else."""
    return (
        int(value)
        if isinstance(value, int | float) and MIB <= value < math.inf
        else parse_size(value)
    )


def _names(value: Any) -> tuple[str, ...]:
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return tuple(parse_name(name) for item in items for name in str(item).split(","))
