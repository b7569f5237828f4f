"""The GPUs that a sweep holds, and the seats that its trials take on them."""

import contextlib
import os
from typing import NamedTuple

from gpuclaim.base import interrupts
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import DriverError, GpuClaimError, StateError
from gpuclaim.claims import fairness
from gpuclaim.claims.availability import SHARE
from gpuclaim.node.names import NO_GPUS
from gpuclaim.user_claims.claimant import Claimant, HeldClaim

_PAUSE_AFTER_ERROR, _QUEUE_INTERVAL = 1.0, 0.5


class Seat(NamedTuple):
    """What one trial runs with."""

    variables: dict[str, str]
    descriptors: list[int]
    """The trial inherits these, so its claim outlives a sweep that is killed."""


class Seats:
    """Seats for trials that need no GPU. There is always another."""

    waiting_for = ""
    """Why no trial can start at the moment, for the progress display."""

    def take(self) -> Seat | None:
        """Returns a seat, or None if there is none at the moment."""
        return Seat(NO_GPUS, [])

    def give_back(self, seat: Seat) -> None:
        """Frees the seat of a trial that has ended."""

    def release_unused(self) -> None:
        """Releases the GPUs on which no trial sits."""

    def release_all(self) -> None:
        """Releases everything, also seats on which no trial got to start."""


class _Bench(NamedTuple):
    """A claim of the sweep's for one trial's worth of GPUs, and its trials' claims within it."""

    held: HeldClaim
    trials: list[HeldClaim]


class GpuSeats(Seats):
    """Seats on GPUs. A trial gets GPUs of its own if possible, or else joins the fewest others."""

    def __init__(self, claimant: Claimant, per_gpu: int) -> None:
        self._claimant, self._per_gpu = claimant, per_gpu
        self._excluded = claimant.need.exclude
        self._benches: list[_Bench] = []
        self._claim_at_once = True
        """The last claim succeeded, or GPUs have been released since."""
        self._healthy: set[str] = set()
        self._check_health, self._pause = False, Deadline(0)
        self._no_room = Deadline(0)
        """Until when the benches count as closed. Reading a long queue again is costly."""

    def take(self) -> Seat | None:
        if self._pause.left:
            return None
        try:
            return self._take()
        except (DriverError, StateError) as error:
            # The trials that are running must not suffer for it.
            self.waiting_for, self._pause = str(error), Deadline(_PAUSE_AFTER_ERROR)
            return None

    def give_back(self, seat: Seat) -> None:
        self._check_health, self._no_room = True, Deadline(0)
        for _, trials in self._benches:
            for trial in [trial for trial in trials if trial.variables == seat.variables]:
                trials.remove(trial)
                trial.release()

    def release_unused(self) -> None:
        self._release([bench for bench in self._benches if not bench.trials])

    def release_all(self) -> None:
        for _, trials in self._benches:
            while trials:
                trials.pop().release()
        self.release_unused()

    def _take(self) -> Seat | None:
        """Seats a trial on an empty bench, on newly claimed GPUs, or else beside other trials."""
        if self._check_health:
            # Trials fail at once on a sick GPU, so it would use up all that are pending.
            self._healthy = {
                s.gpu.uuid for s in self._claimant.statuses() if not s.unavailable_reason
            }
            self._check_health = False
        usable = [] if self._no_room.left else self._open_benches()
        if not usable and not self._no_room.left:
            self._no_room = Deadline(_QUEUE_INTERVAL)
        self._release([b for b in self._benches if not b.trials and b not in usable])
        bench = usable[0] if usable else None
        if not bench or bench.trials:
            bench = self._claim_another() or bench
        if not bench:
            return None
        self.waiting_for = ""
        with interrupts.postponed():
            trial = bench.held.subclaim("trial")
            bench.trials.append(trial)
            return Seat(trial.variables, trial.descriptors)

    def _open_benches(self) -> list[_Bench]:
        """Returns those that may take a trial, emptiest first.

        GPUs that are sick, or that someone is queueing for, take no more and so come free.
        """
        benches = [b for b in self._benches if self._healthy.issuperset(b.held.claim.uuids)]
        benches.sort(key=lambda bench: len(bench.trials))
        waiters = self._claimant.earlier_waiters() if benches else []
        wanted = fairness.to_hand_over([bench.held.claim for bench in benches], waiters)
        return [b for b in benches if b.held.claim not in wanted and len(b.trials) < self._room(b)]

    def _room(self, bench: _Bench) -> int:
        return 1 if any(gpu.exclusive for gpu in bench.held.gpus) else self._per_gpu

    def _claim_another(self) -> _Bench | None:
        """Tries to claim one more trial's GPUs. A sweep that has none joins the queue."""
        if not (self._claim_at_once or self._claimant.worth_trying()):
            return None
        need = self._claimant.need
        if need.share and need.form != SHARE:  # It would otherwise join itself without end.
            held = (uuid for bench in self._benches for uuid in bench.held.claim.uuids)
            self._claimant.need = need._replace(exclude=(*self._excluded, *held))
        result = self._claimant.attempt(self._add_bench)
        self._claim_at_once, self.waiting_for = isinstance(result, HeldClaim), ""
        if isinstance(result, HeldClaim):
            return self._benches[-1]
        if not self._benches:
            # A sweep that has some GPUs does not queue for more, or two would take turns for ever.
            # Nor does one that leaves GPUs free: its place would keep those from everyone.
            if not self._claimant.need.leave_free:
                self._claimant.join_queue(result)
            self.waiting_for = self._claimant.explain(result)
        return None

    def _add_bench(self, held: HeldClaim) -> None:
        self._benches.append(_Bench(held, []))
        self._healthy.update(held.claim.uuids)
        self._no_room = Deadline(0)
        with contextlib.suppress(GpuClaimError, OSError):
            held.start_holder(self._claimant.config)

    def _release(self, unused: list[_Bench]) -> None:
        for bench in unused:
            holder = bench.held.ledger.holder_of(bench.held.claim)
            bench.held.release()
            self._benches.remove(bench)
            self._claim_at_once = True
            if holder:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(holder.pid, os.WNOHANG)
