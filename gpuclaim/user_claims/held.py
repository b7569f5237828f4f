"""A user's claim, in the hands of the process that made it."""

import time
from collections.abc import Sequence
from typing import NamedTuple

from gpuclaim.base.deadline import Deadline
from gpuclaim.claims.record import UserClaim
from gpuclaim.claims.user_ledger import UserLedger
from gpuclaim.config import Config
from gpuclaim.holders import launch
from gpuclaim.node.gpus import Gpu

_HOLDER_START_TIME, _RELEASE_TIME = 30.0, 5.0


class HeldClaim(NamedTuple):
    """A claim that this process has made, and has to release."""

    ledger: UserLedger
    claim: UserClaim
    gpus: Sequence[Gpu]
    variables: dict[str, str]
    """The environment variables that give a process these GPUs."""
    legacy_lock_held: bool = False
    """safe-gpu or gpu_allocator is kept waiting until the claim shows in nvidia-smi."""

    @property
    def descriptors(self) -> list[int]:
        """What a child must inherit to keep the claim alive."""
        return self.ledger.folder.descriptors(self.claim.id)

    def start_holder(self, settings: Config) -> None:
        ready_by = Deadline(_HOLDER_START_TIME) if self.legacy_lock_held else None
        launch.start(self.ledger, self.claim, self.gpus, settings, ready_by)

    def subclaim(self, label: str) -> "HeldClaim":
        """Makes a shared claim on all of this one's GPUs. They are ours, so it needs no lock."""
        outer = self.claim
        parents = (*outer.parents, outer.id)
        inner = UserClaim.new(
            uuids=outer.uuids, created=time.time(), shared=True, parents=parents, label=label
        )
        self.ledger.add(inner)
        return self._replace(claim=inner, variables={**self.variables, "GPUCLAIM_CLAIM": inner.id})

    def release(self) -> None:
        self.ledger.end(self.claim, Deadline(_RELEASE_TIME))
