"""Keeps running totals of how a claim's GPUs are used."""

import contextlib
import json
import os
import time
from collections.abc import Sequence

from gpuclaim.base.units import MIB
from gpuclaim.claims.usage import Usage
from gpuclaim.node import nvml

# Often at first, so that short jobs have figures too.
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.5, 5.0


class Meter:
    def __init__(self, now: float) -> None:
        self._began = self._last = self._last_active = now
        self._busy = self._weight = 0.0
        self._peak: int | None = None
        self._first_energy: int | None = None

    def add(self, load: nvml.Load, now: float) -> Usage:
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
        return Usage(now - self._began, mean, self._peak, energy, now - self._last_active)


def sample_for_ever(uuids: Sequence[str], outputs: Sequence[int]) -> None:
    with nvml.started() as count:
        found = {uuid: nvml.find_index(uuid, count) for uuid in uuids}
        began, text = time.monotonic(), ""
        meters = {(uuid, index): Meter(began) for uuid, index in found.items() if index is not None}
        while True:
            now = time.monotonic()
            totals = {u: m.add(nvml.read_load(i), now)._asdict() for (u, i), m in meters.items()}
            # One write that covers the last, since the holder may be killed at any moment.
            text = json.dumps(totals).ljust(len(text))
            for output in outputs:
                with contextlib.suppress(OSError):  # A full disk may have room next time.
                    os.pwrite(output, text.encode(), 0)
            time.sleep(min(_SHORTEST_INTERVAL + (now - began) / 5, _LONGEST_INTERVAL))
