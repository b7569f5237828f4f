"""Makes claims in the users' ledger, queueing for them if asked to."""

import contextlib
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from gpuclaim import config
from gpuclaim.base import file_locks, files
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import DriverError, NotEnoughGpusError, StateError
from gpuclaim.base.units import format_duration
from gpuclaim.claims import allocation, availability, fairness, shares
from gpuclaim.claims.availability import GpuStatus
from gpuclaim.claims.choice import Choice, choose
from gpuclaim.claims.folder import DeletedError
from gpuclaim.claims.need import ANY_INSTANCE, Need
from gpuclaim.claims.policies import Policy
from gpuclaim.claims.record import UserClaim, Waiter
from gpuclaim.claims.user_ledger import UserLedger
from gpuclaim.config import Config
from gpuclaim.holders import launch
from gpuclaim.node.gpus import Gpu
from gpuclaim.node.probe import Probe
from gpuclaim.node.withheld import Withheld
from gpuclaim.user_claims import keeper, request, scope
from gpuclaim.user_claims.queue_position import QueuePosition
from gpuclaim.user_claims.ranks import Launch
from gpuclaim.user_claims.request import Request

OTHER_TOOLS_LOCKS = (
    "/tmp/safe_gpu/gpu-lock-magic-RaNdOM-This_Name-NEED_BE-THE_SAME-Across_Users",
    "/tmp/gpu_allocation_lock",
)
# safe-gpu keeps its lock while CUDA starts, which can take 15 s.
_OTHER_LOCKS_TIME = 30.0
_HOLDER_START_TIME, _RELEASE_TIME = 30.0, 5.0
_ALONE = Launch()


class HeldClaim(NamedTuple):
    """A claim that this process has made, and has to release."""

    ledger: UserLedger
    claim: UserClaim
    gpus: Sequence[Gpu]
    variables: dict[str, str]
    """The environment variables that give a process these GPUs."""
    blocks_other_tools: bool = False
    """safe-gpu or gpu_allocator is kept waiting until the claim shows in nvidia-smi."""

    @property
    def descriptors(self) -> list[int]:
        """What a child must inherit to keep the claim alive."""
        return self.ledger.folder.descriptors(self.claim.id)

    def start_holder(self, settings: Config) -> None:
        ready_by = Deadline(_HOLDER_START_TIME) if self.blocks_other_tools else None
        launch.start(self.ledger, self.claim, self.gpus, settings, ready_by)

    def start_keeper(self) -> Callable[[], None]:
        """Makes the claim last as long as all that this process starts. Returns the way back."""
        with files.explained("start", "the claim's keeper", "check `ulimit -u`"):
            return keeper.start(self.claim.id, self.descriptors)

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


OnGranted = Callable[[HeldClaim], None]
"""Starts a new claim's placeholders. Other tools are kept from choosing until it returns."""


class Claimant:
    """Serves one request, any number of times. Entering it raises if that can never be met."""

    def __init__(self, request: Request, label: str = "", ranks: Launch = _ALONE) -> None:
        self.need, self._request, self.config = request.need, request, config.load()
        label = (label or os.path.basename(sys.argv[0] if sys.argv else ""))[:60]
        self._label, self._launch = label, ranks
        self._draft = self._new_draft()
        self._ledger, self._environment = UserLedger(), dict(os.environ)
        self._position = QueuePosition(self._ledger, ranks.key)
        self._node: Sequence[GpuStatus] = ()
        """How all the node's GPUs stood at the last look, also those out of reach."""
        self._said = ""

    def __enter__(self) -> "Claimant":
        with contextlib.ExitStack() as on_error:
            self.probe = on_error.enter_context(Probe())
            with contextlib.suppress(DeletedError):  # The attempt will make it again.
                self._ledger.folder.prepare()
            node = self._snapshot(is_first=True)
            request.check_excluded(self.need, node)
            self._inherited = scope.inherited_gpus(self._environment, node, self._driver_wait())
            self._positions = {gpu.uuid: n for n, gpu in enumerate(self._inherited)}
            self._refresh_scope()
            policy = self._request.policy or self.config.policy
            self._policy = Policy.named(policy, self.probe, self._driver_wait())
            idle = [gpu._replace(processes=(), explained_memory=None) for gpu in node]
            reach = self._scope.statuses(idle, [])
            self.need = request.with_allocation_type(self.need, reach)
            best_case = choose(self.need, reach, self._policy)
            if len(best_case.candidates) < self.need.gpu_count + self.need.leave_free:
                raise NotEnoughGpusError(
                    f"this request can never be met here: {self.explain(best_case)}"
                )
            self._shortage, self._node = best_case, self._scope.whole_node(node, [])
            on_error.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._position.leave()
        self.probe.__exit__()

    def acquire(self, on_granted: OnGranted) -> HeldClaim:
        """Makes a claim, and waits for it as long as the request allows.

        Waiting outlasts a fault of the driver or the ledger, but not one of `on_granted`.
        """

        timeout, was_granted = Deadline(self._request.wait), False

        def note_grant(held: HeldClaim) -> None:
            nonlocal was_granted
            was_granted = True
            on_granted(held)

        while True:
            try:
                if isinstance(result := self.attempt(note_grant), HeldClaim):
                    return result
            except (DriverError, StateError) as error:
                if was_granted or not timeout.left:
                    raise
                self._position.plan_after_fault(self._shortage, self._node, self._scope.parents)
                self._say_why(str(error))
            else:
                self._give_up_or_say_why(result, timeout)
            if timeout.left:
                self.join_queue(self._shortage)
            self._position.wait(timeout if self._request.wait else self._position.settling)

    def attempt(self, on_granted: OnGranted) -> HeldClaim | Choice:
        """Tries once. Returns the claim, or else the choice that fell short."""

        def snapshot() -> Sequence[Gpu]:
            with deadline.not_counting():  # A slow driver must not use up the lock's time.
                return self._snapshot()

        def decide(node: Sequence[Gpu], claims: Sequence[UserClaim]) -> Choice:
            served = {claim.id for claim in claims}
            unserved = [waiter for waiter in earlier if waiter.claim.id not in served]
            waiters = fairness.servable(unserved, here.whole_node(node, claims))
            statuses = sorted(
                here.statuses(node, claims), key=lambda s: self._position_in_list(s.gpu)
            )
            choice = choose(self.need, statuses, self._policy, waiters, here.parents)
            if here.has_lost_its_parent(claims):
                return choice._replace(gpus=[])
            if gpus := self._gpus_of_other_ranks(statuses, claims):
                return choice._replace(gpus=gpus)
            if "CUDA_VISIBLE_DEVICES" in self._environment and not self.need.include:
                return choice._replace(gpus=sorted(choice.gpus, key=self._position_in_list))
            return choice

        with _other_tools_locks() as blocks_other_tools, self._undone_on_error():
            self._end_idle_keepers()
            self._refresh_scope()
            self._position.notice_endings()
            here, earlier = self._scope, self._position.earlier_waiters(self._scope.parents)
            draft = self._draft._replace(parents=here.parents)
            deadline = Deadline(self.config.deadline)
            tried = allocation.attempt(
                self._ledger, snapshot, decide, draft, deadline, self._policy.choose_outside_lock
            )
            self._node = here.whole_node(tried.node, tried.others)
            if not tried.claim:
                self._shortage = tried.decision
                self._position.plan(self._shortage, self._node, earlier, tried.others)
                return self._shortage
            self._position.leave()
            gpus, variables = tried.decision.gpus, tried.variables(self.config.device_ids)
            variables.update(shares.variables(tried.claim, self._environment.__contains__))
            held = HeldClaim(self._ledger, tried.claim, gpus, variables, blocks_other_tools)
            on_granted(held)
            self._draft = self._new_draft()
            return held

    def explain(self, shortage: Choice) -> str:
        """Words the shortage. A GPU that no longer tells its UUID is not in it, and is added."""
        listed = {status.gpu.uuid for status in shortage.statuses}
        nameless = [s for s in self._node if not s.gpu.uuid and "" not in listed]
        faults = availability.explain(nameless) if self._scope.uuids - listed else ""
        return ". ".join(filter(None, [shortage.explain(self._scope.limit), faults]))

    def statuses(self) -> list[GpuStatus]:
        """Returns how the GPUs within reach stand now. It claims nothing."""
        self._refresh_scope()
        claims, node = self._ledger.live(), self._snapshot()
        self._node = self._scope.whole_node(node, claims)
        return self._scope.statuses(node, claims)

    def worth_trying(self) -> bool:
        """Whether another attempt may end otherwise. It is cheap enough to ask very often."""
        return self._position.wait(Deadline(0))

    def join_queue(self, shortage: Choice) -> None:
        """Takes a place in the queue, unless it has one."""
        self._position.join(self._draft._replace(parents=self._scope.parents), shortage)

    def earlier_waiters(self) -> list[Waiter]:
        """Returns those that came first, and can still be served."""
        return fairness.servable(self._position.earlier_waiters(self._scope.parents), self._node)

    def _new_draft(self) -> UserClaim:
        key, rank = self._launch
        return UserClaim.new(shared=self.need.share, label=self._label, launch=key, rank=rank)

    def _gpus_of_other_ranks(
        self, statuses: Sequence[GpuStatus], claims: Sequence[UserClaim]
    ) -> list[Gpu]:
        """Returns the GPUs that the launch has already, in its order, if they are within reach."""
        usable = {s.gpu.uuid: s.gpu for s in statuses if not self.need.mismatch(s)}
        for claim in self._launch.to_join(claims):
            if usable.keys() >= set(claim.uuids) and self._ledger.is_ours_and_live(claim):
                return [usable[uuid] for uuid in claim.uuids]
        return []

    def _position_in_list(self, gpu: Gpu) -> int:
        """Returns the GPU's place in the inherited list, or in PCI order if there is no list."""
        return self._positions[gpu.uuid]

    def _give_up_or_say_why(self, shortage: Choice, timeout: Deadline) -> None:
        if self._request.wait and not timeout.left:
            waited = format_duration(self._request.wait)
            raise NotEnoughGpusError(f"gave up after {waited}: {self.explain(shortage)}")
        if self._position.settling.left:
            return
        if not self._request.wait:
            raise NotEnoughGpusError(self.explain(shortage))
        self._say_why(self.explain(shortage))

    def _say_why(self, reason: str) -> None:
        if reason != self._said:
            logging.getLogger("gpuclaim").warning("gpuclaim: waiting: %s", reason)
            self._said = reason

    def _end_idle_keepers(self) -> None:
        """Frees the GPUs of a command that has only just ended."""
        for claim in reversed(self._ledger.live()):  # A claim keeps the one around it alive.
            if not claim.owner.alive():
                keeper.end_if_idle(claim.id)

    def _refresh_scope(self) -> None:
        self._scope = scope.find(self._environment, self._inherited, self.config)
        if self._position.place and self._position.place.claim.parents != self._scope.parents:
            self._position.leave()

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

    def _snapshot(self, is_first: bool = False) -> Sequence[Gpu]:
        """Returns the GPUs, with a fault for each that has given this user no context."""
        node, withheld = self.probe.snapshot(self._driver_wait()), Withheld.by_user()
        rules = availability.Rules.within_claim(self.config)

        def is_unused(gpu: Gpu) -> bool:
            return not GpuStatus(gpu, (), rules).blockers

        withheld.retry(withheld.applied_to(node), self._driver_wait(), is_first, is_unused)
        return withheld.applied_to(node)

    def _driver_wait(self) -> Deadline:
        return Deadline(self.config.driver_wait)


def within_reach(with_instances: bool = False) -> list[GpuStatus]:
    """Returns how the GPUs that this process could claim stand now.

    MIG instances are left out unless they are asked for, or are all that the process has.
    """
    with Claimant(Request(Need(0))) as claimant:
        wanted = with_instances or claimant.need.allocation_type == ANY_INSTANCE
        return [status for status in claimant.statuses() if wanted or not status.gpu.instance]


@contextlib.contextmanager
def _other_tools_locks() -> Iterator[bool]:
    """Holds the locks of safe-gpu and gpu_allocator, and gives whether either exists.

    Those tools choose by what nvidia-smi shows. gpuclaim's own claims share the locks.
    """
    timeout, found = Deadline(_OTHER_LOCKS_TIME), False
    with contextlib.ExitStack() as stack:
        for path in OTHER_TOOLS_LOCKS:
            with contextlib.suppress(OSError):
                fd = stack.enter_context(files.opened(path))
                _take_lock(fd, path, timeout)
                # A process forked meanwhile shares the lock, so closing would not drop it.
                stack.callback(file_locks.drop, fd)
                found = True
        yield found


def _take_lock(fd: int, path: str, timeout: Deadline) -> None:
    while True:
        try:
            return file_locks.take(fd, exclusive=False)
        except BlockingIOError:
            if not timeout.pause(0.02):
                # That tool may have chosen a GPU, and still be starting CUDA on it.
                raise StateError(
                    f"another process keeps {path} locked", "`lslocks` names it"
                ) from None
