"""The copies of one call of the pool, and the events that order them.

A lane writes only arrays that it allocated, and waits for an array's event before reading it.
The calling thread issues the work between devices, which only has to be queued.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gpuclaim.pool._crew import Crew, Lane
from gpuclaim.pool._devices import Array, Event
from gpuclaim.pool._shapes import DType, Index, Shape, slabs

# Smaller host transfers are not worth waking the threads for.
_THREADED_BYTES = 1 << 20
_SLABS_PER_PART = 16
_MIN_SLAB_SIZE = 1024


def _view(array: Array, index: Index) -> Array:
    """Returns `array[index]`, always as a view."""
    # The ellipsis keeps a single element an array, and not a copy of its value.
    key = (*index, ...)
    return array[key]


class Placed(NamedTuple):
    """An array with its lane, which may use it at once. Other lanes must first wait for `ready`."""

    array: Array
    lane: Lane
    ready: Event

    def view(self, index: Index) -> "Placed":
        return self._replace(array=_view(self.array, index))


class Traffic:
    """Issues the copies and kernels of one call of the pool, as a context manager.

    Entering makes the workers wait for the caller's streams. Leaving waits for the workers.
    """

    def __init__(self, crew: Crew) -> None:
        self.crew = crew
        self.lanes = crew.lanes
        self.devices = crew.devices
        self.xp = crew.devices.xp
        self._callers: dict[int, tuple[Lane, Event]] = {}
        self._used_lanes = list(crew.lanes)
        # CuPy reuses a dead array's memory at once, whatever other streams are reading it.
        self._kept_alive: list[Array] = []

    def __enter__(self) -> "Traffic":
        # This also protects earlier results that the caller has dropped but is still reading.
        for lane in self.lanes:
            _, reached = self._caller_on(lane.device)
            with self.devices.use(lane.device):
                lane.stream.wait_event(reached)
        return self

    def __exit__(self, *_: object) -> None:
        with contextlib.ExitStack() as every:  # One device's error must not skip the others.
            every.callback(self._kept_alive.clear)
            for lane in self._used_lanes:
                every.callback(_finish, lane)

    def _caller_on(self, device: int) -> tuple[Lane, Event]:
        """Returns the caller's lane on a device, and an event that follows its earlier work."""
        if device not in self._callers:
            with self.devices.use(device):
                stream = self.devices.current_stream()
                lane = Lane(self.devices, device, stream, "outside the pool")
                self._callers[device] = lane, stream.record()
        return self._callers[device]

    def find(self, array: Array, expected: Lane) -> Placed | None:
        """Returns a caller's array with a lane on its device, or None if it is on the host.

        The lane is `expected` if possible, then another worker's, and then the caller's own.
        """
        device = self.devices.locate(array, expected.device)
        if device is None:
            return None
        caller, reached = self._caller_on(device)
        lane = next((lane for lane in (expected, *self.lanes) if lane.device == device), caller)
        if lane not in self._used_lanes:
            self._used_lanes.append(lane)
        return Placed(array, lane, reached)

    def place(self, parts: Sequence[Array]) -> list[Placed]:
        """Returns the parts with their lanes, after uploading each host part to its worker."""
        found = [self.find(part, lane) for part, lane in zip(parts, self.lanes, strict=True)]
        if all(found):
            return [placed for placed in found if placed]
        return self.crew.run(
            lambda n: found[n] or self.copy_of(parts[n], self.lanes[n]), is_large(parts)
        )

    @contextlib.contextmanager
    def reading(self, lane: Lane, *sources: Placed) -> Iterator[None]:
        """Makes `lane` current, and safe to read `sources` on."""
        with lane.active():
            for source in sources:
                if source.lane is not lane:
                    lane.stream.wait_event(source.ready)
                    self._kept_alive.append(source.array)
            yield

    def compute(self, lane: Lane, kernel: Callable[..., Array], *sources: Placed) -> Placed:
        """Runs `kernel` on `lane` and returns its result. The lane must reach the sources."""
        with self.reading(lane, *sources):
            return Placed(kernel(*[s.array for s in sources]), lane, lane.stream.record())

    def empty(self, lane: Lane, shape: Shape, dtype: DType) -> Array:
        with lane.active():
            return self.xp.empty(shape, dtype)

    def filled(self, lane: Lane, array: Array) -> Placed:
        """Returns `array` as ready once the work issued on `lane` so far is done."""
        with lane.active():
            return Placed(array, lane, lane.stream.record())

    def reaches(self, lane: Lane, source: Placed) -> bool:
        """Returns whether `lane` can read the source without a copy."""
        return self.devices.share_memory(lane.device, source.lane.device)

    def packed(self, source: Placed, dtype: DType | None = None) -> Placed:
        """Returns the source C-contiguous and of `dtype`, copied only if it is not already.

        Only contiguous arrays can be copied between devices.
        """
        dtype = source.array.dtype if dtype is None else dtype
        if source.array.flags.c_contiguous and source.array.dtype == dtype:
            return source
        return self.compute(source.lane, lambda array: array.astype(dtype, order="C"), source)

    def within_reach(self, source: Placed, lane: Lane) -> Placed:
        """Returns the source if `lane` can read it, and otherwise a copy on `lane`."""
        return source if self.reaches(lane, source) else self.copy(source, lane)

    def copy(self, source: Placed, lane: Lane) -> Placed:
        """Returns a new C-contiguous copy of the source on `lane`."""
        out = self.empty(lane, source.array.shape, source.array.dtype)
        self.fill(lane, out, source if self.reaches(lane, source) else self.packed(source))
        return self.filled(lane, out)

    def copy_of(self, array: Array, lane: Lane) -> Placed:
        """Returns a new copy on `lane` of a caller's array, from a device or the host."""
        if source := self.find(array, lane):
            return self.copy(source, lane)
        out = self.empty(lane, array.shape, array.dtype)
        self.upload(lane, out, array)
        return self.filled(lane, out)

    def fill(self, lane: Lane, out: Array, source: Placed) -> None:
        """Does `out[...] = source` on `lane`, for any devices, layouts and dtypes."""
        if not out.size:
            return
        if self.reaches(lane, source):
            with self.reading(lane, source):
                out[...] = source.array
            return
        with self._landing(lane, out) as landing:
            if source.array.flags.c_contiguous and source.array.dtype == out.dtype:
                with self.reading(lane, source):
                    self.devices.copy_across(landing, source.array)
            else:
                self._fill_in_slabs(lane, landing, source)

    def upload(self, lane: Lane, out: Array, array: Array) -> None:
        if out.size:
            with self._landing(lane, out) as landing, lane.active():
                self.devices.upload(landing, array)

    def download(self, out: Array, source: Placed) -> None:
        if not out.size:
            return
        source = self.packed(source)
        landing = out if out.flags.c_contiguous else out.copy()
        with source.lane.active():
            self.devices.download(landing, source.array)
        if landing is not out:
            out[...] = landing

    @contextlib.contextmanager
    def _landing(self, lane: Lane, out: Array) -> Iterator[Array]:
        """Yields contiguous memory whose content ends up in `out`."""
        if out.flags.c_contiguous:
            yield out
            return
        landing = self.empty(lane, out.shape, out.dtype)
        yield landing
        with lane.active():
            out[...] = landing

    def _fill_in_slabs(self, lane: Lane, out: Array, source: Placed) -> None:
        """Copies a source that needs packing to another device, through one small buffer.

        Packing it whole would hold it twice in its device's memory.
        """
        limit = min(out.size, max(out.size // _SLABS_PER_PART, _MIN_SLAB_SIZE))
        buffer = self.empty(source.lane, (limit,), out.dtype)
        for index in slabs(out.shape, limit):
            piece = source.view(index).array
            slab = buffer[: piece.size].reshape(piece.shape)
            with source.lane.active():
                slab[...] = piece
            with self.reading(lane, self.filled(source.lane, slab)):
                self.devices.copy_across(_view(out, index), slab)
                taken = lane.stream.record()
            with source.lane.active():
                source.lane.stream.wait_event(taken)


def _finish(lane: Lane) -> None:
    """Waits until the lane's work is done."""
    with lane.active():
        lane.stream.synchronize()


def is_large(parts: Sequence[Array]) -> bool:
    """Returns whether the parts are large enough to be worth copying on several threads."""
    return bool(sum(part.nbytes for part in parts) >= _THREADED_BYTES)
