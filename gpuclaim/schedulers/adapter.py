"""What the prolog and the epilog need from a scheduler."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError
from gpuclaim.claims.choice import Choice
from gpuclaim.claims.ledger import Ledger
from gpuclaim.claims.need import Need
from gpuclaim.claims.record import JobClaim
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
    """The scheduler keeps jobs apart by itself, so a claim that is in the way is stale."""
    still_runs: Callable[[JobClaim], bool] = lambda claim: False
    """Tells of such a claim whether the scheduler is running its job after all."""
    on_busy: str = REFUSE
    on_unhealthy: str = REFUSE
    on_mismatch: str = REFUSE
    """For a GPU that is excluded, split or not there. The fault is then in a configuration file."""
    on_drained: str = REFUSE


class Execution(NamedTuple):
    """How the scheduler will run the job on this node."""

    epilog: Literal["runs", "may be killed", "none"] = "runs"
    needs_uuids: bool = False
    """The job may number its GPUs otherwise than the hook does."""
    can_be_confined: bool = False
    """The job will descend from its claim's owner, and stay in that process's cgroup."""
    is_confined_already: bool = False
    """The scheduler itself keeps the job to its GPUs."""
    may_escape: bool = False
    """Parts of a confined job may still get out, where its numbers mean other GPUs."""
    cores_to_bind: int = 0
    """How many cores the job needs here, or 0 if its CPUs are not ours to choose."""


class Demand(NamedTuple):
    """The scheduler's whole answer to "what does this job get here?"."""

    job: JobClaim
    """The adapter's `job`, with whatever else the answer told of it."""
    gpus: Need | SchedulerChoice | None
    """None if the scheduler has granted only devices that gpuclaim does not look after."""
    execution: Execution = Execution()
    drain: Callable[[str, Deadline], bool] | None = None
    """Takes the node out of service, unless an admin has. None if this job must never do so."""
    claim_on_other_hosts: Callable[[bool], bool] | None = None
    """None unless the job needs hosts on which the scheduler runs no prolog.

    It is told whether this host names the GPUs by UUID, and returns whether all hosts now do.
    """
    check_quota: Callable[[Deadline], None] | None = None
    """Raises OverQuotaError if the job exceeds a quota in a way that the scheduler cannot see."""
    make_room: Callable[[Choice, Deadline], bool] | None = None
    """Displaces jobs that must give way to this one. Returns whether that will end the shortage."""


class Limits(NamedTuple):
    """What the prolog has imposed on a job. Its later tasks on this node must get the same."""

    cgroup: str = ""
    denied_files: Sequence[str] = ()
    cpus: Sequence[int] = ()


class CannotRequeueError(SchedulerError):
    """The job cannot go back to the queue. The message is empty, or tells its owner why."""


class Adapter(ABC):
    """One run of one job on this node. It does not change, so calls may come in any order.

    The prolog calls `demand`, and then `admit` and `start`, or else `requeue` or `fail`.
    The epilog calls `clean_up`, `owns`, `labelled` and `finish`, and `drain_for_fault` if a GPU has
    broken.
    """

    job: JobClaim
    """The job's claim, as yet without GPUs."""
    node: str
    """This node's name, for messages."""
    output_reaches_owner = False
    """Whether the job's owner gets to see what a hook prints."""
    can_requeue = True
    """False if every failure is final."""

    @abstractmethod
    def demand(self, deadline: Deadline) -> Demand:
        """Returns what gpuclaim is to choose, or which GPUs it is to adopt."""

    @abstractmethod
    def admit(self, variables: Mapping[str, str], warning: str, limits: Limits) -> None:
        """Puts the variables into the job's environment, and passes a warning on to its owner."""

    @abstractmethod
    def requeue(self, reason: str, needs_other_hosts: bool, deadline: Deadline) -> int:
        """Sends the job back to the queue, and returns the prolog's exit status.

        Raises CannotRequeueError if the scheduler will not have it back.
        """

    @abstractmethod
    def fail(self, reason: str, request_is_at_fault: bool) -> int:
        """Keeps the job from starting, tells its owner why, and returns the prolog's status."""

    @abstractmethod
    def owns(self, claim: JobClaim) -> bool:
        """Whether this job's epilog ends the claim."""

    @abstractmethod
    def clean_up(self) -> None:
        """Removes what `admit` and `fail` left."""

    def start(self, deadline: Deadline) -> None:
        """Notes that nothing more will keep the job from starting. May raise SchedulerError."""
        return

    def finish(self, deadline: Deadline) -> None:
        """Does what is left for an epilog once the job's GPUs are free."""
        return

    def postpone(self, seconds: float, deadline: Deadline) -> None:
        """Has a job that is about to be requeued wait that long, if the scheduler allows."""
        return

    def adopt_earlier_jobs(
        self, ledger: Ledger[JobClaim], node: Sequence[Gpu], deadline: Deadline
    ) -> None:
        """Makes claims for the jobs that started on this node before it had the hooks."""
        return

    def client_variables(self) -> dict[str, str]:
        """Returns an environment in which the scheduler's programs work, for a monitor."""
        return {}

    def drain_for_fault(self, reason: str, deadline: Deadline) -> bool:
        """Takes the node out of service, if that alone keeps jobs from a GPU that has broken.

        Returns whether it did.
        """
        return False

    # These only ask, and a scheduler that cannot tell keeps the answer that is given here.

    def ended(self, claims: Sequence[JobClaim], deadline: Deadline) -> list[JobClaim]:
        """Returns those of the claims in doubt whose jobs the scheduler can prove to be over."""
        return []

    def labelled(self, claim: JobClaim, deadline: Deadline) -> JobClaim:
        """For the epilog: returns the claim with any name, project or queue that it lacks."""
        return claim

    def has_failed(self) -> bool | None:
        """For the epilog: whether the job has ended with a status other than 0."""
        return None

    def has_variable(self, name: str) -> bool:
        """Whether the job was submitted with this environment variable."""
        return False

    def is_array_task(self, deadline: Deadline) -> bool:
        return False
