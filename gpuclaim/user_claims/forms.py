"""Works out whether a user's request means whole GPUs, a MIG instance or shares."""

from collections.abc import Sequence

from gpuclaim.base.errors import RequestError
from gpuclaim.claims.availability import SHARE, WHOLE, GpuStatus
from gpuclaim.claims.need import ANY_INSTANCE, Need
from gpuclaim.node.gpus import Gpu, cards
from gpuclaim.node.names import is_own_name
from gpuclaim.user_claims.request import ONE_SLICE


def settle(need: Need, reach: Sequence[GpuStatus]) -> Need:
    """Returns the need with the form that it has among the GPUs within reach."""
    if need.form != WHOLE:
        return need
    devices = [status.gpu for status in reach]
    if _is_inside_instances(devices) or _names_instances(need, devices):
        if need.gpu_count > 1:
            raise RequestError(f"count: {ONE_SLICE}")
        return need._replace(form=ANY_INSTANCE)
    if need.share and any(status.form == SHARE for status in reach):
        return need._replace(form=SHARE)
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
