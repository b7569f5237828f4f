"""Sums up claims, by user, project, queue, job, GPU, model or host."""

import operator
import sqlite3
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpuclaim.admin.report.selection import Period
from gpuclaim.base.errors import StateError
from gpuclaim.claims.history_lines import GpuUse, Line
from gpuclaim.node import models

GROUPINGS = {
    "user": ("user",),
    "project": ("project",),
    "queue": ("queue",),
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
JOB_LABELS = ("shown_as", "name")
"""What a job's row has after its figures."""
# The seconds that a single sample stands for. The history rounds them to 0.
_ONE_SAMPLE = 0.05
Row = dict[str, Any]


class Sums:
    """The figures of some claims. Times are in GPU-seconds, and None means unknown."""

    __slots__ = ("busy", "claims", "held", "joules", "mib", "running", "sampled", "uncertain")

    def __init__(self) -> None:
        self.claims = self.running = 0
        self.held = self.uncertain = self.sampled = self.busy = 0.0
        self.joules: float | None = None
        self.mib: float | None = None

    def add(self, line: Line, gpus: Sequence[GpuUse], period: Period) -> None:
        """Adds the part of these GPUs' use that lies in the period. It runs for every line."""
        since, until = period
        start, end = line.start, line.end
        first, last = start if start > since else since, end if end < until else until
        held = last - first if last > first else 0.0
        self.claims += 1
        self.running += line.running
        for gpu in gpus:
            fraction = gpu.fraction
            self.held += fraction * held
            if line.end_is_upper_bound:
                self.uncertain += fraction * held
            # The samples cover the claim's first `span` seconds.
            if (span := gpu.sampled_seconds or _ONE_SAMPLE) > end - start:
                span = end - start
            if (watched := (start + span if start + span < last else last) - first) < 0:
                watched = 0.0
            if (percent := gpu.utilization_percent) is not None:
                self.sampled += fraction * watched
                self.busy += fraction * watched * percent / 100
            if (energy := gpu.energy_joules) is not None:
                self.joules = (self.joules or 0) + (energy * watched / span if span > 0 else energy)
            if (peak := gpu.peak_memory_mib) is not None and peak >= (self.mib or 0):
                self.mib = peak

    def merge(self, other: "Sums", are_new_claims: bool = True) -> None:
        self.claims += other.claims * are_new_claims
        self.running += other.running * are_new_claims
        self.held += other.held
        self.uncertain += other.uncertain
        self.sampled += other.sampled
        self.busy += other.busy
        if other.joules is not None:
            self.joules = (self.joules or 0) + other.joules
        if other.mib is not None:
            self.mib = max(self.mib or 0, other.mib)

    def describe(self) -> Row:
        figures = (
            self.claims,
            round(self.held / 3600, 4),
            round(self.uncertain / 3600, 4),
            round(100 * self.busy / self.sampled, 1) if self.sampled else None,
            round((self.sampled - self.busy) / 3600, 4) if self.sampled else None,
            None if self.joules is None else round(self.joules / 3.6e6, 6),
            None if self.mib is None else round(self.mib),
            self.running,
        )
        return dict(zip(FIGURES, figures, strict=True))


class Totals:
    """The sums by a field that each line has."""

    def __init__(self, by: str, period: Period) -> None:
        self.by, self._period = by, period
        self._name_of = operator.attrgetter(GROUPINGS[by][0])
        self._groups: dict[Any, Sums] = defaultdict(Sums)

    def add(self, line: Line) -> None:
        self._groups[self._name_of(line)].add(line, line.gpus, self._period)

    def rows(self) -> Iterator[Row]:
        """Yields the groups, most GPU-hours first."""
        for names, sums in self.groups():
            yield dict(zip(GROUPINGS[self.by], names, strict=True)) | sums.describe()

    def groups(self) -> list[tuple[tuple[str | None, ...], Sums]]:
        return sorted(self._by_names().items(), key=lambda group: (-group[1].held, str(group[0])))

    def overall(self) -> Sums:
        total = Sums()
        for sums in self._groups.values():
            total.merge(sums)
        return total

    def _by_names(self) -> dict[tuple[str | None, ...], Sums]:
        return {(name,): sums for name, sums in self._groups.items()}


class _TotalsOfGpus(Totals):
    """The sums by GPU or by model, for which a claim may be in several rows."""

    def __init__(self, by: str, period: Period, model_names: Mapping[str, str]) -> None:
        super().__init__("host", period)
        self.by, self._model_names = by, model_names
        self._models: dict[str, str] = {}
        self._sets: dict[tuple[str, ...], list[Sums]] = {}
        """For each host and set of GPUs that claims have had, the sums of each of those GPUs."""

    def add(self, line: Line) -> None:
        if (key := (line.host, *[gpu.uuid for gpu in line.gpus])) not in self._sets:
            self._sets[key] = [Sums() for _ in line.gpus]
        for gpu, sums in zip(line.gpus, self._sets[key], strict=True):
            sums.add(line, (gpu,), self._period)
            if gpu.model:  # A line may have none, but another may tell that of the same GPU.
                self._models[gpu.uuid] = gpu.model

    def overall(self) -> Sums:
        total = Sums()
        for each in self._sets.values():
            for place, sums in enumerate(each):
                total.merge(sums, are_new_claims=not place)
        return total

    def _by_names(self) -> dict[tuple[str | None, ...], Sums]:
        rows: dict[tuple[str | None, ...], Sums] = defaultdict(Sums)
        for (host, *uuids), each in self._sets.items():
            names = [self._names(host, uuid) for uuid in uuids]
            for place, (name, sums) in enumerate(zip(names, each, strict=True)):
                rows[name].merge(sums, are_new_claims=name not in names[:place])
        return rows

    def _names(self, host: str, uuid: str) -> tuple[str | None, ...]:
        if self.by == "gpu":
            return host, uuid
        return (models.short_name(self._models.get(uuid), self._model_names),)


class _TotalsOfJobs(Totals):
    """The sums by job. A temporary SQLite file sorts them, since they may be millions."""

    _COLUMNS = "claims, running, held, uncertain, sampled, busy, joules, mib"

    def __init__(self, period: Period) -> None:
        super().__init__("host", period)
        self.by, self._database = "job", sqlite3.connect("")
        self._values_of = operator.attrgetter(*self._COLUMNS.split(", "))
        self._run(f"CREATE TABLE claims (job, user, shown_as, name, {self._COLUMNS})")

    def add(self, line: Line) -> None:
        super().add(line)
        (sums := Sums()).add(line, line.gpus, self._period)
        values = (line.job, line.user, line.shown_as, line.name, *self._values_of(sums))
        self._run("INSERT INTO claims VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)", values)

    def rows(self) -> Iterator[Row]:
        self._run("""
            CREATE TABLE IF NOT EXISTS jobs AS SELECT job, user, max(shown_as), max(name),
                sum(claims), sum(running), total(held) AS seconds, total(uncertain),
                total(sampled), total(busy), sum(joules), max(mib)
            FROM claims GROUP BY 1, 2 ORDER BY seconds DESC, 1, 2
        """)
        for job, user, shown_as, name, *values in self._run("SELECT * FROM jobs"):
            sums = Sums()
            for column, value in zip(self._COLUMNS.split(", "), values, strict=True):
                setattr(sums, column, value)
            labels = {"shown_as": shown_as or job, "name": name}
            yield {"job": job, "user": user, **sums.describe(), **labels}

    def _run(self, statement: str, values: Sequence[object] = ()) -> sqlite3.Cursor:
        try:
            return self._database.execute(statement, values)
        except sqlite3.OperationalError as error:
            raise StateError(
                f"cannot sum up: {error}", "set TMPDIR to a folder with room"
            ) from None


def totals_by(by: str, period: Period, model_names: Mapping[str, str]) -> Totals:
    if by in ("gpu", "model"):
        return _TotalsOfGpus(by, period, model_names)
    return _TotalsOfJobs(period) if by == "job" else Totals(by, period)
