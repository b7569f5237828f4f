"""What the prolog and the epilog need from a scheduler."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Protocol

from gpuclaim.base.deadline import Deadline
from gpuclaim.claims.record import Record
from gpuclaim.config import Config
from gpuclaim.node.gpus import Gpu

IGNORE, WARN, REFUSE, DRAIN = "ignore", "warn", "refuse", "drain"

Select = Callable[[Sequence[Gpu]], list[Gpu]]
"""Finds granted GPUs in a snapshot, or raises NotEnoughGpusError."""


class Grant(NamedTuple):
    """GPUs that the scheduler has chosen itself."""

    select: Select
    shared: bool = False
    binding: bool = False
    """The scheduler also tells the job, and its word outranks the ledger."""
    on_busy: str = REFUSE
    on_unhealthy: str = REFUSE


class Adapter(Protocol):
    """One run of one job on this node."""

    job: Record
    """Its claim, as yet without GPUs."""

    def demand(self, config: Config, deadline: Deadline) -> int | Grant:
        """How many GPUs gpuclaim is to choose, or which ones it is to adopt."""

    def ended(self, claims: Sequence[Record], deadline: Deadline) -> list[Record]:
        """Of claims with no witness in sight, those that the scheduler says are over."""

    def admit(self, variables: Mapping[str, str], warning: str = "") -> None:
        """Lets the job start, with `variables` in its environment."""

    def put_off(self, reason: str, deadline: Deadline) -> bool:
        """Has the job tried again later. False if the scheduler cannot do that."""

    def refuse(self, reason: str) -> None:
        """Keeps the job from starting, and tells its owner why."""

    def drain(self, reason: str, deadline: Deadline) -> None:
        """Takes the node out of service, where a grant of this scheduler's asks for that."""

    def owns(self, claim: Record) -> bool:
        """Whether this job's epilog ends the claim."""

    def clean_up(self) -> None:
        """Removes what `admit` and `refuse` left."""

    @property
    def exit_status(self) -> int:
        """What the prolog must exit with, after `admit`, `put_off` or `refuse`."""
