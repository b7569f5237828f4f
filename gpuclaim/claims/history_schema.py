"""A line of the history. None means unknown.

Old lines are checked against these types too, so a new field has to be `NotRequired`.
"""

from typing import Any

from typing_extensions import NotRequired, Required, TypedDict


class FaultSummary(TypedDict):
    """One kind of fault on one GPU, and how often it came. `status` has these fields too."""

    kind: str
    xid: int | None
    cause: str
    blame: str
    count: int


class FaultEntry(FaultSummary):
    """A fault, with when it last came."""

    time: float


class GpuUse(TypedDict, total=False):
    """One of the claim's GPUs, and what the monitor measured of it."""

    uuid: Required[str]
    model: str
    sampled_seconds: float | None
    utilization_percent: float | None
    peak_memory_mib: float | None
    energy_joules: float | None
    intruders: list[dict[str, Any]]
    faults: list[FaultEntry]
    # These are there only for a MIG instance, or for a share.
    fraction: float
    slice: str
    share_mib: int | None
    over_share: bool | None


class Line(TypedDict):
    """One job's claim on one host. Times are seconds since 1970."""

    version: int
    host: str
    job: str
    user: str | None
    start: float | None
    end: float
    end_is_upper_bound: bool
    gpus: list[GpuUse]
    scheduler: NotRequired[str]
    shared: NotRequired[bool]
    shown_as: NotRequired[str]
    ended_as_idle_seconds: NotRequired[int]
    running: NotRequired[bool]
    """It is never stored. A report makes such a line of each claim that has not ended."""
