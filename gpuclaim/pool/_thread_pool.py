"""ThreadPool, whose methods check their arguments and leave the copying to `_routes`."""

import itertools
import operator
import warnings
from collections.abc import Callable, Iterable, Sized
from concurrent.futures import Future
from typing import Any, SupportsIndex, TypeVar

import numpy as np

from gpuclaim.base.checks import is_whole_number
from gpuclaim.base.errors import GpuClaimError
from gpuclaim.base.text import counted
from gpuclaim.pool import _routes, libraries
from gpuclaim.pool._crew import Crew, Lane, Tasks
from gpuclaim.pool._devices import Array, Cpus, Devices
from gpuclaim.pool._gpus import Gpus, import_cupy
from gpuclaim.pool._shapes import check_axis, even_spans
from gpuclaim.pool._traffic import Traffic

T = TypeVar("T")

_ENDLESS = (itertools.repeat, itertools.count, itertools.cycle)


class ThreadPool:
    """A thread and a stream for each worker, and collectives between them.

    `workers` is a count, or device ids of which the first is the current device; ids may repeat.
    The default is every visible GPU. `xp` is CuPy unless NumPy is passed, for CPU workers.

    Every call starts after the work on the caller's current streams, and returns when the devices
    have finished. Collectives return new arrays and leave their parts unchanged. They take one
    part for each worker, in the order of `workers`; an argument `worker` is a device id.
    """

    def __init__(
        self, workers: SupportsIndex | Iterable[SupportsIndex] | None = None, xp: Any = None
    ) -> None:
        devices, ids = _choose_devices(workers, xp)
        self.workers: tuple[int, ...] = ids
        self.num_workers: int = len(ids)
        self.device_count: int = devices.count
        self.xp: Any = devices.xp
        self.lossy_links: list[tuple[int, int]] = devices.lossy_links
        self._crew = Crew(devices, ids)
        self._tasks = Tasks(self._crew)
        if self.xp is not np:
            libraries.warn_if_missing(self.xp)

    def __repr__(self) -> str:
        return f"ThreadPool({self.workers}, xp={self.xp.__name__})"

    def __enter__(self) -> "ThreadPool":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the threads and gives up the pinned buffers. Results stay valid."""
        self.shutdown()

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Takes no more tasks, and closes the pool once those that were submitted have ended."""
        self._tasks.shutdown(wait, cancel_futures)

    def submit(self, func: Callable[..., T], /, *args: Any, **kwargs: Any) -> "Future[T]":
        """Calls `func` in the background, on the first worker's device. It may use the pool."""
        return self._tasks.submit(lambda: func(*args, **kwargs))

    def map(self, func: Callable[..., T], /, *iterables: Iterable[Any], **kwargs: Any) -> list[T]:
        """Calls `func` once on each worker, with its item of each iterable and all of `kwargs`."""
        columns = [self._one_each(items) for items in iterables]
        with self._traffic():
            return self._crew.run(lambda n: func(*[column[n] for column in columns], **kwargs))

    def bcast(self, x: Array) -> list[Array]:
        """Returns a copy of `x` on every worker."""
        with self._traffic() as traffic:
            return _routes.broadcast(traffic, self._array(x))

    def scatter(self, x: Iterable[Array]) -> list[Array]:
        """Returns a copy of `x[i]` on each worker i. To divide a longer array, use `split`."""
        parts = self._parts(x, advice="; split() divides an array of any length")
        with self._traffic() as traffic:
            return _routes.scatter(traffic, parts)

    def split(self, x: Array, axis: int = 0) -> list[Array]:
        """Returns one chunk of `x` on each worker, cut as `numpy.array_split` does."""
        x = self._array(x)
        axis = check_axis(axis, x.ndim)
        return self.scatter([x[span] for span in even_spans(x.shape[axis], self.num_workers, axis)])

    def gather(self, x: Iterable[Array], worker: int | None = None, axis: int | None = 0) -> Array:
        """Returns the parts concatenated, on `worker` or else the first worker."""
        parts, lane = self._joinable(x, axis), self._lane(worker)
        with self._traffic() as traffic:
            return _routes.gather(traffic, parts, lane, axis or 0)

    def all_gather(self, x: Iterable[Array], axis: int | None = 0) -> list[Array]:
        """Returns the parts concatenated, on every worker."""
        parts = self._joinable(x, axis)
        with self._traffic() as traffic:
            return _routes.all_gather(traffic, parts, axis or 0)

    def gather_host(self, x: Iterable[Array], axis: int | None = 0) -> Array:
        """Returns the parts concatenated, as a NumPy array."""
        parts = self._joinable(x, axis)
        with self._traffic() as traffic:
            return _routes.gather_host(traffic, parts, axis or 0)

    def reduce_gpu(self, x: Iterable[Array], worker: int | None = None) -> Array:
        """Returns the sum of the parts, on `worker` or else the first worker."""
        parts, lane = self._parts(x), self._lane(worker)
        with self._traffic() as traffic:
            return _routes.reduce(traffic, parts, lane).array

    def reduce_cpu(self, x: Iterable[Array], buf: Array = None) -> Array:
        """Returns the sum of the parts on the host. Given `buf`, returns it after `buf += sum`."""
        parts = self._parts(x)
        with self._traffic() as traffic:
            total = _routes.reduce(traffic, parts, self._lane(None))
            out = np.empty(total.array.shape, total.array.dtype)
            traffic.download(out, total)
        if buf is None:
            return out if out.ndim else out[()]
        buf += out
        return buf

    def allreduce(self, x: Iterable[Array]) -> list[Array]:
        """Returns the sum of the parts, on every worker."""
        parts = self._parts(x)
        with self._traffic() as traffic:
            return _routes.allreduce(traffic, parts)

    def reduce_mean(self, x: Iterable[Array], axis: int | None, worker: int | None = None) -> Array:
        """Returns the mean along `axis` of the parts concatenated on it.

        That axis stays, with length 1. The result is on `worker` or else the first worker.
        """
        parts, lane = self._joinable(x, axis), self._lane(worker)
        with self._traffic() as traffic:
            return _routes.mean(traffic, parts, lane, axis or 0)

    def _traffic(self) -> Traffic:
        """Returns the `Traffic` for one call, or raises if the pool is closed."""
        if self._crew.closed:
            raise GpuClaimError("the pool is closed")
        return Traffic(self._crew)

    def _lane(self, worker: int | None) -> Lane:
        """Returns the lane of the first worker on that device, or of the very first for None."""
        if worker is None:
            return self._crew.lanes[0]
        if worker not in self.workers:
            raise ValueError(f"worker={worker!r} is not among the pool's device ids {self.workers}")
        return self._crew.lanes[self.workers.index(worker)]

    def _one_each(self, items: Iterable[T], advice: str = "") -> list[T]:
        """Returns one item for each worker, or raises ValueError if there are more or fewer.

        An endless iterator of itertools may have more. `advice` ends the error's message.
        """
        spare = 0 if isinstance(items, _ENDLESS) else 1
        taken = list(itertools.islice(items, self.num_workers + spare))
        if len(taken) == self.num_workers:
            return taken
        got: object = len(taken) if len(taken) < self.num_workers else "more"
        if isinstance(items, Sized):
            got = len(items)
        expected = counted(self.num_workers, "part")
        raise ValueError(f"expected {expected}, one for each worker, but got {got}{advice}")

    def _array(self, x: Array) -> Array:
        """Returns a GPU's array as it is, and anything else as NumPy numbers in native order."""
        if self.xp is not np and isinstance(x, self.xp.ndarray):
            return x
        array = np.asarray(x)
        if array.dtype.kind not in "biufc":
            raise TypeError(f"the pool moves arrays of numbers, not of dtype {array.dtype}")
        return array.astype(array.dtype.newbyteorder("="), copy=False)

    def _parts(self, x: Iterable[Array], advice: str = "") -> list[Array]:
        """Returns the items of `x` as arrays, one for each worker."""
        return [self._array(part) for part in self._one_each(x, advice)]

    def _joinable(self, x: Iterable[Array], axis: int | None) -> list[Array]:
        """Returns the parts ready to concatenate: flattened if `axis` is None.

        A scalar becomes one element, so that each worker's loss, say, can be gathered.
        """
        return [
            part if part.ndim and axis is not None else self._flat(part) for part in self._parts(x)
        ]

    def _flat(self, part: Array) -> Array:
        """Returns the part in one dimension, reshaped on its own device."""
        device = self._crew.devices.locate(part, self.workers[0])
        with self._crew.devices.use(self.workers[0] if device is None else device):
            return part.reshape(-1)


def _choose_devices(workers: object, xp: Any) -> tuple[Devices, tuple[int, ...]]:
    """Returns the kind of device that `xp` stands for, and the id of each worker's device."""
    wanted = _parse_workers(workers)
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


def _parse_workers(workers: object) -> int | tuple[int, ...] | None:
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
