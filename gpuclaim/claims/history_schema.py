"""A line of the history. None means unknown.

Old lines are checked against these types too, so a new field belongs in a class with
`total=False`.
"""

from typing import Any, TypedDict


class _Figures(TypedDict, total=False):
    """What the holder measured of one GPU."""

    sampled_seconds: float | None
    utilization_percent: float | None
    peak_memory_mib: float | None
    energy_joules: float | None
    intruders: list[dict[str, Any]]


class _Part(TypedDict, total=False):
    """The fields that are there only for a MIG instance, or for a share."""

    fraction: float
    slice: str
    share_mib: int | None
    over_share: bool | None


class _Model(TypedDict, total=False):
    """A stored line may have no model."""

    model: str


class GpuUse(_Figures, _Part, _Model):
    """One of the claim's GPUs."""

    uuid: str


class _Details(TypedDict, total=False):
    """The fields that a report can do without."""

    scheduler: str
    shared: bool
    shown_as: str
    running: bool
    """It is never stored. A report makes such a line of each claim that has not ended."""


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
