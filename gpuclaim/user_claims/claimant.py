"""Makes claims in the users' ledger, queueing for them if asked to."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence

from gpuclaim import config
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import NotEnoughGpusError
from gpuclaim.base.units import format_duration
from gpuclaim.claims import allocation
from gpuclaim.claims.availability import GpuStatus
from gpuclaim.claims.choice import Choice, choose
from gpuclaim.claims.need import Need
from gpuclaim.claims.policies import Policy
from gpuclaim.claims.record import UserClaim, Waiter
from gpuclaim.claims.user_ledger import Queue, UserLedger, is_stopped
from gpuclaim.node.gpus import Gpu
from gpuclaim.node.probe import Probe
from gpuclaim.user_claims import legacy_locks, scope
from gpuclaim.user_claims.held import HeldClaim
from gpuclaim.user_claims.request import Request

_LEDGER_INTERVAL = 0.02
_PROBE_INTERVAL = 1.0
# The driver goes on listing a process for a moment after its claim has ended.
_SETTLING_TIME, _SETTLING_INTERVAL = 1.0, 0.03

OnGranted = Callable[[HeldClaim], None]
"""Starts a new claim's placeholders. Other tools are kept from choosing until it returns."""


class Claimant:
    """Serves one request, any number of times. Entering it raises if that can never be met."""

    def __init__(self, request: Request, label: str = "") -> None:
        self.need, self._request, self.config = request.need, request, config.load()
        label = (label or os.path.basename(sys.argv[0] if sys.argv else ""))[:60]
        self._draft = UserClaim.new(shared=self.need.share, label=label)
        self._ledger, self._queue = UserLedger(), Queue()
        self._environment = dict(os.environ)
        self._place: Waiter | None = None
        self._seen: tuple[set[str], list[str]] | None = None
        self._settling, self._next_probe = Deadline(0), Deadline(0)

    def __enter__(self) -> "Claimant":
        with contextlib.ExitStack() as on_error:
            self.probe = on_error.enter_context(Probe())
            self._ledger.folder.prepare()
            node = self._snapshot()
            self._inherited = scope.inherited_gpus(self._environment, node, self._driver_wait())
            self._refresh_scope()
            policy = self._request.policy or self.config.policy
            self._policy = Policy.named(policy, self.probe, self._driver_wait())
            idle = [gpu._replace(processes=(), explained_memory=None) for gpu in node]
            best_case = choose(self.need, self._scope.statuses(idle, []), self._policy)
            if len(best_case.candidates) < self.need.gpu_count + self.need.leave_free:
                raise NotEnoughGpusError(
                    f"this request can never be met here: {self.explain(best_case)}"
                )
            on_error.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._leave_queue()
        self.probe.__exit__()

    def acquire(self, on_granted: OnGranted) -> HeldClaim:
        """Makes a claim, and waits for it as long as the request allows."""
        patience, said = Deadline(self._request.wait), ""
        while isinstance(result := self.attempt(on_granted), Choice):
            if patience.left:
                self.join_queue(result)
                if not self._settling.left and (reason := self.explain(result)) != said:
                    logging.getLogger("gpuclaim").warning("gpuclaim: waiting: %s", reason)
                    said = reason
            elif self._request.wait:
                waited = format_duration(self._request.wait)
                raise NotEnoughGpusError(f"gave up after {waited}: {self.explain(result)}")
            elif not self._settling.left:
                raise NotEnoughGpusError(self.explain(result))
            pause = patience if patience.left else self._settling
            while pause.pause(_LEDGER_INTERVAL) and not self.worth_trying():
                pass
        return result

    def attempt(self, on_granted: OnGranted) -> HeldClaim | Choice:
        """Tries once. Returns the claim, or else the choice that fell short."""

        def snapshot() -> Sequence[Gpu]:
            with deadline.not_counting():  # A slow driver must not use up the lock's time.
                return self._snapshot()

        def decide(node: Sequence[Gpu], claims: Sequence[UserClaim]) -> Choice:
            served = {claim.id for claim in claims}
            waiters = [waiter for waiter in earlier if waiter.claim.id not in served]
            statuses = here.statuses(node, claims)
            choice = choose(self.need, statuses, self._policy, waiters, here.parents)
            return choice._replace(gpus=[]) if here.has_lost_its_parent(claims) else choice

        with legacy_locks.held() as legacy_lock_held, self._undone_on_error():
            self._refresh_scope()
            self._notice_changes()
            here, earlier = self._scope, self.earlier_waiters()
            draft = self._draft._replace(parents=here.parents)
            deadline = Deadline(self.config.deadline)
            tried = allocation.attempt(
                self._ledger, snapshot, decide, draft, deadline, self._policy.choose_outside_lock
            )
            interval = _SETTLING_INTERVAL if self._settling.left else _PROBE_INTERVAL
            self._next_probe = Deadline(interval)
            if not tried.claim:
                return tried.decision
            self._leave_queue()
            gpus, variables = tried.decision.gpus, tried.variables(self.config.device_ids)
            held = HeldClaim(self._ledger, tried.claim, gpus, variables, legacy_lock_held)
            on_granted(held)
            self._draft = UserClaim.new(shared=draft.shared, label=draft.label)
            return held

    def explain(self, shortage: Choice) -> str:
        return shortage.explain(self._scope.limit)

    def statuses(self) -> list[GpuStatus]:
        """Returns how the GPUs within reach stand now. It claims nothing."""
        self._refresh_scope()
        claims = self._ledger.live()
        return self._scope.statuses(self._snapshot(), claims)

    def worth_trying(self) -> bool:
        """Whether another attempt may end otherwise. It is cheap enough to ask very often."""
        return self._notice_changes() or not self._next_probe.left

    def join_queue(self, shortage: Choice) -> None:
        """Takes a place in the queue, unless it has one."""
        if not self._place:
            claim = self._draft._replace(created=time.time(), parents=self._scope.parents)
            candidates = tuple(gpu.uuid for gpu in shortage.candidates)
            self._place = Waiter(claim, candidates, self.need.gpu_count, self.need.min_memory)
            self._queue.join(self._place)

    def earlier_waiters(self) -> list[Waiter]:
        """Returns those within the same parents who came first.

        One that is stopped is left out, since it would block all the others.
        """
        waiters = []
        for waiter in self._queue.waiters():
            if self._place and waiter.claim.id == self._place.claim.id:
                break
            if waiter.claim.parents == self._scope.parents and not is_stopped(waiter):
                waiters.append(waiter)
        return waiters

    def _leave_queue(self) -> None:
        if self._place:
            self._queue.leave(self._place)
            self._place = None

    def _refresh_scope(self) -> None:
        self._scope = scope.find(self._environment, self._inherited, self.config)
        if self._place and self._place.claim.parents != self._scope.parents:
            self._leave_queue()

    def _notice_changes(self) -> bool:
        """Returns whether the claims or the earlier waiters have changed since the last call."""
        claims = {claim.id for claim in self._ledger.live()}
        before = self._seen or ({claim.id for claim in self._ledger.read()}, [])
        self._seen = (claims, [waiter.claim.id for waiter in self.earlier_waiters()])
        if before[0] - claims:
            self._settling = Deadline(_SETTLING_TIME)
        return self._seen != before

    @contextlib.contextmanager
    def _undone_on_error(self) -> Iterator[None]:
        """Ends the new claim if the block fails. Ctrl-C may come at any point of it."""
        claim_id = self._draft.id
        try:
            yield
        except BaseException:
            for claim in self._ledger.read():
                if claim.id == claim_id:
                    self._ledger.end(claim, Deadline(5))
            raise

    def _snapshot(self) -> Sequence[Gpu]:
        return self.probe.snapshot(self._driver_wait())

    def _driver_wait(self) -> Deadline:
        return Deadline(self.config.driver_wait)


def within_reach() -> list[GpuStatus]:
    """Returns how the GPUs that this process could claim stand now."""
    with Claimant(Request(Need(0))) as claimant:
        return claimant.statuses()
