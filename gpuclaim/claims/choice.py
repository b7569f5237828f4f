"""The one chooser, for prologs, `claim()`, `gpuclaim run` and sweeps."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuclaim.base.text import counted, printable
from gpuclaim.base.units import format_size
from gpuclaim.claims import fairness
from gpuclaim.claims.availability import CLAIMED, FREE, SHARE, WHOLE, GpuStatus
from gpuclaim.claims.need import ANY_INSTANCE, Need
from gpuclaim.claims.policies import Policy
from gpuclaim.claims.record import Part, Waiter
from gpuclaim.node.gpus import Gpu
from gpuclaim.node.names import is_named

# Naming whoever has a GPU is too slow under the lock, so this stands in until `explain`.
_TAKEN = "taken"


class Choice(NamedTuple):
    """The GPUs that a need gets, and why it could not have the others."""

    need: Need
    gpus: list[Gpu]
    """Empty if too few can be had."""
    statuses: Sequence[GpuStatus]
    blockers: list[str | Waiter | None]
    """For each of `statuses`: a reason, the waiter that it is kept for, or None if it would do."""

    @property
    def parts(self) -> list[Part]:
        return [part for s in self.statuses if s.gpu in self.gpus and (part := s.part)]

    @property
    def matching(self) -> list[GpuStatus]:
        """The GPUs of the right kind, whatever their state."""
        return [status for status in self.statuses if not self.need.mismatch(status)]

    @property
    def candidates(self) -> list[Gpu]:
        """The GPUs that would do if nobody were using them."""
        return [status.gpu for status in self.matching if not status.unavailable_reason]

    @property
    def taken(self) -> list[GpuStatus]:
        """The GPUs that would do if their claims ended."""
        wanted = self.need.counted_models
        held = (s for s, why in zip(self.statuses, self.blockers, strict=True) if why == _TAKEN)
        return [s for s in held if s.state == CLAIMED and (not wanted or s.model in wanted)]

    @property
    def is_too_small(self) -> bool:
        """Whether a slice or share has less memory than was asked. No scheduler counts that."""
        unsized = self._replace(need=self.need._replace(min_size=0))
        return self.need.allocation_type != WHOLE and bool(unsized.candidates) and not self.matching

    def explain(self, limit: str = "") -> str:
        """Words the shortage. `limit` says what keeps the node's other GPUs out of reach."""
        nouns = {WHOLE: "GPU", SHARE: "share", ANY_INSTANCE: "slice"}
        kind = self.need.allocation_type
        needed = counted(self.need.gpu_count, nouns.get(kind, f"{kind} slice"))
        available = self.blockers.count(None)
        parts = [f"{needed} needed, {available} available"]
        if self.need.leave_free:
            parts[0] += f" ({self.need.leave_free} must stay free)"
        if limit:
            parts[0] += f" of the {len(self.statuses)} allowed by {limit}"
        for status, blocker in zip(self.statuses, self.blockers, strict=True):
            if isinstance(blocker, Waiter):
                blocker = f"kept for {blocker.claim.describe()}, which has waited longer"
            reason = status.reason() if blocker == _TAKEN else blocker
            if reason:
                parts.append(f"GPU {status.gpu.label}: {reason}")
        return printable(". ".join(parts))


def choose(
    need: Need,
    statuses: Sequence[GpuStatus],
    policy: Policy,
    waiters: Sequence[Waiter] = (),
    parents: tuple[str, ...] = (),
) -> Choice:
    """Chooses all the GPUs that are needed, or none. It is pure, so it may run under the lock.

    `waiters` came earlier, and `parents` are the claims that the new one will lie within.
    """
    kept_for = fairness.kept_for(statuses, waiters)
    blockers = [_blocker(need, s, parents) or kept_for.get(s.gpu.uuid) for s in statuses]
    usable = [status for status, blocker in zip(statuses, blockers, strict=True) if not blocker]
    if not _can_follow_count(need, statuses):
        return Choice(need, _pick(need, usable, policy), statuses, blockers)
    return _choose_by_model(Choice(need, [], statuses, blockers), usable, policy)


def _can_follow_count(need: Need, statuses: Sequence[GpuStatus]) -> bool:
    """Whether the counted models can serve. Others may stand in for unhealthy or busy ones."""
    if not need.counted_models:
        return False
    serving = [s.model for s in statuses if s.state in (FREE, CLAIMED) and not need.mismatch(s)]
    return all(serving.count(model) >= n for model, n in Counter(need.counted_models).items())


def _choose_by_model(choice: Choice, usable: Sequence[GpuStatus], policy: Policy) -> Choice:
    """Takes as many of each model as the scheduler has counted, which keeps its count right."""
    need, gpus = choice.need, []
    for model, count in Counter(need.counted_models).items():
        gpus += _pick(
            need._replace(gpu_count=count), [s for s in usable if s.model == model], policy
        )
    blockers = [
        blocker or (None if s.model in need.counted_models else f"the job's queue has no {s.model}")
        for s, blocker in zip(choice.statuses, choice.blockers, strict=True)
    ]
    return choice._replace(gpus=gpus if len(gpus) == need.gpu_count else [], blockers=blockers)


def _blocker(need: Need, status: GpuStatus, parents: tuple[str, ...]) -> str | None:
    """Says why the need cannot have this GPU now, or returns None."""
    if reason := status.unavailable_reason or need.mismatch(status):
        return reason
    may_join = need.share and not status.gpu.exclusive and not status.conflicts(True, parents)
    if not status.free_capacity and (need.allocation_type == SHARE or not may_join):
        return _TAKEN
    if not status.has_room(need.min_memory):
        return f"only {format_size(status.gpu.memory_free or 0)} is free"
    return None


def _pick(need: Need, usable: Sequence[GpuStatus], policy: Policy) -> list[Gpu]:
    """Takes free GPUs by the policy, and makes up a shortfall with the least-loaded others."""
    count, free = need.gpu_count, [status.gpu for status in usable if status.state == FREE]
    if len(usable) < count or (need.leave_free and len(free) < count + need.leave_free):
        return []
    if (names := need.include) and len(names) == len(free) == count:
        # Whoever names every GPU also means their order.
        return sorted(free, key=lambda gpu: [is_named(gpu, [name]) for name in names].index(True))
    if len(free) >= count:
        is_picky = need.prefers_one_model
        return _of_one_model(free, count, policy) if is_picky else policy.pick(free, count)
    loaded = [status for status in usable if status.state != FREE]
    # Shares go by their bookings, since a new job has yet to take its memory.
    loaded.sort(key=lambda s: (-s.free_capacity, -(s.gpu.memory_free or 0), len(s.claims)))
    return [*free, *(status.gpu for status in loaded)][:count]


def _of_one_model(free: Sequence[Gpu], count: int, policy: Policy) -> list[Gpu]:
    """Mixes models only if none has enough, since a job on several GPUs runs at the slowest."""
    picked = policy.pick(free, count)
    if len({gpu.model for gpu in picked}) > 1:
        for model in dict.fromkeys(gpu.model for gpu in (*picked, *free)):
            if len(alike := [gpu for gpu in free if gpu.model == model]) >= count:
                return policy.pick(alike, count)
    return picked


def fewest_to_free(held: Mapping[str, int], lacking: int) -> list[str] | None:
    """Returns the fewest claims that have so many GPUs in all, or None if all have too few.

    `held` has each one's number of GPUs. Of those that would do, the earliest is taken.
    """
    if sum(held.values()) < lacking:
        return None
    rest, chosen = dict(held), []
    while lacking > 0:
        enough = [claim for claim, count in rest.items() if count >= lacking]
        chosen.append(enough[0] if enough else max(rest, key=rest.__getitem__))
        lacking -= rest.pop(chosen[-1])
    return chosen
