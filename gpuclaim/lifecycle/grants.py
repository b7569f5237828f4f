"""Finds and checks the GPUs that a scheduler has chosen."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import DriverStartingError, GpuClaimError, NotEnoughGpusError
from gpuclaim.claims.availability import GpuStatus, Rules, assess, explain
from gpuclaim.claims.record import JobClaim, Part
from gpuclaim.node import hardware_faults
from gpuclaim.node.gpus import Gpu
from gpuclaim.schedulers.adapter import DRAIN, IGNORE, REFUSE, SchedulerChoice


class MismatchError(NotEnoughGpusError):
    """The scheduler has granted what the node does not have, although no GPU is broken."""


class GrantCheck(NamedTuple):
    """The granted GPUs, and what is wrong with them."""

    granted: list[Gpu]
    conflicts: list[JobClaim]
    """The claims that may not stand beside the new one."""
    problems: list[tuple[GpuStatus, str]]
    """Each GPU that is not in order, with the action that the site wants for it."""
    parts: list[Part]

    @property
    def gpus(self) -> list[Gpu]:
        """The GPUs to claim: all that were granted, or none if the job must not start."""
        return [] if self.conflicts or self.calls_for(REFUSE, DRAIN) else self.granted

    def calls_for(self, *actions: str) -> bool:
        return any(action in actions for _, action in self.problems)

    def explain(self, *actions: str) -> str:
        """Words the problems that call for these actions."""
        return explain(status for status, action in self.problems if action in actions)


def find(choice: SchedulerChoice, node: Sequence[Gpu], deadline: Deadline) -> list[Gpu]:
    """Returns the granted GPUs, or raises if one is missing. It may be too slow for the lock."""
    try:
        return choice.select(node, deadline)
    except NotEnoughGpusError as error:
        # A GPU that fails too badly to tell its name may be the one.
        nameless = [gpu for gpu in node if gpu.minor is None or gpu.cuda_may_skip]
        if any(map(hardware_faults.may_be_transient, nameless)):
            raise DriverStartingError(str(error)) from None
        if any(map(hardware_faults.is_broken, nameless)) or hardware_faults.lost_files(node):
            raise
        raise MismatchError(str(error)) from None


def action_for_error(choice: SchedulerChoice, error: GpuClaimError) -> str:
    """Returns what the site wants done if the granted GPUs cannot be found."""
    if isinstance(error, MismatchError):
        return choice.on_mismatch
    return (
        _short_of_drain(choice)
        if hardware_faults.error_may_be_transient(error)
        else choice.on_unhealthy
    )


def _action_for_unavailable(choice: SchedulerChoice, gpu: Gpu) -> str:
    if hardware_faults.may_be_transient(gpu):
        return _short_of_drain(choice)
    return choice.on_unhealthy if hardware_faults.is_broken(gpu) else choice.on_mismatch


def _short_of_drain(choice: SchedulerChoice) -> str:
    """The action for a fault that passes by itself, as a drain would not."""
    return REFUSE if choice.on_unhealthy == DRAIN else choice.on_unhealthy


def check(
    choice: SchedulerChoice, granted: list[Gpu], claims: Sequence[JobClaim], rules: Rules
) -> GrantCheck:
    """Checks each granted GPU. It is pure, so it may run under the lock."""
    in_the_way: set[str] = set()
    problems = []
    # A scheduler that chooses also decides which GPUs are shared.
    statuses = assess(granted, claims, rules._replace(shared_gpus=()))
    for status in statuses:
        conflicts = status.conflicts(choice.shared)
        in_the_way.update(claim.id for claim in conflicts)
        if status.gpu.card_uuid in rules.drained:
            problems.append((status, choice.on_drained))
        elif status.unavailable_reason:
            problems.append((status, _action_for_unavailable(choice, status.gpu)))
        elif conflicts:
            problems.append((status, REFUSE))
        elif status.in_use and not status.claims and choice.on_busy != IGNORE:
            problems.append((status, choice.on_busy))
    rivals = [claim for claim in claims if claim.id in in_the_way]
    return GrantCheck(granted, rivals, problems, [s.part for s in statuses if s.part])
