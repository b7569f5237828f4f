"""Keeps running totals of how a claim's GPUs are used."""

import contextlib
import json
import os
import time
from collections.abc import Mapping, Sequence

from gpuclaim.base.units import MIB
from gpuclaim.claims import intrusions
from gpuclaim.claims.usage import Usage
from gpuclaim.holders.intruder_watch import IntruderWatch
from gpuclaim.holders.shared_use import SharedUse
from gpuclaim.node.nvml.monitor import Load, WatchedGpu

# Often at first, so that short jobs have figures too.
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.5, 5.0
_LONGEST_WHEN_SHARED = 1.0


class Meter:
    """Sums up one GPU's readings: mean utilisation, peak memory, energy and idle time."""

    def __init__(self, now: float) -> None:
        self._began = self._last = self._last_active = now
        self._busy = self._weight = 0.0
        self._peak: int | None = None
        self._first_energy: int | None = None

    def add(self, load: Load, now: float) -> Usage:
        """Counts a reading, weighted by the time since the last, and returns the totals so far."""
        weight, self._last = max(now - self._last, 1e-6), now
        if load.utilization is not None:
            self._busy += load.utilization * weight
            self._weight += weight
        if load.utilization != 0:
            self._last_active = now
        if load.memory_used is not None:
            self._peak = max(self._peak or 0, load.memory_used // MIB)
        if self._first_energy is None:
            self._first_energy = load.millijoules
        energy = None
        if load.millijoules is not None and self._first_energy is not None:
            energy = (load.millijoules - self._first_energy) / 1000
        mean = min(100, self._busy / self._weight) if self._weight else None
        idle = None if mean is None else now - self._last_active
        return Usage(now - self._began, mean, self._peak, energy, idle)


def sample_for_ever(
    gpus: Mapping[str, WatchedGpu | SharedUse], watch: IntruderWatch, outputs: Sequence[int]
) -> None:
    """Keeps sampling the GPUs, and writes their totals by UUID to each descriptor in `outputs`."""
    began, text = time.monotonic(), ""
    meters = {uuid: Meter(began) for uuid in gpus}
    shared = [gpu for gpu in gpus.values() if isinstance(gpu, SharedUse)]
    longest = _LONGEST_WHEN_SHARED if shared else _LONGEST_INTERVAL
    while True:
        now = time.monotonic()
        totals = {uuid: meters[uuid].add(gpu.load(), now)._asdict() for uuid, gpu in gpus.items()}
        # One write that covers the last, since the holder may be killed at any moment.
        text = json.dumps({**totals, intrusions.KEY: watch.look()}).ljust(len(text))
        for output in outputs:
            with contextlib.suppress(OSError):  # A full disk may have room next time.
                os.pwrite(output, text.encode(), 0)
        watch.tell_owner()
        for use in shared:  # Only now, since the holder ends with a job that it kills.
            use.act_on_overrun()
        time.sleep(min(_SHORTEST_INTERVAL + (now - began) / 5, longest))
