"""Checks what a user asks for."""

import math
import os
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from gpuclaim.base.checks import checked, one_of, optional, switch, whole_number
from gpuclaim.base.errors import RequestError
from gpuclaim.base.text import comma_list
from gpuclaim.base.units import parse_capability, parse_duration, parse_memory
from gpuclaim.claims.availability import SHARE, WHOLE, GpuStatus
from gpuclaim.claims.need import ANY_INSTANCE, Need
from gpuclaim.config import POLICIES
from gpuclaim.node import device_files
from gpuclaim.node.gpus import Gpu, cards
from gpuclaim.node.names import is_named, is_own_name, model_and_profile, parse_names, parse_profile
from gpuclaim.user_claims import scope

Names = int | str | Iterable[int | str]
MAX_GPUS = 1024
ONE_SLICE = "a claim can have only one MIG instance, since CUDA cannot work across them"


class Request(NamedTuple):
    """A user's need, the policy for choosing (None for the site's), and the seconds to wait."""

    need: Need
    policy: str | None = None
    wait: float = 0


def parse(
    count: int,
    min_memory: int | str | None = None,
    model: str | None = None,
    include: Names | None = None,
    exclude: Names | None = None,
    policy: str | None = None,
    wait: bool | float | str | None = None,
    share: bool = False,
    leave_free: int = 0,
    slice: str | None = None,
    min_capability: float | str | None = None,
) -> Request:
    """Returns the request, or raises a RequestError that names the argument at fault."""
    model, slice = model_and_profile(model, slice)
    need = Need(
        checked("count", whole_number(0, MAX_GPUS), count),
        checked("min_memory", parse_memory, min_memory or 0),
        None if model is None else str(model),
        optional("include", _names, include),
        optional("exclude", _names, exclude) or (),
        checked("share", switch, share or False),
        leave_free,
        allocation_type=optional("slice", parse_profile, slice) or WHOLE,
        min_capability=optional("min_capability", parse_capability, min_capability),
    )
    if slice and need.gpu_count > 1:
        raise RequestError(f"slice: {ONE_SLICE}")
    return Request(
        need, optional("policy", one_of(*POLICIES), policy), checked("wait", _seconds, wait)
    )


def _names(value: Any) -> tuple[str, ...]:
    items = value if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    return parse_names(items)


def _seconds(wait: Any) -> float:
    if wait is True or wait in ("forever", math.inf):
        return math.inf
    try:
        return parse_duration(wait or 0)
    except ValueError as error:
        raise ValueError(f"{error}, nor 'forever'") from None


def check_excluded(need: Need, node: Sequence[Gpu]) -> None:
    """Refuses an entry of `exclude` that names no GPU. The one that was meant could be picked."""
    unknown = [name for name in need.exclude if not any(_may_mean(name, gpu) for gpu in node)]
    if unknown and not _may_have_other_gpus():
        raise RequestError(
            f"exclude: no GPU here is called {comma_list(unknown)}", "see `gpuclaim status`"
        )


def _may_mean(name: str, gpu: Gpu) -> bool:
    """Whether the name is the GPU's, or is of a kind that a broken GPU no longer tells."""
    if name.startswith(("GPU-", "MIG-")):
        is_untold = not gpu.uuid
    elif ":" in name:
        is_untold = not gpu.bus_id
    else:
        is_untold = not gpu.uuid and name.startswith(f"{gpu.number}.")
    return is_untold or is_named(gpu, [name])


def _may_have_other_gpus() -> bool:
    """Whether a cgroup keeps GPUs out of sight, or a container that has no sight of its claim."""
    parent = os.environ.get("GPUCLAIM_CLAIM")
    return device_files.some_are_denied() or bool(parent and scope.is_hidden(parent))


def with_allocation_type(need: Need, reach: Sequence[GpuStatus]) -> Need:
    """Returns the need with the allocation type that it has among the GPUs within reach."""
    if need.allocation_type != WHOLE:
        return need
    devices = [status.gpu for status in reach]
    if _is_inside_instances(devices) or _names_instances(need, devices):
        if need.gpu_count > 1:
            raise RequestError(f"count: {ONE_SLICE}")
        return need._replace(allocation_type=ANY_INSTANCE)
    if need.share and any(status.allocation_type == SHARE for status in reach):
        return need._replace(allocation_type=SHARE)
    return need


def _is_inside_instances(reach: Sequence[Gpu]) -> bool:
    """Whether a job, a claim or a container has narrowed the reach to MIG instances.

    A container shows the instances' GPU too, but is denied that GPU's figures.
    """
    gpus = cards(reach)
    return len(gpus) < len(reach) and all(gpu.mig and gpu.memory_total is None for gpu in gpus)


def _names_instances(need: Need, reach: Sequence[Gpu]) -> bool:
    named = [gpu for gpu in reach for name in need.include or () if is_own_name(gpu, name)]
    return bool(named) and not cards(named)
