"""What the prolog and the epilog need from a scheduler."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gpuclaim.base.deadline import Deadline
from gpuclaim.claims.need import Need
from gpuclaim.claims.record import JobClaim
from gpuclaim.config import Config
from gpuclaim.node.gpus import Gpu

IGNORE, WARN, REFUSE, DRAIN = "ignore", "warn", "refuse", "drain"

Select = Callable[[Sequence[Gpu], Deadline], list[Gpu]]
"""Finds the granted GPUs in a snapshot.

It raises NotEnoughGpusError if one is missing, and SchedulerError if it cannot tell which they are.
"""


class SchedulerChoice(NamedTuple):
    """GPUs that the scheduler has chosen itself, and what to do if they are not in order."""

    select: Select
    shared: bool = False
    overrides_ledger: bool = False
    """The scheduler keeps jobs apart by itself, so a claim that is in the way is stale,
    unless the adapter finds that its job still runs."""
    on_busy: str = REFUSE
    on_unhealthy: str = REFUSE
    on_drained: str = REFUSE


class Demand(NamedTuple):
    """The scheduler's answer to "what does this job get here?"."""

    job: JobClaim
    """The adapter's `job`, with whatever else the answer told of it."""
    gpus: Need | SchedulerChoice | None
    """None if the scheduler has granted only devices that gpuclaim does not look after."""
    drains_if_sick: bool = False
    """The node is to be drained if sick GPUs leave too few for the need."""


class Limits(NamedTuple):
    """What the prolog has imposed on a job. Its later tasks on this node must get the same."""

    cgroup: str = ""
    denied_files: Sequence[str] = ()
    cpus: Sequence[int] = ()


class Adapter(ABC):
    """One run of one job on this node. It is made from the scheduler's daemon and the launcher."""

    job: JobClaim
    """The job's claim, as yet without GPUs."""
    node: str
    """This node's name, for messages."""
    output_reaches_owner = False
    """Whether the job's owner gets to see what a hook prints."""
    can_requeue = True
    """False if every failure is final."""
    has_epilog = True
    """False if the scheduler runs no epilog for the job on this node."""
    epilog_may_be_killed = False
    """Whether the scheduler may kill the epilog with the job."""
    needs_uuids = False
    """Whether the job may number its GPUs otherwise than the hook does."""
    can_be_confined = False
    """Whether the job will descend from its claim's owner, and stay in that process's cgroup."""
    may_escape = False
    """Whether parts of a confined job may still get out, where its numbers mean other GPUs."""

    @abstractmethod
    def demand(self, config: Config, deadline: Deadline) -> Demand:
        """Returns what gpuclaim is to choose, or which GPUs it is to adopt."""

    def ended(self, claims: Sequence[JobClaim], deadline: Deadline) -> list[JobClaim]:
        """Returns those of the claims in doubt whose jobs the scheduler can prove to be over."""
        return []

    def still_runs(self, claim: JobClaim) -> bool:
        """Whether the scheduler itself is running the claim's job, so that it cannot be stale."""
        return False

    def has_variable(self, name: str) -> bool:
        """Whether the job is known to have been submitted with this environment variable."""
        return False

    def cores_to_bind(self) -> int:
        """Returns how many cores the job needs here, or 0 if its CPUs are not ours to choose."""
        return 0

    @abstractmethod
    def admit(self, variables: Mapping[str, str], warning: str, limits: Limits) -> None:
        """Puts the variables into the job's environment, and passes a warning on to its owner."""

    def claim_on_other_hosts(self, config: Config, deadline: Deadline) -> None:
        """Has the job's other hosts claim their GPUs, if they run no prolog of their own."""
        return

    def is_array_task(self, deadline: Deadline) -> bool:
        return False

    @abstractmethod
    def requeue(self, reason: str, deadline: Deadline) -> int | None:
        """Has the job tried again later. Returns the prolog's exit status, or None if it cannot."""

    @abstractmethod
    def refuse(self, reason: str, request_is_at_fault: bool) -> int:
        """Keeps the job from starting, tells its owner why, and returns the prolog's status."""

    def drain(self, reason: str, deadline: Deadline) -> None:
        """Takes the node out of service. It is called only if `demand` allowed for that."""
        raise NotImplementedError

    @abstractmethod
    def owns(self, claim: JobClaim) -> bool:
        """Whether this job's epilog ends the claim."""

    @abstractmethod
    def clean_up(self) -> None:
        """Removes what `admit` and `refuse` left."""
