"""Samples GPUs, and keeps running totals of how they are used."""

import contextlib
import time
from collections.abc import Callable, Collection, Iterator, Mapping

from gpuclaim.base.units import MIB
from gpuclaim.claims.usage import Usage
from gpuclaim.node.nvml.monitor import Load, WatchedGpu, watching

Readers = Mapping[str, Callable[[], Load]]
"""What takes one reading of each thing that is sampled, by name."""
_SHORTEST_INTERVAL = 0.5
# After a longer silence of the driver's, nobody knows what the GPU has done meanwhile.
_LONGEST_GAP = 60.0


class Meter:
    """Sums up one GPU's readings: mean utilisation, peak memory, energy and idle time."""

    def __init__(self, now: float) -> None:
        self._began = self._last = now
        self._idle_since: float | None = None
        self._busy = self._weight = 0.0
        self._peak: int | None = None
        self._first_energy: int | None = None

    def add(self, load: Load, now: float) -> Usage:
        """Counts a reading, weighted by the time since the last, and returns the totals so far."""
        weight, self._last = max(now - self._last, 1e-6), now
        if load.utilization is not None:
            self._busy += load.utilization * weight
            self._weight += weight
        if load.utilization != 0 or load.is_not_idle:
            self._idle_since = None
        elif self._idle_since is None or weight > _LONGEST_GAP:
            self._idle_since = now
        if load.memory_used is not None:
            self._peak = max(self._peak or 0, load.memory_used // MIB)
        if self._first_energy is None:
            self._first_energy = load.millijoules
        energy = None
        if load.millijoules is not None and self._first_energy is not None:
            energy = (load.millijoules - self._first_energy) / 1000
        mean = min(100, self._busy / self._weight) if self._weight else None
        idle = None if mean is None else now - (self._idle_since or now)
        return Usage(now - self._began, mean, self._peak, energy, idle)


def samples(
    readers: Readers,
    longest_interval: float = _SHORTEST_INTERVAL,
    pause: Callable[[float], None] = time.sleep,
) -> Iterator[dict[str, Usage]]:
    """Yields the totals so far, for ever. It samples often at first, so short jobs have figures."""
    began = time.monotonic()
    meters = {name: Meter(began) for name in readers}
    while True:
        loads, now = {name: read() for name, read in readers.items()}, time.monotonic()
        yield {name: meters[name].add(load, now) for name, load in loads.items()}
        pause(min(_SHORTEST_INTERVAL + (now - began) / 5, longest_interval))


def keep_sampling(
    uuids: Collection[str],
    readers_of: Callable[[dict[str, WatchedGpu]], Readers],
    totals: dict[str, Usage],
) -> None:
    """Opens the GPUs, and keeps `totals` up to date until the driver fails. Run it in a thread."""
    with contextlib.suppress(RuntimeError), watching(dict.fromkeys(uuids, "")) as gpus:
        for sample in samples(readers_of(gpus)):
            totals.update(sample)
