"""A line of the history, as it is read. None means unknown.

Old lines must fit too, so a new field needs a default. A line with an impossible figure does not.
"""

from typing import Annotated

import msgspec
from msgspec import Meta

from gpuclaim.claims.history import VERSION

_Time = Annotated[float, Meta(ge=0, le=1e11)]
_Amount = Annotated[float, Meta(ge=0, le=1e18)]


class StoredFault(msgspec.Struct, gc=False, omit_defaults=True):
    """One kind of fault on one GPU, with when it last came."""

    kind: str
    xid: int | None
    cause: str
    blame: str
    count: int
    time: _Time


class StoredIntruder(msgspec.Struct, gc=False, omit_defaults=True):
    pid: int
    user: str | None = None


class GpuUse(msgspec.Struct, gc=False, omit_defaults=True):
    """One of the claim's GPUs, and what the monitor measured of it."""

    uuid: str
    index: str | None = None
    model: str | None = None
    memory_total_mib: _Amount | None = None
    sampled_seconds: _Amount | None = None
    utilization_percent: Annotated[float, Meta(ge=0, le=100)] | None = None
    peak_memory_mib: _Amount | None = None
    energy_joules: _Amount | None = None
    intruders: tuple[StoredIntruder, ...] = ()
    faults: tuple[StoredFault, ...] = ()
    fraction: Annotated[float, Meta(ge=0, le=1)] = 1.0
    """Less for a slice, a share or a shard."""
    slice: str | None = None
    share_mib: _Amount | None = None
    over_share: bool | None = None


class Line(msgspec.Struct, gc=False, omit_defaults=True):
    """One job's claim on one host. Times are seconds since 1970."""

    version: Annotated[int, Meta(ge=1, le=VERSION)]
    host: str
    job: str
    user: str | None
    start: _Time
    end: _Time
    end_is_upper_bound: bool
    gpus: list[GpuUse]
    shown_as: str | None = None
    name: str | None = None
    project: str | None = None
    queue: str | None = None
    ended_as_idle_seconds: int | None = None
    # These two are never stored. A node adds them to what it tells a report.
    running: bool = False
    """The claim has not ended."""
    gpus_on_host: int | None = None
    """Such a line has no job, and only says how many GPUs its host has."""

    def is_of(self, job: str) -> bool:
        """Whether the line is that job's. An array's id stands for all its tasks."""
        shown = self.shown_as or ""
        return job in (self.job, self.job.partition(".")[0], shown, shown.partition("_")[0])
