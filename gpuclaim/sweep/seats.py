"""The GPUs that a sweep holds, and the seats that trials take on them."""

import contextlib
import os
import time
from typing import NamedTuple

from gpuclaim.base import interrupts
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import DriverError, GpuClaimError, StateError
from gpuclaim.claims.record import Record
from gpuclaim.claims.shared_ledger import new_record
from gpuclaim.local.claimant import Claimant, Granted
from gpuclaim.node.names import NO_GPUS

_PAUSE_AFTER_ERROR = 1.0


class Seat(NamedTuple):
    variables: dict[str, str]
    descriptors: list[int]
    """The trial inherits these, so its claim outlives a sweep that is killed."""
    claim: Record | None = None


class CpuSeats:
    waiting_for = ""

    def take(self) -> Seat | None:
        return Seat(NO_GPUS, [])

    def give_back(self, seat: Seat) -> None:
        pass

    def release_unused(self) -> None:
        pass

    def release_all(self) -> None:
        pass


class GpuSeats:
    """Each claim of the sweep's is one trial's worth of GPUs. Its trials are claims inside it."""

    def __init__(self, claimant: Claimant, per_gpu: int) -> None:
        self._claimant, self._per_gpu = claimant, per_gpu
        self._seated: dict[Granted, list[Seat]] = {}
        self._may_find_more = True
        self._fit: set[str] = set()
        self._unchecked, self._pause = False, Deadline(0)
        self.waiting_for = ""

    def take(self) -> Seat | None:
        """On GPUs of its own if possible, and otherwise beside the fewest others."""
        if self._pause.left:
            return None
        try:
            return self._take()
        except (DriverError, StateError) as error:
            # The trials that are running must not suffer for it.
            self.waiting_for, self._pause = str(error), Deadline(_PAUSE_AFTER_ERROR)
            return None

    def _take(self) -> Seat | None:
        if self._unchecked:
            # Trials fail at once on a sick GPU, so it would use up all that are pending.
            self._fit = {s.gpu.uuid for s in self._claimant.survey() if not s.unfitness}
            self._unchecked = False
        open_to_more = self._open_to_more()
        self._release(
            [held for held, seats in self._seated.items() if not seats and held not in open_to_more]
        )
        emptiest = open_to_more[0] if open_to_more else None
        if not emptiest or self._seated[emptiest]:
            emptiest = self._claim_more() or emptiest
        if not emptiest:
            return None
        self.waiting_for = ""
        with interrupts.postponed():
            return self._seat(emptiest)

    def give_back(self, seat: Seat) -> None:
        self._unchecked = True
        for held, seats in self._seated.items():
            if seat in seats and seat.claim:
                seats.remove(seat)
                held.ledger.end(seat.claim, Deadline(0))

    def release_unused(self) -> None:
        self._release([held for held, seats in self._seated.items() if not seats])

    def release_all(self) -> None:
        """Also the seats that were taken, but on which no trial got to start."""
        for seat in [seat for seats in self._seated.values() for seat in seats]:
            self.give_back(seat)
        self.release_unused()

    def _open_to_more(self) -> list[Granted]:
        """Emptiest first. GPUs that someone is queueing for are left to run empty."""
        fit = (granted for granted in self._seated if self._fit.issuperset(granted.claim.uuids))
        held = sorted(fit, key=lambda granted: len(self._seated[granted]))
        for waiter in self._claimant.earlier_waiters() if held else ():
            wanted = waiter.wanted
            for granted in list(held):
                if wanted > 0 and (useful := len(set(granted.claim.uuids) & set(waiter.uuids))):
                    wanted -= useful
                    held.remove(granted)
        return [granted for granted in held if len(self._seated[granted]) < self._room(granted)]

    def _room(self, granted: Granted) -> int:
        return 1 if any(gpu.exclusive for gpu in granted.gpus) else self._per_gpu

    def _claim_more(self) -> Granted | None:
        if not (self._may_find_more or self._claimant.worth_trying()):
            return None
        granted = self._claimant.attempt(self._hold)
        self._may_find_more = bool(granted)
        self.waiting_for = ""
        if not self._seated:
            # A sweep that has some GPUs does not queue for more, or two would take turns for ever.
            # Nor does one that leaves GPUs free: its place would keep those from everyone.
            if not self._claimant.request.leave_free:
                self._claimant.join_queue()
            self.waiting_for = self._claimant.offer.explain()
        return granted

    def _hold(self, granted: Granted) -> None:
        self._seated[granted] = []
        self._fit.update(granted.claim.uuids)
        with contextlib.suppress(GpuClaimError, OSError):
            granted.start_holder(self._claimant.config)

    def _seat(self, granted: Granted) -> Seat:
        outer = granted.claim
        claim = new_record()._replace(
            uuids=outer.uuids,
            created=time.time(),
            parents=(*outer.parents, outer.id),
            shared=True,
            label="trial",
        )
        granted.ledger.add(claim)  # No lock is needed: these GPUs are the sweep's already.
        variables = {**granted.variables, "GPUCLAIM_CLAIM": claim.id}
        self._seated[granted].append(Seat(variables, granted.ledger.descriptors(claim), claim))
        return self._seated[granted][-1]

    def _release(self, unused: list[Granted]) -> None:
        for granted in unused:
            holder = granted.ledger.holder_of(granted.claim)
            granted.release()
            del self._seated[granted]
            self._may_find_more = True
            if holder:
                with contextlib.suppress(ChildProcessError):
                    os.waitpid(holder.pid, os.WNOHANG)


Seats = CpuSeats | GpuSeats
