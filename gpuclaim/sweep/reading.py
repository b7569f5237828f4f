"""Reads how a sweep's trials went, and what they reported. It changes nothing."""

import contextlib
import json
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpuclaim.base import files
from gpuclaim.base.errors import RequestError
from gpuclaim.base.text import suggestion
from gpuclaim.schedulers.watch import killed_by
from gpuclaim.sweep.folder import FAILED, INTERRUPTED, PENDING, SweepFolder
from gpuclaim.sweep.trials import Trials

Row = dict[str, Any]

MAX_RESULT = 1 << 20
_LAST_LINES, _LAST_BYTES = 5, 4096
_DEEPEST = 10
FIGURES = ("name", "status", "exit_status", "duration_seconds", "peak_gpu_memory_mib")


def rows(folder: SweepFolder, trials: Trials) -> Iterator[Row]:
    """Yields each trial's record with its `result`. A failure also has `cause` and `last_lines`."""
    job_logs, begun = folder.job_logs(), folder.begun()
    for number, trial in enumerate(trials):
        row: Row = {**dict.fromkeys(FIGURES), **trial._asdict(), "status": PENDING, "result": None}
        row["log"] = folder.log_path(trial.name)
        if trial.name in begun:
            row.update(folder.standing(trial.name), **_result(folder.trial_path(trial.name)))
        yield with_cause(row, job_logs.get(number))


def with_cause(row: Row, job_log: str | None, job_has_ended: bool = False) -> Row:
    """Adds why the trial has failed, or why its array job's task has left it unfinished."""
    if row["status"] == FAILED:
        status = row.get("exit_status") or 0
        cause = f"it {killed_by(-status).reason}" if status < 0 else f"exit status {status}"
        return {**row, "cause": row.get("cause", cause), "last_lines": _last_lines(row["log"])}
    if job_log and row["status"] == INTERRUPTED:
        cause = "its job was stopped, as by a time limit or a cancellation"
        return {**row, "cause": cause, "last_lines": _last_lines(row["log"])}
    if job_log and row["status"] == PENDING:
        lines = _last_lines(job_log)
        if job_has_ended or any(line.startswith("gpuclaim: ") for line in lines):
            never_ran = "" if os.path.exists(job_log) else "; it was cancelled or refused"
            cause = f"its job did not begin it{never_ran}"
            return {**row, "cause": cause, "log": job_log, "last_lines": lines}
    return row


def own_columns(trials: Sequence[Row]) -> dict[str, list[Any]]:
    """Returns a column for each parameter and result. A name that is taken gets a prefix."""
    columns: dict[str, list[Any]] = {}
    for part in ("parameters", "result"):
        records = [_flat(trial[part]) for trial in trials]
        for key in dict.fromkeys(key for record in records for key in record):
            header = key
            while header in columns or header in (*FIGURES, "cause", "log"):
                header = f"{part}.{header}"
            columns[header] = [record.get(key) for record in records]
    return columns


def ranked(trials: Sequence[Row], key: str) -> list[Row]:
    """Sorts by a column, or downwards for -KEY. Trials with no value there come last."""
    name = key.removeprefix("-")
    columns = {**{each: [t[each] for t in trials] for each in FIGURES}, **own_columns(trials)}
    if name not in columns:
        raise RequestError(f"sort: no trial has {name!r}{suggestion(name, columns)}")
    places, order = list(map(_place, columns[name])), []
    for kind in (float, str):
        alike = [n for n, place in enumerate(places) if isinstance(place, kind)]
        order += sorted(alike, key=places.__getitem__, reverse=name != key)
    return [trials[n] for n in order + [n for n, place in enumerate(places) if place is None]]


def _flat(values: Mapping[str, Any] | None, prefix: str = "") -> dict[str, Any]:
    """Returns nested values side by side, as in {"test.loss": 0.1}."""
    result = {}
    for key, value in (values or {}).items():
        is_nested = isinstance(value, dict) and prefix.count(".") < _DEEPEST
        result.update(_flat(value, f"{prefix}{key}.") if is_nested else {prefix + key: value})
    return result


def _place(value: object) -> Any:
    """Returns the value as a number if it is one, and otherwise as text. NaN has no place."""
    with contextlib.suppress(ValueError):
        return None if value is None or math.isnan(number := float(str(value))) else number
    return str(value)


def _result(trial_path: str) -> Row:
    """Returns the trial's `result`, or a `result_error`. JSON has no NaN, so that becomes null."""
    try:
        content = files.read_bytes(os.path.realpath(f"{trial_path}/result.json"), MAX_RESULT + 1)
        if len(content) > MAX_RESULT:
            return {"result_error": "larger than the limit of 1 MiB"}
        result = json.loads(content, parse_float=_finite, parse_constant=_finite)
    except FileNotFoundError:
        return {}
    except (OSError, ValueError, RecursionError) as error:
        return {"result_error": getattr(error, "strerror", None) or f"not valid JSON: {error}"}
    return {"result": result} if isinstance(result, dict) else {"result_error": "not a JSON object"}


def _finite(text: str) -> float | None:
    return float(text) if math.isfinite(float(text)) else None


def _last_lines(path: str) -> list[str]:
    with contextlib.suppress(OSError), files.opened(path) as fd:
        end = os.pread(fd, _LAST_BYTES, max(0, os.fstat(fd).st_size - _LAST_BYTES))
        return list(filter(str.strip, end.decode(errors="replace").splitlines()))[-_LAST_LINES:]
    return []
