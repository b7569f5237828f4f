"""Which claims a report covers, and which part of their time."""

import math
import re
import time
from collections.abc import Collection
from datetime import date, datetime, timedelta
from typing import NamedTuple

from gpuclaim.base.errors import RequestError
from gpuclaim.base.text import short_host
from gpuclaim.base.units import parse_duration
from gpuclaim.claims.history_schema import Line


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
