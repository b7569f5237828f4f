"""Sums histories up, one line at a time."""

import glob
import os
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from fileinput import hook_compressed
from typing import Any

import msgspec

from gpuclaim.base.errors import RequestError
from gpuclaim.base.units import parse_duration
from gpuclaim.claims import history
from gpuclaim.claims.history_schema import GpuUse, Line

_LONGEST_LINE = 1 << 20
_LATEST = 1e11


class _Total:
    """One row's sums, in GPU-seconds."""

    __slots__ = ("busy", "claims", "measured", "seconds", "uncertain")

    def __init__(self) -> None:
        self.claims = 0
        self.seconds = self.uncertain = self.measured = self.busy = 0.0

    def describe(self) -> dict[str, Any]:
        busy, measured = self.busy, self.measured
        return {
            "claims": self.claims,
            "gpu_hours": round(self.seconds / 3600, 4),
            "upper_bound_gpu_hours": round(self.uncertain / 3600, 4),
            "utilization_percent": round(100 * busy / measured, 1) if measured else None,
            "idle_gpu_hours": round((measured - busy) / 3600, 4) if measured else None,
        }


class UsageReport:
    """Totals by user, job or GPU, of the part of each claim that lies after `since`."""

    def __init__(self, by: str, since: float) -> None:
        self._by, self._since = by, since
        self._totals: dict[tuple[str | None, ...], _Total] = defaultdict(_Total)
        self.columns = {"user": ("user",), "job": ("job", "user"), "gpu": ("host", "gpu")}[by]
        self.skipped: dict[str, int] = {}
        """For each file, how many lines were torn, or are of a later version."""

    def read(self, path: str) -> None:
        decode = msgspec.json.Decoder(Line).decode
        for text in _lines(path):
            try:
                self._add(decode(text))
            except (ValueError, msgspec.DecodeError, RecursionError):
                if not text.isspace():
                    self.skipped[path] = self.skipped.get(path, 0) + 1

    def _add(self, line: Line) -> None:
        """Counts the line, or raises ValueError and counts none of it."""
        began, end = line["start"], line["end"]
        known_version = 1 <= line["version"] <= history.VERSION
        if began is None or not (known_version and 0 <= began <= _LATEST and 0 <= end <= _LATEST):
            raise ValueError
        for gpu in line["gpus"]:
            busy, fraction = gpu.get("utilization_percent") or 0, gpu.get("fraction", 1)
            if not (0 <= busy <= 100 and 0 <= fraction <= 1):
                raise ValueError
        if end < self._since:
            return
        start = max(began, self._since)
        seconds, total = max(0.0, end - start), None
        for gpu in line["gpus"]:
            if total is None or self._by == "gpu":
                total = self._totals[self._key(line, gpu)]
                total.claims += 1
            fraction = gpu.get("fraction", 1)  # A slice or a share counts as its part of the GPU.
            total.seconds += fraction * seconds
            measured = seconds
            if line["end_is_upper_bound"]:
                total.uncertain += fraction * seconds
                # The job was over when its holder stopped sampling, long before anyone noticed.
                measured = max(0.0, min(seconds, began + (gpu.get("sampled_seconds") or 0) - start))
            if (percent := gpu.get("utilization_percent")) is not None:
                total.measured += fraction * measured
                total.busy += fraction * measured * percent / 100

    def _key(self, line: Line, gpu: GpuUse) -> tuple[str | None, ...]:
        if self._by == "gpu":
            return line["host"], gpu["uuid"]
        return (line["user"],) if self._by == "user" else (line["job"], line["user"])

    def rows(self) -> Iterator[dict[str, Any]]:
        """Yields the totals, most GPU-hours first."""
        for key, total in sorted(self._totals.items(), key=lambda item: -item[1].seconds):
            yield {**dict(zip(self.columns, key, strict=True)), **total.describe()}


def _lines(path: str) -> Iterator[str]:
    """Yields the lines of a file, which is compressed if its name ends in .gz or .bz2."""
    try:
        with hook_compressed(path, "r", encoding="utf-8-sig", errors="surrogateescape") as file:
            yield from iter(lambda: file.readline(_LONGEST_LINE), "")
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", "") or error
        raise RequestError(f"cannot read {path}: {cause}") from None


def summarise(paths: Sequence[str], by: str, since: str | None) -> UsageReport:
    """Sums up the files, or else this node's history and its rotated copies."""
    if not (paths := paths or sorted(glob.glob(f"{history.PATH}*"))):
        raise RequestError(f"{history.PATH} does not exist: no job has ended on this node yet")
    report = UsageReport(by, _parse_since(since) if since else 0)
    for path in {os.path.realpath(path): path for path in paths}.values():
        report.read(path)
    return report


def _parse_since(text: str) -> float:
    """Returns the time that a date, or a duration before now, stands for."""
    try:
        if "-" in text:
            return datetime.fromisoformat(text).timestamp()
        if not text.isdigit():
            return time.time() - parse_duration(text)
    except ValueError:
        pass
    raise RequestError(
        f"since: {text!r} is neither a duration such as 30d nor a date such as 2026-01-31"
    )
