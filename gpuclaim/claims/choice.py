"""The one chooser, for prologs, `claim()`, `gpuclaim run` and sweeps."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuclaim.base.text import counted, printable
from gpuclaim.base.units import format_size
from gpuclaim.claims import fairness
from gpuclaim.claims.availability import FREE, GpuStatus
from gpuclaim.claims.need import Need
from gpuclaim.claims.policies import Policy
from gpuclaim.claims.record import Waiter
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
    def candidates(self) -> list[Gpu]:
        """The GPUs that would do if nobody were using them."""
        fit = (status.gpu for status in self.statuses if not status.unavailable_reason)
        return [gpu for gpu in fit if not self.need.mismatch(gpu)]

    def explain(self, limit: str = "") -> str:
        """Words the shortage. `limit` says what keeps the node's other GPUs out of reach."""
        needed, available = counted(self.need.gpu_count, "GPU"), self.blockers.count(None)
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
                parts.append(f"GPU {status.gpu.number}: {reason}")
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
    return Choice(need, _pick(need, usable, policy), statuses, blockers)


def _blocker(need: Need, status: GpuStatus, parents: tuple[str, ...]) -> str | None:
    """Says why the need cannot have this GPU now, or returns None."""
    if reason := status.unavailable_reason or need.mismatch(status.gpu):
        return reason
    may_join = need.share and not status.gpu.exclusive and not status.conflicts(True, parents)
    if status.state != FREE and not may_join:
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
        return policy.pick(free, count)
    loaded = [status for status in usable if status.state != FREE]
    loaded.sort(key=lambda status: (-(status.gpu.memory_free or 0), len(status.claims)))
    return [*free, *(status.gpu for status in loaded)][:count]
