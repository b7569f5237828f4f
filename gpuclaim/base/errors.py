"""The errors that gpuclaim raises on purpose. Each message names the cause and any remedy."""

from typing import NamedTuple


class Problem(NamedTuple):
    """Something that is wrong, and what to do about it."""

    cause: str
    remedy: str = ""

    def __str__(self) -> str:
        return "; ".join(filter(None, self))


class GpuClaimError(RuntimeError):
    """The base of all of gpuclaim's errors."""

    def __init__(self, cause: str = "", remedy: str = "") -> None:
        super().__init__(str(Problem(cause, remedy)))
        self.cause, self.remedy = cause, remedy


class ConfigError(GpuClaimError):
    """A configuration file cannot be used."""


class RequestError(GpuClaimError, ValueError):
    """The request is at fault, so repeating it will not help."""


class SetUpError(RequestError):
    """The request cannot be met until an admin has changed the scheduler's set-up."""


class DriverError(GpuClaimError):
    """The NVIDIA driver is missing, or fails."""


class DriverStartingError(DriverError):
    """The driver has not answered yet, and may only be slow to start."""


class ProbeError(DriverError):
    """gpuclaim's own probe has failed, so nothing is known of the driver."""


class NotEnoughGpusError(GpuClaimError):
    """Too few GPUs are free."""


class StateError(GpuClaimError):
    """The folder of claims cannot be used."""


class ConfinementError(GpuClaimError):
    """A job cannot be kept to its GPUs."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(f"jobs cannot be confined: {cause}", remedy)


class SchedulerError(GpuClaimError):
    """The scheduler gave no usable answer."""


class UnknownEndingError(SchedulerError):
    """The scheduler cannot say how a job has ended. It may have succeeded."""


class OtherHostError(NotEnoughGpusError):
    """Another of a job's hosts could not claim its GPUs. The message names that host."""


class OverQuotaError(NotEnoughGpusError):
    """The job has to wait until some of its user's other jobs have ended."""
