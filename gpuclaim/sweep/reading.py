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
from gpuclaim.sweep.folder import FAILED, PENDING, SweepFolder
from gpuclaim.sweep.trials import Trials

Row = dict[str, Any]

MAX_RESULT = 1 << 20
_LAST_LINES, _LAST_BYTES = 5, 4096
_FIGURES = ("name", "status", "exit_status", "started", "duration_seconds", "peak_gpu_memory_mib")


def rows(folder: SweepFolder, trials: Trials) -> Iterator[Row]:
    """Yields each trial's record with its `result`. A failure also has `cause` and `last_lines`."""
    job_logs, begun = folder.job_logs(), folder.begun()
    for number, trial in enumerate(trials):
        row: Row = {**dict.fromkeys(_FIGURES), **trial._asdict(), "status": PENDING, "result": None}
        row["log"] = folder.log_path(trial.name)
        if trial.name in begun:
            row.update(folder.standing(trial.name), **_result(folder.trial_path(trial.name)))
        yield with_cause(row, job_logs.get(number))


def with_cause(row: Row, job_log: str | None) -> Row:
    """Adds why the trial has failed, or why its array job's task did not begin it."""
    if row["status"] == FAILED:
        status = row.get("exit_status") or 0
        cause = f"it {killed_by(-status).reason}" if status < 0 else f"exit status {status}"
        return {**row, "cause": row.get("cause", cause), "last_lines": _last_lines(row["log"])}
    lines = _last_lines(job_log) if job_log and row["status"] == PENDING else []
    if any(line.startswith("gpuclaim: ") for line in lines):
        return {**row, "cause": "its job did not begin it", "log": job_log, "last_lines": lines}
    return row


def flat(values: Mapping[str, Any] | None, prefix: str = "") -> dict[str, Any]:
    """Returns nested values side by side, as in {"test.loss": 0.1}."""
    result = {}
    for key, value in (values or {}).items():
        is_nested = isinstance(value, dict) and prefix.count(".") < 10
        result.update(flat(value, f"{prefix}{key}.") if is_nested else {prefix + key: value})
    return result


def ranked(trials: Sequence[Row], key: str) -> list[Row]:
    """Sorts by a result, a parameter or a figure, downwards for -KEY. Those without come last."""
    name = key.removeprefix("-")
    known = [
        {**{k: t[k] for k in _FIGURES}, **t["parameters"], **flat(t["result"])} for t in trials
    ]
    if name not in (keys := {each for values in known for each in values}):
        raise RequestError(f"sort: no trial has {name!r}{suggestion(name, keys)}")
    places = [_place(values.get(name)) for values in known]
    order = []
    for kind in (float, str):
        alike = [n for n, place in enumerate(places) if isinstance(place, kind)]
        order += sorted(alike, key=places.__getitem__, reverse=name != key)
    return [trials[n] for n in order + [n for n, place in enumerate(places) if place is None]]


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
