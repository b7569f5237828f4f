"""The GPUs that a sweep holds, and the slots that its trials take on them."""

import contextlib
import dataclasses
import os
from typing import NamedTuple

from gpuclaim.base import interrupts
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import DriverError, GpuClaimError, StateError
from gpuclaim.claims import fairness, shares
from gpuclaim.claims.availability import SHARE
from gpuclaim.node.names import NO_GPUS
from gpuclaim.user_claims.claimant import Claimant, HeldClaim

_PAUSE_AFTER_ERROR, _QUEUE_INTERVAL = 1.0, 0.5


class Slot(NamedTuple):
    """What one trial runs with."""

    variables: dict[str, str]
    descriptors: list[int]
    """The trial inherits these, so its claim outlives a sweep that is killed."""
    may_share: bool = False
    """Other trials may be put on its GPUs."""


class Slots:
    """Slots for trials that need no GPU. There is always another."""

    waiting_for = ""
    """Why no trial can start at the moment, for the progress display."""

    def take(self, alone: bool = False) -> Slot | None:
        """Returns a slot, or None if there is none at the moment. `alone` keeps others off it."""
        return Slot(NO_GPUS, [])

    def had_company(self, slot: Slot) -> bool:
        """Whether another trial has been on the slot's GPUs, since it was taken."""
        return False

    def give_back(self, slot: Slot) -> None:
        """Frees the slot of a trial that has ended."""

    def release_unused(self) -> None:
        """Releases the GPUs on which no trial runs."""

    def release_all(self) -> None:
        """Releases everything, also slots on which no trial got to start."""


class _SweepClaim(NamedTuple):
    """A claim of the sweep's for one trial's worth of GPUs, and its trials' claims within it."""

    held: HeldClaim
    trials: list["_Place"]


@dataclasses.dataclass
class _Place:
    """One trial's part of a claim."""

    held: HeldClaim
    may_share: bool
    had_company: bool = False


class GpuSlots(Slots):
    """Slots on GPUs. A trial gets GPUs of its own if possible, or else joins the fewest others."""

    def __init__(self, claimant: Claimant, per_gpu: int) -> None:
        self._claimant, self._per_gpu = claimant, per_gpu
        self._excluded = claimant.need.exclude
        self._claims: list[_SweepClaim] = []
        self._claim_at_once = True
        """The last claim succeeded, or GPUs have been released since."""
        self._healthy: set[str] = set()
        self._check_health, self._pause = False, Deadline(0)
        self._no_room = Deadline(0)
        """Until when the claims count as closed. Reading a long queue again is costly."""

    def take(self, alone: bool = False) -> Slot | None:
        if self._pause.left:
            return None
        try:
            return self._take(alone)
        except (DriverError, StateError) as error:
            # The trials that are running must not suffer for it.
            self.waiting_for, self._pause = str(error), Deadline(_PAUSE_AFTER_ERROR)
            return None

    def had_company(self, slot: Slot) -> bool:
        trials = (trial for own in self._claims for trial in own.trials)
        return any(t.had_company for t in trials if t.held.variables == slot.variables)

    def give_back(self, slot: Slot) -> None:
        self._check_health, self._no_room = True, Deadline(0)
        for _, trials in self._claims:
            for trial in [trial for trial in trials if trial.held.variables == slot.variables]:
                trials.remove(trial)
                trial.held.release()

    def release_unused(self) -> None:
        self._release([own for own in self._claims if not own.trials])

    def release_all(self) -> None:
        for _, trials in self._claims:
            while trials:
                trials.pop().held.release()
        self.release_unused()

    def _take(self, alone: bool) -> Slot | None:
        """Puts a trial on idle GPUs of the sweep's, on new ones, or else beside other trials."""
        if self._check_health:
            # Trials fail at once on an unhealthy GPU, so it would use up all that are pending.
            self._healthy = {
                s.gpu.uuid for s in self._claimant.statuses() if not s.unavailable_reason
            }
            self._check_health = False
        usable = [] if self._no_room.left else self._with_room(alone)
        if not usable and not self._no_room.left:
            self._no_room = Deadline(_QUEUE_INTERVAL)
        self._release([c for c in self._claims if not c.trials and c not in usable])
        own = usable[0] if usable else None
        if not own or own.trials:
            own = self._claim_another() or own
        if not own:
            return None
        self.waiting_for = ""
        with interrupts.postponed():
            trial = own.held.subclaim("trial")
            own.trials.append(place := _Place(trial, not alone and self._room(own) > 1))
            for each in own.trials:
                each.had_company |= len(own.trials) > 1
            return Slot(trial.variables, trial.descriptors, place.may_share)

    def _with_room(self, alone: bool) -> list[_SweepClaim]:
        """Returns those that may take a trial, emptiest first.

        GPUs that are unhealthy, or that someone is queueing for, take no more and so come free.
        """
        claims = [c for c in self._claims if self._healthy.issuperset(c.held.claim.uuids)]
        claims.sort(key=lambda own: len(own.trials))
        waiters = self._claimant.earlier_waiters() if claims else []
        wanted = fairness.to_hand_over([own.held.claim for own in claims], waiters)
        claims = [own for own in claims if own.held.claim not in wanted]
        return [own for own in claims if len(own.trials) < (1 if alone else self._room(own))]

    def _room(self, own: _SweepClaim) -> int:
        """Returns how many trials the claim may have at once."""
        gpus, memory = own.held.gpus, self._claimant.need.min_memory
        if any(gpu.exclusive for gpu in gpus) or not all(t.may_share for t in own.trials):
            return 1
        if not memory:
            return self._per_gpu
        booked = [share.memory for share in shares.of(own.held.claim)]
        free = min(each or 0 for each in booked or [gpu.memory_free for gpu in gpus])
        return max(1, min(self._per_gpu, free // memory))

    def _claim_another(self) -> _SweepClaim | None:
        """Tries to claim one more trial's GPUs. A sweep that has none joins the queue."""
        if not (self._claim_at_once or self._claimant.worth_trying()):
            return None
        need = self._claimant.need
        # It would otherwise join itself without end.
        if need.share and need.allocation_type != SHARE:
            held = (uuid for own in self._claims for uuid in own.held.claim.uuids)
            self._claimant.need = need._replace(exclude=(*self._excluded, *held))
        result = self._claimant.attempt(self._add_claim)
        self._claim_at_once, self.waiting_for = isinstance(result, HeldClaim), ""
        if isinstance(result, HeldClaim):
            return self._claims[-1]
        if not self._claims:
            # A sweep that has some GPUs does not queue for more, or two would take turns for ever.
            # Nor does one that leaves GPUs free: its place would keep those from everyone.
            if not self._claimant.need.leave_free:
                self._claimant.join_queue(result)
            self.waiting_for = self._claimant.explain(result)
        return None

    def _add_claim(self, held: HeldClaim) -> None:
        self._claims.append(_SweepClaim(held, []))
        self._healthy.update(held.claim.uuids)
        self._no_room = Deadline(0)
        with contextlib.suppress(GpuClaimError, OSError):
            held.start_holder(self._claimant.config)

    def _release(self, unused: list[_SweepClaim]) -> None:
        for own in unused:
            holder = own.held.ledger.holder_of(own.held.claim)
            own.held.release()
            self._claims.remove(own)
            self._claim_at_once = True
            if holder:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(holder.pid, os.WNOHANG)
