"""Hands out GPUs on Grid Engine, Slurm and shared workstations, and takes them back.

The names here and the modules that the manual describes are public. The rest may change.
"""

# Every hook imports this file, so it imports nothing, not even typing.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from gpuclaim.base.errors import (
        ConfigError,
        DriverError,
        GpuClaimError,
        NotEnoughGpusError,
        RequestError,
        SchedulerError,
        StateError,
        UnknownEndingError,
    )
    from gpuclaim.jobs.job import Job, find_job
    from gpuclaim.jobs.listing import JobInfo, list_jobs
    from gpuclaim.jobs.rendering import render
    from gpuclaim.jobs.submitting import submit
    from gpuclaim.user_claims.in_process import Claim, claim, current, release

__all__ = [
    "Claim",
    "ConfigError",
    "DriverError",
    "GpuClaimError",
    "Job",
    "JobInfo",
    "NotEnoughGpusError",
    "RequestError",
    "SchedulerError",
    "StateError",
    "UnknownEndingError",
    "claim",
    "current",
    "find_job",
    "list_jobs",
    "release",
    "render",
    "submit",
]

_HOMES = {
    "Claim": "gpuclaim.user_claims.in_process",
    "claim": "gpuclaim.user_claims.in_process",
    "current": "gpuclaim.user_claims.in_process",
    "release": "gpuclaim.user_claims.in_process",
    "render": "gpuclaim.jobs.rendering",
    "Job": "gpuclaim.jobs.job",
    "find_job": "gpuclaim.jobs.job",
    "JobInfo": "gpuclaim.jobs.listing",
    "list_jobs": "gpuclaim.jobs.listing",
    "submit": "gpuclaim.jobs.submitting",
    **{name: "gpuclaim.base.errors" for name in __all__ if name.endswith("Error")},
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'gpuclaim' has no attribute {name!r}")
    import importlib

    return getattr(importlib.import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return __all__
