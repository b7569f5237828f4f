"""What a report's page shows besides its tables: use over time, waste, faults and capacity."""

import heapq
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, timedelta
from typing import NamedTuple

from gpuclaim.admin.report.selection import Period
from gpuclaim.admin.report.totals import Sums
from gpuclaim.claims.history_lines import Line, StoredFault

# Every time zone's days begin at one of these steps.
_STEP = 900
_MOST_WASTEFUL, _MOST_BARS = 10, 70
_UNITS = {"hour": 3600, "day": 86_400, "week": 7 * 86_400, "month": 31 * 86_400}


class Span(NamedTuple):
    """An hour, day, week or month, with its GPU-hours. The first and last may be cut short."""

    start: datetime
    booked: float
    used: float
    capacity: float


class FaultTally(NamedTuple):
    host: str
    gpu: str
    latest: StoredFault
    times: int
    jobs: int


class _Curve:
    """A number of GPUs that changes over time, kept so that any span's GPU-hours can be read."""

    def __init__(self) -> None:
        self._changes: dict[int, float] = defaultdict(float)
        self._remainders: dict[int, float] = defaultdict(float)

    def add(self, start: float, end: float, gpus: float) -> None:
        for moment, change in ((start, gpus), (end, -gpus)) if end > start else ():
            step = int(moment // _STEP)
            self._changes[step] += change
            self._remainders[step] += change * (moment - step * _STEP)

    def hours_between(self, edges: list[float]) -> list[float]:
        """The inner edges must lie on steps. The outer ones must lie beyond all that was added."""
        steps, level, offset, totals = sorted(self._changes, reverse=True), 0.0, 0.0, []
        for edge in edges[1:]:
            while steps and (steps[-1] * _STEP < edge or edge == edges[-1]):
                step = steps.pop()
                level += self._changes[step]
                offset += self._changes[step] * step * _STEP + self._remainders[step]
            totals.append(level * edge - offset)
        return [max(0.0, b - a) / 3600 for a, b in itertools.pairwise([0.0, *totals])]


class Overview:
    """Takes a report's lines one by one."""

    def __init__(self, period: Period) -> None:
        self._period = period
        self._booked, self._used = _Curve(), _Curve()
        self._first, self._last = math.inf, 0.0
        self._stated: dict[str, int] = {}
        self._seen: dict[str, dict[str, float]] = defaultdict(dict)
        self._wasteful: list[tuple[float, int, Line, Sums]] = []
        self._order = itertools.count()
        self._faults: dict[tuple[str, str, str, int | None], FaultTally] = {}

    def add_host(self, line: Line) -> None:
        self._stated[line.host] = line.gpus_on_host or 0

    def add(self, line: Line) -> None:
        (since, until), sums = self._period, Sums()
        sums.add(line, line.gpus, self._period)
        start, end = max(line.start, since), min(line.end, until)
        self._first, self._last = min(self._first, start), max(self._last, end)
        if end > start:
            self._booked.add(start, end, sums.held / (end - start))
            self._used.add(start, end, sums.busy / (end - start))
        if (idle := sums.sampled - sums.busy) > 0:
            is_full = len(self._wasteful) == _MOST_WASTEFUL
            keep = heapq.heappushpop if is_full else heapq.heappush
            keep(self._wasteful, (idle, next(self._order), line, sums))
        for gpu in line.gpus:
            self._seen[line.host][gpu.uuid] = gpu.fraction if gpu.slice else 1
            for fault in (each for each in gpu.faults if since <= each.time < until):
                key = line.host, gpu.uuid, fault.kind, fault.xid
                first = FaultTally(line.host, gpu.index or gpu.uuid, fault, 0, 0)
                old = self._faults.get(key, first)
                latest = max(old.latest, fault, key=lambda each: each.time)
                self._faults[key] = old._replace(
                    latest=latest, times=old.times + fault.count, jobs=old.jobs + 1
                )

    @property
    def gpus(self) -> int:
        """How many the hosts have now or, where that is not known, how many jobs were seen on."""
        seen = {host: math.ceil(sum(sizes.values()) - 0.01) for host, sizes in self._seen.items()}
        return sum({**seen, **{host: n for host, n in self._stated.items() if n}}.values())

    @property
    def knows_all_hosts(self) -> bool:
        return bool(self._stated) and all(self._stated.get(host) for host in self._seen)

    @property
    def period(self) -> Period:
        """The period up to now. An end that was left open is where the claims begin or end."""
        since, until = self._period
        last = self._last if until == math.inf else max(self._last, min(until, time.time()))
        return Period(min(since or self._first, last), last)

    def spans(self) -> tuple[str, list[Span]]:
        """Returns the unit into which the period is divided, and each part."""
        since, until = self.period
        fitting = (name for name, size in _UNITS.items() if until - since <= _MOST_BARS * size)
        unit = next(fitting, "month")
        starts = list(itertools.takewhile(lambda t: t.timestamp() < until, _starts(since, unit)))
        edges = [since, *(start.timestamp() for start in starts[1:]), until]
        capacity = (self.gpus * (b - a) / 3600 for a, b in itertools.pairwise(edges))
        hours = (curve.hours_between(edges) for curve in (self._booked, self._used))
        return unit, list(map(Span, starts, *hours, capacity))

    def most_wasteful(self) -> list[tuple[Line, Sums]]:
        return [(line, sums) for _, _, line, sums in sorted(self._wasteful, reverse=True)]

    def faults(self) -> list[FaultTally]:
        """Returns those of the hardware first, and then the most frequent."""
        return sorted(self._faults.values(), key=lambda f: (f.latest.blame == "program", -f.times))


def _starts(since: float, unit: str) -> Iterator[datetime]:
    """Yields the start of each hour, day, week or month in local time, from `since` on."""
    start = datetime.fromtimestamp(since).replace(minute=0, second=0, microsecond=0)
    if unit != "hour":
        earlier = {"day": 0, "week": start.weekday(), "month": start.day - 1}[unit]
        start = start.replace(hour=0) - timedelta(days=earlier)
    while True:
        yield start
        if unit == "hour":  # The clocks may change.
            start = datetime.fromtimestamp(start.timestamp() + _UNITS[unit])
        else:
            start += timedelta(seconds=_UNITS[unit])
            start = start.replace(day=1) if unit == "month" else start
