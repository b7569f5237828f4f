"""Which devices a pool gets."""

import operator
import warnings
from collections.abc import Iterable
from typing import Any

import numpy as np

from gpuclaim.base.checks import is_whole_number
from gpuclaim.base.text import counted
from gpuclaim.pool._devices import Cpus, Devices
from gpuclaim.pool._gpus import Gpus, import_cupy


def choose(workers: object, xp: Any) -> tuple[Devices, tuple[int, ...]]:
    """Returns the kind of device that `xp` stands for, and the id of each worker's device."""
    wanted = _parse(workers)
    if xp is np:
        cpus = Cpus()
        wanted = cpus.count if wanted is None else wanted
        ids = tuple(range(wanted)) if isinstance(wanted, int) else wanted
        cpus.count = max(cpus.count, max(ids) + 1)
        return cpus, ids
    if xp is not None and not hasattr(xp, "cuda"):
        raise TypeError(f"xp must be the module cupy or numpy, not {xp!r}")
    gpus = Gpus(import_cupy() if xp is None else xp)
    return gpus, _gpu_ids(wanted, gpus.count, gpus.current())


def _parse(workers: object) -> int | tuple[int, ...] | None:
    """Returns a count of workers, their device ids, or None for all devices."""
    if workers is None:
        return None
    if not isinstance(workers, Iterable) or getattr(workers, "ndim", None) == 0:
        if (count := _whole_number(workers, workers)) < 1:
            raise ValueError(f"a pool needs at least 1 worker, not {count}")
        return count
    if not (ids := tuple(_whole_number(item, workers) for item in workers)):
        raise ValueError("a pool needs at least 1 worker, but no device id was given")
    if min(ids) < 0:
        raise ValueError(f"{min(ids)} is not a device id")
    return ids


def _whole_number(value: Any, workers: object) -> int:
    if isinstance(value, np.bool_) or not is_whole_number(value):
        raise TypeError(f"workers must be a count or a tuple of device ids, not {workers!r}")
    return operator.index(value)


def _gpu_ids(wanted: int | tuple[int, ...] | None, count: int, current: int) -> tuple[int, ...]:
    """Returns the workers' GPUs among the `count` visible ones. The current one comes first."""
    if wanted is None:
        return (current, *[device for device in range(count) if device != current])
    visible = f"CuPy sees {counted(count, 'GPU')}"
    if isinstance(wanted, int):
        if wanted > count:
            warnings.warn(f"{wanted} workers were asked for, but {visible}", stacklevel=4)
        wanted = (current,) if min(wanted, count) == 1 else tuple(range(min(wanted, count)))
    if max(wanted) >= count:
        raise ValueError(f"{max(wanted)} is not a device id: {visible}")
    if wanted[0] != current:
        raise ValueError(
            f"the first worker must be the current device, which is {current}: "
            f"make the pool inside `with cupy.cuda.Device({wanted[0]}):`"
        )
    return wanted
