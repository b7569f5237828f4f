"""A line of the history. None means unknown.

Old lines are checked against these types too, so a new field belongs in a class with
`total=False`.
"""

from typing import TypedDict


class _Figures(TypedDict, total=False):
    """What the holder measured of one GPU."""

    sampled_seconds: float | None
    utilization_percent: float | None
    peak_memory_mib: float | None
    energy_joules: float | None


class _Part(TypedDict, total=False):
    """The fields that are there only for a MIG instance, or for a share."""

    fraction: float
    slice: str
    share_mib: int | None
    over_share: bool | None


class GpuUse(_Figures, _Part):
    """One of the claim's GPUs."""

    uuid: str


class _Details(TypedDict, total=False):
    """The fields that no report depends on."""

    scheduler: str
    shared: bool


class Line(_Details):
    """One job's claim on one host. Times are seconds since 1970."""

    version: int
    host: str
    job: str
    user: str | None
    start: float | None
    end: float
    end_is_upper_bound: bool
    gpus: list[GpuUse]
