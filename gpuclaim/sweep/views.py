"""A sweep's results as a table, CSV, JSON or points: one row for each trial, or each mean."""

import abc
import itertools
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from gpuclaim.base.units import format_duration
from gpuclaim.sweep import columns, git
from gpuclaim.sweep.columns import COMMIT, OTHERS, number
from gpuclaim.sweep.folder import SUCCEEDED
from gpuclaim.sweep.means import Mean
from gpuclaim.sweep.placeholders import items_of
from gpuclaim.sweep.reading import FIGURES, Row
from gpuclaim.sweep.results import MEASURES, Results, Setting

Line = TypeVar("Line", Row, Setting)

HEADERS = ("Trial", "Status", "Exit", "Time", "Peak MiB")
_TABLE_COLUMNS, _CSV_COLUMNS = 40, 200
_WIDEST = 40
_PARTS = ("mean", "spread", "count")


class Table(NamedTuple):
    """What a terminal shows."""

    headers: list[str]
    rows: list[list[str | None]]
    keys: int
    """How many of the first columns it takes to name a row."""
    failures: list[Row]
    remark: str


class Point(NamedTuple):
    """One trial, or the mean of several, as a plot shows it."""

    parameters: Mapping[str, str]
    value: float
    """It may be NaN or infinite."""
    spread: float | None
    succeeded: bool
    """False for a trial that has failed or is unfinished, and for a mean that lacks trials."""


def of(results: Results, top: int | None) -> "View[Any]":
    return MeansView(results, top) if results.mean_over else TrialsView(results, top)


class View(abc.ABC, Generic[Line]):
    """What the two kinds of view have in common."""

    noun: str
    """The key under which JSON has the rows."""

    def __init__(self, results: Results, top: int | None) -> None:
        self._results, self._top = results, top
        self._parameters = list(map(columns.parameter_header, results.parameters))
        self._csv_keys = self._with_sort_key(results.keys.columns(_CSV_COLUMNS))
        keys = results.keys.columns(_TABLE_COLUMNS)
        self._table_keys = self._with_sort_key(keys[:_TABLE_COLUMNS])

    @abc.abstractmethod
    def json_rows(self) -> Iterator[dict[str, Any]]: ...

    @abc.abstractmethod
    def csv_headers(self) -> list[str]: ...

    @abc.abstractmethod
    def csv_rows(self) -> Iterator[list[object]]: ...

    @abc.abstractmethod
    def _all_lines(self) -> Iterator[Line]: ...

    @abc.abstractmethod
    def _empty_table(self) -> Table: ...

    @abc.abstractmethod
    def _add(self, line: Line, table: Table) -> None: ...

    @abc.abstractmethod
    def _point(self, line: Line, key: str) -> Point | None: ...

    def table(self) -> Table:
        table = self._empty_table()
        for line in self._lines():
            self._add(line, table)
        return table

    def points(self, key: str) -> list[Point]:
        """Returns each row that has a number there, also those that `top` leaves out."""
        return list(filter(None, (self._point(line, key) for line in self._all_lines())))

    def _lines(self) -> Iterator[Line]:
        return itertools.islice(self._all_lines(), self._top)

    def _with_sort_key(self, keys: list[str]) -> list[str]:
        key = self._results.key
        return keys if key is None or key in (*keys, *FIGURES, *self._parameters) else [key, *keys]

    def _leaves_out(self, keys: Sequence[str]) -> bool:
        counted = self._results.keys
        return not counted.is_complete or not set(keys).issuperset(counted)

    def _remark(self) -> str:
        is_cut = self._leaves_out(self._table_keys)
        return "There are more results than columns; --csv and --json have all." if is_cut else ""

    def _parameter_values(self, given: Mapping[str, Any]) -> list[Any]:
        return [_plain(given.get(name)) for name in self._results.parameters]

    def _plotted_parameters(self, given: Mapping[str, Any]) -> dict[str, str]:
        names = (name for name in self._results.parameters if given.get(name) is not None)
        return {name: ",".join(items_of(given[name])) or "[]" for name in names}


class TrialsView(View[Row]):
    """One row for each trial."""

    noun = "trials"

    def json_rows(self) -> Iterator[dict[str, Any]]:
        return (_strict(row, "result") for row in self._lines())

    def csv_headers(self) -> list[str]:
        others = [OTHERS] if self._leaves_out(self._csv_keys) else []
        commit = [COMMIT] if self._results.commits else []
        return [*FIGURES, *self._parameters, *self._csv_keys, *others, "cause", "log", *commit]

    def csv_rows(self) -> Iterator[list[object]]:
        last = self.csv_headers()[len(FIGURES) + len(self._parameters) + len(self._csv_keys) :]
        for row in self._lines():
            values = self._results.result_values(row)
            own = [_plain(values.pop(key, None)) for key in self._csv_keys]
            rest = {**row, OTHERS: _plain(values or None), COMMIT: _commit(row)}
            first = [*map(row.get, FIGURES), *self._parameter_values(row["parameters"])]
            yield [*first, *own, *map(rest.get, last)]

    def _all_lines(self) -> Iterator[Row]:
        return self._results.rows()

    def _empty_table(self) -> Table:
        commit = ["Commit"] if len(self._results.commits) > 1 else []
        headers = [*HEADERS, *commit, *self._parameters, *self._table_keys]
        return Table(headers, [], 1, [], self._remark())

    def _add(self, line: Row, table: Table) -> None:
        commit = [_commit(line)] if len(self._results.commits) > 1 else []
        values = map(self._results.result_values(line).get, self._table_keys)
        own = map(_short, [*self._parameter_values(line["parameters"]), *values])
        table.rows.append([*figures(line), *commit, *own])
        table.failures.extend(_failures([line]))

    def _point(self, line: Row, key: str) -> Point | None:
        value = number(line[key] if key in MEASURES else self._results.result_values(line).get(key))
        if value is None:
            return None
        parameters = self._plotted_parameters(line["parameters"])
        return Point(parameters, value, None, line["status"] == SUCCEEDED)


class MeansView(View[Setting]):
    """One row for each setting."""

    noun = "settings"

    def json_rows(self) -> Iterator[dict[str, Any]]:
        for setting in self._lines():
            row = {"parameters": setting.parameters, "succeeded": setting.succeeded}
            row["trials"] = [trial["name"] for trial in setting.trials]
            row["means"] = _as_json(setting.means.items())
            yield _strict(row, "means")

    def csv_headers(self) -> list[str]:
        keys = [*MEASURES, *self._csv_keys]
        own = [f"{key}.{part}" for key in keys for part in _PARTS]
        others = [OTHERS] if self._leaves_out(self._csv_keys) else []
        return [*self._parameters, "trials.all", "trials.succeeded", *own, *others]

    def csv_rows(self) -> Iterator[list[object]]:
        has_others = self._leaves_out(self._csv_keys)
        for setting in self._lines():
            row = self._parameter_values(setting.parameters)
            row += [len(setting.trials), setting.succeeded]
            for key in (*MEASURES, *self._csv_keys):
                row += setting.means.pop(key, (None, None, 0))
            yield [*row, _plain(_as_json(setting.means.items()) or None)] if has_others else row

    def _all_lines(self) -> Iterator[Setting]:
        return self._results.settings()

    def _shown_keys(self) -> list[str]:
        return [key for key in MEASURES if key == self._results.key] + self._table_keys

    def _empty_table(self) -> Table:
        headers = [*self._parameters, "Succeeded", *self._shown_keys()]
        return Table(headers, [], max(1, len(self._parameters)), [], self._remark())

    def _add(self, line: Setting, table: Table) -> None:
        parameters = map(_short, self._parameter_values(line.parameters))
        means = (_spread(line.means.get(key), line.succeeded) for key in self._shown_keys())
        table.rows.append([*parameters, f"{line.succeeded} of {len(line.trials)}", *means])
        table.failures.extend(_failures(line.trials))

    def _point(self, line: Setting, key: str) -> Point | None:
        if not (mean := line.means.get(key)):
            return None
        parameters = self._plotted_parameters(line.parameters)
        return Point(parameters, mean.mean, mean.spread, mean.trials == len(line.trials))


def figures(row: Row) -> list[str | None]:
    """Returns what goes under HEADERS."""
    seconds = row.get("duration_seconds")
    taken = None if seconds is None else format_duration(seconds)
    status, peak = map(_short, (row.get("exit_status"), row.get("peak_gpu_memory_mib")))
    return [row["name"], row["status"], status, taken, peak]


def _failures(rows: Iterable[Row]) -> list[Row]:
    return [{**row, "result": None} for row in rows if "cause" in row]


def _commit(row: Row) -> str | None:
    return git.describe(row["git"]) if row.get("git") else None


def _as_json(means: Iterable[tuple[str, Mean]]) -> dict[str, Any]:
    return {key: dict(zip(_PARTS, mean, strict=True)) for key, mean in means}


def _strict(row: dict[str, Any], part: str) -> dict[str, Any]:
    """JSON has no NaN or infinity. They become null, and `not_finite` says which was where."""
    try:
        json.dumps(row[part], allow_nan=False)
    except ValueError:
        not_finite: dict[str, str] = {}
        return {
            **row,
            part: columns.strict_json(row[part], "", not_finite),
            "not_finite": not_finite,
        }
    return row


def _spread(mean: Mean | None, succeeded: int) -> str | None:
    """Returns "0.5 ± 0.02", and the count if some successes have not reported it."""
    if not mean:
        return None
    spread = f" ± {mean.spread:.2g}" if mean.spread is not None and mean.spread >= 0 else ""
    return f"{mean.mean:.6g}{spread}" + (f" (n={mean.trials})" if mean.trials < succeeded else "")


def _plain(value: object) -> object:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list | dict | bool) else value


def _short(value: object) -> str | None:
    if value is None or isinstance(value, float):
        return None if value is None else f"{value:.6g}"
    text = str(_plain(value[:_WIDEST] if isinstance(value, list) else value))
    return f"{text[: _WIDEST - 1]}…" if len(text) > _WIDEST else text
