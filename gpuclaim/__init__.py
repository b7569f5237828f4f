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
    from gpuclaim.jobs.rendering import render
    from gpuclaim.jobs.submitting import Job, submit
    from gpuclaim.user_claims.in_process import Claim, claim, current, release

__all__ = [
    "Claim",
    "ConfigError",
    "DriverError",
    "GpuClaimError",
    "Job",
    "NotEnoughGpusError",
    "RequestError",
    "SchedulerError",
    "StateError",
    "UnknownEndingError",
    "claim",
    "current",
    "release",
    "render",
    "submit",
]


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module 'gpuclaim' has no attribute {name!r}")
    import importlib

    homes = {"render": "jobs.rendering", "Job": "jobs.submitting", "submit": "jobs.submitting"}
    home = "base.errors" if name.endswith("Error") else homes.get(name, "user_claims.in_process")
    return getattr(importlib.import_module(f"gpuclaim.{home}"), name)


def __dir__() -> list[str]:
    return __all__
