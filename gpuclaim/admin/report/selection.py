"""Which lines of the history count: those of a period and of some users, and each claim once."""

import math
import re
import time
from collections.abc import Collection, Iterable, Iterator
from datetime import date, datetime, timedelta
from typing import NamedTuple

from gpuclaim.base.errors import RequestError
from gpuclaim.base.text import short_host
from gpuclaim.base.units import parse_duration
from gpuclaim.claims.history_lines import Line


class Period(NamedTuple):
    """From `since` up to `until`, in seconds since 1970."""

    since: float = 0
    until: float = math.inf


class Selection(NamedTuple):
    """An empty collection selects all."""

    period: Period = Period()
    users: Collection[str] = ()
    jobs: Collection[str] = ()
    hosts: Collection[str] = ()
    """Short names."""

    def pick(self, lines: Iterable[Line]) -> Iterator[Line]:
        """Yields the selected lines, and those that only tell of a selected host."""
        (since, until), users, jobs, hosts = self
        for line in lines:
            if hosts and short_host(line.host) not in hosts:
                continue
            if not line.gpus or (
                line.start < until
                and (line.end > since or line.start >= since)
                and (not users or line.user in users)
                and (not jobs or any(map(line.is_of, jobs)))
            ):
                yield line


def once_each(lines: Iterable[Line]) -> Iterator[Line]:
    """Yields one line for each claim: its epilog's, or else the one that has it end soonest."""
    seen: set[int] = set()
    uncertain: dict[int, Line] = {}
    for line in lines:
        if (claim := hash((line.host, line.job, line.user, line.start))) in seen:
            continue
        if line.running or line.end_is_upper_bound:
            uncertain[claim] = min(uncertain.get(claim, line), line, key=lambda each: each.end)
        else:
            seen.add(claim)
            yield line
    yield from (line for claim, line in uncertain.items() if claim not in seen)


def parse_period(since: str | None, until: str | None, month: str | None) -> Period:
    """Returns the period that the options name. Dates are in local time."""
    if month is not None:
        if since or until:
            raise RequestError("month: it is a period of its own; leave out --since and --until")
        return _parse_month(month)
    period = Period(
        max(0, _parse_time("since", since)) if since else 0,
        _parse_time("until", until) if until else math.inf,
    )
    if period.until <= period.since:
        raise RequestError("until: it must be later than --since")
    return period


def _parse_month(text: str) -> Period:
    last_month = date.today().replace(day=1) - timedelta(days=1)
    named = {"last": f"{last_month:%Y-%m}", "this": f"{date.today():%Y-%m}"}.get(text, text)
    if not (match := re.fullmatch(r"([12][0-9]{3})-(0?[1-9]|1[0-2])", named)):
        raise RequestError(f"month: {text!r} is neither a month such as 2026-01 nor 'last'")
    year, month = int(match[1]), int(match[2])
    following = datetime(year + month // 12, month % 12 + 1, 1)
    return Period(datetime(year, month, 1).timestamp(), following.timestamp())


def _parse_time(option: str, text: str) -> float:
    """Returns the time that a date, or a duration before now, stands for. Either day counts."""
    try:
        if "-" in text:
            is_last_day = option == "until" and re.fullmatch(r"[0-9]{4}-[0-9]{2}-[0-9]{2}", text)
            return (datetime.fromisoformat(text) + timedelta(days=bool(is_last_day))).timestamp()
        if not text.isdigit():
            return time.time() - parse_duration(text)
    except (ValueError, OverflowError):
        pass
    raise RequestError(
        f"{option}: {text!r} is neither a duration such as 30d nor a date such as 2026-01-31"
    )
