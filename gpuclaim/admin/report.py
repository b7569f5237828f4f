"""Sums histories up, one line at a time."""

import glob
import gzip
import os
import time
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from datetime import datetime
from typing import Annotated, Any

import msgspec

from gpuclaim.base.errors import RequestError
from gpuclaim.base.units import parse_duration
from gpuclaim.lifecycle import history

_Seconds = Annotated[float, msgspec.Meta(ge=0, le=1e11)]
_LONGEST_LINE = 1 << 20


class _Gpu(msgspec.Struct, gc=False):
    uuid: str
    sampled_seconds: _Seconds | None = None
    utilization_percent: Annotated[float, msgspec.Meta(ge=0, le=100)] | None = None


class _Entry(msgspec.Struct, gc=False):
    version: Annotated[int, msgspec.Meta(ge=1, le=history.VERSION)]
    host: str
    job: str
    user: str | None
    start: _Seconds
    end: _Seconds
    end_is_upper_bound: bool
    gpus: list[_Gpu]


class _Total:
    __slots__ = ("busy", "claims", "measured", "seconds", "uncertain")

    def __init__(self) -> None:
        self.claims = 0
        self.seconds = self.uncertain = self.measured = self.busy = 0.0

    def describe(self) -> dict[str, Any]:
        return {
            "claims": self.claims,
            "gpu_hours": round(self.seconds / 3600, 4),
            "upper_bound_gpu_hours": round(self.uncertain / 3600, 4),
            "utilization_percent": round(100 * self.busy / self.measured, 1)
            if self.measured
            else None,
            "idle_gpu_hours": round((self.measured - self.busy) / 3600, 4)
            if self.measured
            else None,
        }


class Report:
    def __init__(self, by: str, since: float) -> None:
        self._by, self._since = by, since
        self._totals: dict[tuple[str | None, ...], _Total] = defaultdict(_Total)
        self.columns = {"user": ("user",), "job": ("job", "user"), "gpu": ("host", "gpu")}[by]
        self.skipped: dict[str, int] = {}
        """For each file, how many lines were torn, or are of a later version."""

    def read(self, path: str) -> None:
        decode = msgspec.json.Decoder(_Entry).decode
        for line in _lines(path):
            try:
                self._add(decode(line))
            except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                if not line.isspace():
                    self.skipped[path] = self.skipped.get(path, 0) + 1

    def _add(self, entry: _Entry) -> None:
        if entry.end < self._since:
            return
        start = max(entry.start, self._since)
        seconds, total = max(0.0, entry.end - start), None
        for gpu in entry.gpus:
            if total is None or self._by == "gpu":
                total = self._totals[self._key(entry, gpu)]
                total.claims += 1
            total.seconds += seconds
            measured = seconds
            if entry.end_is_upper_bound:
                total.uncertain += seconds
                # The job was over when its holder stopped sampling, long before anyone noticed.
                measured = max(0.0, min(seconds, entry.start + (gpu.sampled_seconds or 0) - start))
            if gpu.utilization_percent is not None:
                total.measured += measured
                total.busy += measured * gpu.utilization_percent / 100

    def _key(self, entry: _Entry, gpu: _Gpu) -> tuple[str | None, ...]:
        if self._by == "gpu":
            return entry.host, gpu.uuid
        return (entry.user,) if self._by == "user" else (entry.job, entry.user)

    def rows(self) -> Iterator[dict[str, Any]]:
        """Most GPU-hours first."""
        for key, total in sorted(self._totals.items(), key=lambda item: -item[1].seconds):
            yield {**dict(zip(self.columns, key, strict=True)), **total.describe()}


def _lines(path: str) -> Iterator[bytes]:
    try:
        with open(path, "rb") as raw:
            file = gzip.GzipFile(fileobj=raw) if raw.peek(2).startswith(b"\x1f\x8b") else raw
            if first := file.readline(_LONGEST_LINE).removeprefix(b"\xef\xbb\xbf"):
                yield first
            yield from iter(lambda: file.readline(_LONGEST_LINE), b"")
    except (OSError, EOFError, zlib.error) as error:
        raise RequestError(
            f"cannot read {path}: {getattr(error, 'strerror', '') or error}"
        ) from None


def summarise(paths: Sequence[str], by: str, since: str | None) -> Report:
    """Without `paths`, this node's history and its rotated copies."""
    if not (paths := paths or sorted(glob.glob(f"{history.PATH}*"))):
        raise RequestError(f"{history.PATH} does not exist: no job has ended on this node yet")
    report = Report(by, _parse_since(since) if since else 0)
    for path in {os.path.realpath(path): path for path in paths}.values():
        report.read(path)
    return report


def _parse_since(text: str) -> float:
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
