"""What a monitor asks of the scheduler about a running job, and has it do.

It runs the scheduler's own programs, which are on its PATH. Any call may raise SchedulerError.
"""

from collections.abc import Collection, Mapping
from types import MappingProxyType
from typing import NamedTuple

from gpuclaim.base.errors import SchedulerError
from gpuclaim.claims.record import JobClaim

ANSWER_TIME = 10.0
NOTE = "gpuclaim_idle"
"""Begins the name under which a host leaves its note with the scheduler."""


class JobFacts(NamedTuple):
    """What the scheduler says of a job."""

    is_suspended: bool
    queues: Collection[str]
    project: str
    is_first_host: bool = True
    """This host decides for the whole job. The others leave it their notes."""
    notes: Mapping[str, str] = MappingProxyType({})
    """For the first host: the latest note of each other one that has GPUs, or else ""."""
    has_other_parts: bool = False
    """It belongs to a larger job, whose other parts may be working."""


class JobControl:
    """As it stands, this class suits a job of which no scheduler can tell."""

    warns_before_end = False
    """`end` sends SIGTERM first, and leaves some time to save."""

    def __init__(self, claim: JobClaim) -> None:
        self.claim = claim

    def facts(self) -> JobFacts:
        raise SchedulerError("the job's scheduler is unknown")

    def leave_note(self, note: str) -> None:
        """Replaces this host's note. It has no spaces, commas or equals signs."""

    def end(self) -> None:
        """Ends the job on all its hosts, so that it does not run again."""

    def give_way_if_asked(self) -> None:
        """Has the job displaced if a job on one of its other hosts has asked for its GPUs."""

    def output_file(self) -> str | None:
        """Returns the path of the job's standard error, as its owner has chosen it."""
        return None

    def notify(self, text: str) -> bool:
        """Shows the text to the owner of a job that is still running. Says if that was possible."""
        return False

    def drain_reason(self) -> str | None:
        """Returns why gpuclaim has drained the job's node, if that is how it stands."""
        return None

    def undrain(self) -> None:
        """Puts the job's node back in service."""
