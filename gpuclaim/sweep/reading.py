"""Reads how each of a sweep's trials went, and what it reported. It changes nothing."""

import json
import os
from collections import Counter
from typing import Any

from gpuclaim.base import files
from gpuclaim.schedulers.watch import killed_by
from gpuclaim.sweep.folder import FAILED, INTERRUPTED, PENDING, SweepFolder
from gpuclaim.sweep.grid import Trial
from gpuclaim.sweep.trials import Trials

Row = dict[str, Any]
"""A trial's record with its `log` and its `result`. A failure has `cause` and `last_lines`."""

MAX_RESULT = 1 << 20
_LAST_LINES, _LAST_BYTES = 5, 4096
FIGURES = ("name", "status", "exit_status", "duration_seconds", "peak_gpu_memory_mib")


def statuses(folder: SweepFolder, trials: Trials) -> dict[str, str]:
    """Returns each trial's status, by its name."""
    begun = folder.begun()
    return {
        name: folder.standing(name).get("status", PENDING) if name in begun else PENDING
        for name in trials.names()
    }


def row_of(
    folder: SweepFolder, trial: Trial, has_begun: bool, job_log: str | None
) -> tuple[Row, bytes]:
    """Returns the trial's row, and the bytes of its result.json."""
    row: Row = {**dict.fromkeys(FIGURES), **trial._asdict(), "status": PENDING, "result": None}
    row["log"], content = f"{folder.trial_path(trial.name)}/output.log", b""
    if has_begun:
        row.update(folder.standing(trial.name), log=folder.log_path(trial.name))
        try:
            content = files.read_bytes(folder.result_path(trial.name), MAX_RESULT + 1, follow=True)
            row["result"] = _parse_result(content)
        except FileNotFoundError:
            pass
        except (OSError, ValueError) as error:
            row["result_error"] = getattr(error, "strerror", None) or str(error)
    return with_cause(row, job_log), content


def with_cause(row: Row, job_log: str | None, job_has_ended: bool = False) -> Row:
    """Adds why the trial has failed, or has been left unfinished."""
    if row["status"] == FAILED or "cause" in row:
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


def _parse_result(content: bytes) -> dict[str, Any]:
    if len(content) > MAX_RESULT:
        raise ValueError("larger than the limit of 1 MiB")
    try:
        result = json.loads(content, object_pairs_hook=_object)
    except (json.JSONDecodeError, UnicodeDecodeError, RecursionError) as error:
        raise ValueError(f"not valid JSON: {error}") from None
    if not isinstance(result, dict):
        raise ValueError("not a JSON object")
    return result


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(made := dict(pairs)) < len(pairs):
        ((key, times),) = Counter(key for key, _ in pairs).most_common(1)
        raise ValueError(f"it has {times} values for {key!r}")
    return made


def _last_lines(log: str) -> list[str]:
    return list(filter(str.strip, files.read_tail(log, _LAST_BYTES).splitlines()))[-_LAST_LINES:]
