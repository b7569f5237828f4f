"""Sums lines up. A temporary SQLite file does the sorting, so memory does not grow with them."""

import sqlite3
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from gpuclaim.admin.report.selection import Period
from gpuclaim.base.errors import StateError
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
        # A line of 0.1.0's has no model, but another line may tell that of the same GPU.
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
