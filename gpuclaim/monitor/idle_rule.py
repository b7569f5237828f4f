"""When an idle job gets its last warning, and when it is ended. Times are by the calendar."""

import math
import re
from collections.abc import Iterable
from typing import Literal, NamedTuple

from gpuclaim.config import Config
from gpuclaim.schedulers.control import JobFacts


class IdlePeriod(NamedTuple):
    """A time throughout which all of a job's GPUs, on one host or on all, have been idle.

    It stays true whatever happens later, so a host's note of one can be old, but never wrong.
    """

    since: float
    until: float

    @property
    def seconds(self) -> float:
        return self.until - self.since

    def as_note(self) -> str:
        return f"{math.ceil(self.since)}-{math.floor(self.until)}"


def of_whole_job(here: IdlePeriod, notes: Iterable[str]) -> IdlePeriod | None:
    """Returns the time for which every host was idle, or None unless each has left a note."""
    periods = [here]
    for note in notes:
        if not (times := re.fullmatch(r"([0-9]{1,12})-([0-9]{1,12})", note)):
            return None
        periods.append(IdlePeriod(int(times[1]), int(times[2])))
    return IdlePeriod(max(each.since for each in periods), min(each.until for each in periods))


def is_exempt(user: str | None, facts: JobFacts, settings: Config) -> bool:
    return (
        user in settings.idle_exempt_users
        or facts.project in settings.idle_exempt_projects
        or not set(facts.queues).isdisjoint(settings.idle_exempt_queues)
        or facts.has_other_parts
    )


class Limit(NamedTuple):
    """The site's `idle_limit`, with its `idle_warning`."""

    seconds: float
    warning: float | None

    @property
    def warns_after(self) -> float:
        return self.warning if self.warning and self.warning < self.seconds else self.seconds / 2

    @property
    def grace(self) -> float:
        """It counts from the warning, however late that comes."""
        return self.seconds - self.warns_after

    def step(self, period: IdlePeriod, warned: float | None) -> Literal["warn", "end"] | None:
        """Returns what is due for a job that was last `warned` at that time."""
        if warned is None or warned < period.since:  # It has worked since.
            return "warn" if period.seconds >= self.warns_after else None
        is_over = period.seconds >= self.seconds and period.until >= warned + self.grace
        return "end" if is_over else None
