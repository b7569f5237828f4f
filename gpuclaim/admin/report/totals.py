"""Selects lines of the history, and sums them up.

A temporary SQLite file does the sorting, so memory does not grow with the lines.
"""

import math
import re
import sqlite3
import time
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from datetime import date, datetime, timedelta
from typing import Any, NamedTuple

from gpuclaim.base.errors import RequestError, StateError
from gpuclaim.base.text import short_host
from gpuclaim.base.units import parse_duration
from gpuclaim.claims.history_schema import GpuUse, Line
from gpuclaim.node import models

GROUPINGS = {
    "user": ("user",),
    "job": ("job", "user"),
    "gpu": ("host", "gpu"),
    "model": ("model",),
    "host": ("host",),
}
FIGURES = (
    "claims",
    "gpu_hours",
    "upper_bound_gpu_hours",
    "utilization_percent",
    "idle_gpu_hours",
    "energy_kwh",
    "peak_memory_mib",
    "running",
)
# Of two lines for one claim, the one with the lower rank counts.
_ENDED, _FOUND_DEAD, _RUNNING = range(3)
# The seconds that a single sample stands for. The history rounds them to 0.
_ONE_SAMPLE = 0.05
_COLUMNS = "claim, gpu, rank, name1, name2, shown_as, seconds, sampled, busy, joules, mib"
_SUMS = f"""
    count(DISTINCT claim), total(seconds) AS seconds, total(seconds * (rank = {_FOUND_DEAD})),
    total(sampled), total(busy), sum(joules), max(mib),
    count(DISTINCT CASE rank WHEN {_RUNNING} THEN claim END)
"""


class Period(NamedTuple):
    """From `since` up to `until`, in seconds since 1970."""

    since: float = 0
    until: float = math.inf

    def overlap(self, start: float, end: float) -> float:
        return max(0.0, min(end, self.until) - max(start, self.since))

    def touches(self, start: float, end: float) -> bool:
        return start < self.until and (end > self.since or start >= self.since)


class Selection(NamedTuple):
    """An empty collection selects all."""

    period: Period = Period()
    users: Collection[str] = ()
    jobs: Collection[str] = ()
    hosts: Collection[str] = ()
    """Short names."""

    def covers(self, line: Line) -> bool:
        if self.users and line["user"] not in self.users:
            return False
        if self.hosts and short_host(line["host"]) not in self.hosts:
            return False
        # An array's id stands for all its tasks.
        if self.jobs and not (line["job"] in self.jobs or line["job"].split(".")[0] in self.jobs):
            return False
        return self.period.touches(line["start"] or 0, line["end"])


def parse_period(since: str | None, until: str | None, month: str | None) -> Period:
    """Returns the period that the options name. Dates are in local time."""
    if month is not None:
        if since or until:
            raise RequestError("month: it is a period of its own; leave out --since and --until")
        return _parse_month(month)
    period = Period(
        _parse_time("since", since) if since else 0,
        _parse_time("until", until) if until else math.inf,
    )
    if period.until <= period.since:
        raise RequestError("until: it must be later than --since; a date means that day's start")
    return period


def _parse_month(text: str) -> Period:
    last_month = date.today().replace(day=1) - timedelta(days=1)
    named = f"{last_month:%Y-%m}" if text == "last" else text
    if not (match := re.fullmatch(r"([12][0-9]{3})-(0?[1-9]|1[0-2])", named)):
        raise RequestError(f"month: {text!r} is neither a month such as 2026-01 nor 'last'")
    year, month = int(match[1]), int(match[2])
    following = datetime(year + month // 12, month % 12 + 1, 1)
    return Period(datetime(year, month, 1).timestamp(), following.timestamp())


def _parse_time(option: str, text: str) -> float:
    """Returns the time that a date, or a duration before now, stands for."""
    try:
        if "-" in text:
            return datetime.fromisoformat(text).timestamp()
        if not text.isdigit():
            return time.time() - parse_duration(text)
    except (ValueError, OverflowError):
        pass
    raise RequestError(
        f"{option}: {text!r} is neither a duration such as 30d nor a date such as 2026-01-31"
    )


class Totals:
    """The sums of the part of each claim that lies in the period."""

    def __init__(
        self, lines: Iterable[Line], by: str, period: Period, model_names: Mapping[str, str]
    ) -> None:
        self._by, self._period = by, period
        self._models: dict[str, str] = {}
        self._database = database = sqlite3.connect("")
        database.create_function(
            "model", 1, lambda uuid: models.short_name(self._models.get(uuid), model_names)
        )
        # A line may have no model, but another line may tell that of the same GPU.
        name1 = "model(gpu)" if by == "model" else "name1"
        try:
            database.execute(f"CREATE TABLE met ({_COLUMNS})")
            marks = ", ".join("?" for _ in _COLUMNS.split())
            records = (record for line in lines for record in self._records(line))
            database.executemany(f"INSERT INTO met VALUES ({marks})", records)
            database.executescript(f"""
                CREATE TABLE once AS SELECT *, min(rank) FROM met GROUP BY claim, gpu;
                DROP TABLE met;
                CREATE TABLE sums AS SELECT {name1} AS name, name2, max(shown_as), {_SUMS}
                FROM once GROUP BY 1, 2 ORDER BY seconds DESC, 1, 2;
            """)
        except sqlite3.OperationalError as error:
            raise StateError(f"cannot sum up: {error}; set TMPDIR to a folder with room") from None

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yields the groups, most GPU-hours first."""
        for name1, name2, shown_as, *sums in self._database.execute("SELECT * FROM sums"):
            row = dict(zip(GROUPINGS[self._by], (name1, name2), strict=False)) | _describe(*sums)
            yield {**row, "shown_as": shown_as or row["job"]} if self._by == "job" else row

    def overall(self) -> dict[str, Any]:
        return _describe(*self._database.execute(f"SELECT {_SUMS} FROM once").fetchone())

    def _records(self, line: Line) -> Iterator[tuple[object, ...]]:
        """Yields what goes into the table: one record, or one for each GPU if `by` needs that."""
        claim = hash((line["host"], line["job"], line["user"], line["start"]))
        rank = _RUNNING if line.get("running") else int(line["end_is_upper_bound"])
        for gpus in self._parts(line):
            uuid = gpus[0]["uuid"]
            known = {"user": line["user"], "job": line["job"], "host": line["host"], "gpu": uuid}
            names = [*map(known.get, GROUPINGS[self._by]), None][:2]
            shown_as = line.get("shown_as") if self._by == "job" else None
            yield claim, uuid, rank, *names, shown_as, *self._figures(line, gpus)

    def _parts(self, line: Line) -> list[list[GpuUse]]:
        if self._by not in ("gpu", "model"):
            return [line["gpus"]] if line["gpus"] else []
        self._models.update((gpu["uuid"], gpu["model"]) for gpu in line["gpus"] if "model" in gpu)
        return [[gpu] for gpu in line["gpus"]]

    def _figures(self, line: Line, gpus: Sequence[GpuUse]) -> tuple[float | None, ...]:
        """Returns the GPU-seconds held, sampled and busy, the joules and the peak MiB."""
        start, end = line["start"] or 0, line["end"]
        held = self._period.overlap(start, end)
        seconds = sampled = busy = 0.0
        joules = mib = None
        for gpu in gpus:
            fraction = gpu.get("fraction", 1)  # A slice or a share counts as its part of the GPU.
            seconds += fraction * held
            span = min(gpu.get("sampled_seconds") or _ONE_SAMPLE, end - start)
            watched = self._period.overlap(start, start + span)
            if (percent := gpu.get("utilization_percent")) is not None:
                sampled += fraction * watched
                busy += fraction * watched * percent / 100
            if (energy := gpu.get("energy_joules")) is not None:
                joules = (joules or 0) + energy * (watched / span if span > 0 else 1)
            if (peak := gpu.get("peak_memory_mib")) is not None:
                mib = max(mib or 0, peak)
        return seconds, sampled, busy, joules, mib


def _describe(
    claims: int,
    seconds: float,
    uncertain: float,
    sampled: float,
    busy: float,
    joules: float | None,
    mib: float | None,
    running: int,
) -> dict[str, Any]:
    figures = (
        claims,
        round(seconds / 3600, 4),
        round(uncertain / 3600, 4),
        round(100 * busy / sampled, 1) if sampled else None,
        round((sampled - busy) / 3600, 4) if sampled else None,
        None if joules is None else round(joules / 3.6e6, 6),
        None if mib is None else round(mib),
        running,
    )
    return dict(zip(FIGURES, figures, strict=True))
