"""The pure choice for a user's claim: filters, the queue, and sharing."""

from collections.abc import Sequence
from typing import NamedTuple

from gpuclaim.base.text import counted, printable
from gpuclaim.base.units import format_size
from gpuclaim.claims.availability import FREE, Standing, assess
from gpuclaim.claims.policies import Policy
from gpuclaim.claims.record import Record
from gpuclaim.local.request import Request, has_room
from gpuclaim.local.scope import Scope
from gpuclaim.node.gpus import Gpu
from gpuclaim.node.names import is_named


class Offer(NamedTuple):
    """What one request can have at one moment."""

    request: Request
    scope: Scope
    standings: list[Standing]
    kept_for: dict[str, Record]
    """The GPUs that are left to earlier waiters, by UUID."""

    @staticmethod
    def make(
        request: Request,
        scope: Scope,
        node: Sequence[Gpu],
        claims: Sequence[Record],
        earlier: Sequence[Record],
    ) -> "Offer":
        reach = [scope.as_seen(gpu) for gpu in node if gpu.uuid in scope.uuids]
        standings = assess(reach, filter(scope.competes_with, claims), scope.rules)
        served = {claim.id for claim in claims}
        waiters = [waiter for waiter in earlier if waiter.id not in served]
        return Offer(request, scope, standings, _reserve(standings, waiters))

    @property
    def suitable(self) -> list[Standing]:
        """The GPUs that would do if nobody were using them."""
        return [s for s in self.standings if not s.unfitness and not self.request.objection(s.gpu)]

    def choose(self, policy: Policy) -> list[Gpu]:
        count = self.request.gpus
        usable = [s for s in self.suitable if not self._obstacle(s)]
        free = [s.gpu for s in usable if s.state == FREE]
        if len(free) < count + self.request.leave_free and self.request.leave_free:
            return []
        if (include := self.request.include) and len(include) == len(free) == count:
            # Whoever names every GPU also means their order.
            return sorted(free, key=lambda gpu: [is_named(gpu, [n]) for n in include].index(True))
        if len(free) >= count or len(usable) < count:
            return policy.pick(free, count)
        loaded = [s for s in usable if s.state != FREE]
        loaded.sort(key=lambda s: (-(s.gpu.memory_free or 0), len(s.claims)))
        return [*free, *(s.gpu for s in loaded)][:count]

    def explain(self) -> str:
        obstacles = [(s, self._obstacle(s)) for s in self.standings]
        usable = sum(not obstacle for _, obstacle in obstacles)
        summary = f"{counted(self.request.gpus, 'GPU')} needed, {usable} available"
        if self.request.leave_free:
            summary += f" ({self.request.leave_free} must stay free)"
        if self.scope.limit:
            summary += f" of the {len(self.standings)} allowed by {self.scope.limit}"
        reasons = [
            f"GPU {s.gpu.number}: {s.reason() if obstacle is True else obstacle}"
            for s, obstacle in obstacles
            if obstacle
        ]
        return printable(". ".join([summary, *reasons]))

    def _obstacle(self, standing: Standing) -> str | bool:
        """True if the obstacle is whoever has the GPU, which is too slow to name under the lock."""
        gpu = standing.gpu
        if reason := standing.unfitness or self.request.objection(gpu):
            return reason
        if standing.state != FREE and not self._may_join(standing):
            return True
        if not has_room(gpu, self.request.min_memory):
            return f"only {format_size(gpu.memory_free or 0)} is free"
        if waiter := self.kept_for.get(gpu.uuid):
            return f"kept for {waiter.describe()}, which has waited longer"
        return False

    def _may_join(self, standing: Standing) -> bool:
        # A claim further down shares with its siblings only.
        willing = all(c.shared and c.parents == self.scope.parents for c in standing.claims)
        return self.request.share and willing and not standing.gpu.exclusive


def _reserve(standings: Sequence[Standing], waiters: Sequence[Record]) -> dict[str, Record]:
    kept_for: dict[str, Record] = {}
    for waiter in waiters:
        wanted = [s for s in standings if s.gpu.uuid in waiter.uuids and s.gpu.uuid not in kept_for]
        free = [s for s in wanted if s.state == FREE and has_room(s.gpu, waiter.min_memory)]
        kept = free[: waiter.wanted]
        if len(kept) < waiter.wanted:
            # New sharers could keep a GPU from ever coming free.
            kept += [s for s in wanted if s.state != FREE]
        kept_for.update((s.gpu.uuid, waiter) for s in kept)
    return kept_for
