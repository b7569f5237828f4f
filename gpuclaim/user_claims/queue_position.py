"""A claimant's place in the queue, and when its next attempt is worth making.

Only a claimant at the front watches the claims and the driver. One that is behind others cannot be
served before them, so it sleeps until the nearest of those leaves, or rings to say that it sees
other GPUs than before. Most of a long queue is thus asleep at any time.
"""

import contextlib
import select
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import StateError
from gpuclaim.claims import fairness
from gpuclaim.claims.availability import GpuStatus
from gpuclaim.claims.choice import Choice
from gpuclaim.claims.folder import DeletedError
from gpuclaim.claims.public_folder import PublicFolder
from gpuclaim.claims.record import UserClaim, Waiter
from gpuclaim.claims.user_ledger import Queue, UserLedger, is_still_there, is_stopped

# Seconds between attempts when there is no news. Nothing announces a change in the driver.
_AT_THE_FRONT, _WHILE_ALL_ARE_CLAIMED = 1.0, 5.0
_FOR_EACH_AHEAD, _LONGEST = 5.0, 120.0
# The driver goes on listing a process for a moment after its claim has ended.
_SETTLING_TIME, _WHILE_SETTLING = 1.0, 0.03
# Nor does anything announce that a waiter has been stopped, or the queue deleted.
_CHECK_INTERVAL = 1.0
_POLL_INTERVAL = 0.05


class QueuePosition:
    """One claimant's waiting, with a place in the queue or without."""

    def __init__(self, ledger: UserLedger, launch: str = "") -> None:
        self._launch = launch
        self._ledger, self._queue, self._watcher = ledger, Queue(), RecordWatcher()
        self.place: Waiter | None = None
        self.settling = Deadline(0)
        """Until when a GPU may look busy only because its claim has just ended."""
        self._ahead: Sequence[Waiter] = ()
        self._claims_seen: set[str] | None = None
        self._gpus_seen: object = None
        self._due, self._next_check = Deadline(0), Deadline(0)

    def join(self, claim: UserClaim, shortage: Choice) -> None:
        """Takes a place in the queue, unless it has one."""
        if not self.place:
            candidates, need = tuple(gpu.uuid for gpu in shortage.candidates), shortage.need
            self.place = self._queue.last_place(
                Waiter(claim, candidates, need.gpu_count, need.min_memory)
            )
        with contextlib.suppress(DeletedError):  # `wait` stores it again.
            self._queue.keep(self.place)

    def leave(self) -> None:
        if self.place:
            self._queue.leave(self.place)
        self.place, self._ahead, self._due = None, (), Deadline(0)
        self._watcher.follow([])

    def earlier_waiters(self, parents: tuple[str, ...]) -> list[Waiter]:
        """Returns those within the same parents who came first.

        One that is stopped is left out, since it would block all the others.
        """
        waiters = self._queue.waiters(before=self.place)
        return [w for w in waiters if w.claim.parents == parents and not is_stopped(w)]

    def notice_endings(self) -> None:
        """Starts the settling time if a claim has ended since the last attempt."""
        seen = self._claims_seen or {claim.id for claim in self._ledger.read()}
        if seen - {claim.id for claim in self._ledger.live()}:
            self.settling = Deadline(_SETTLING_TIME)

    def plan(
        self,
        shortage: Choice,
        node: Sequence[GpuStatus],
        earlier: Sequence[Waiter],
        claims: Sequence[UserClaim],
    ) -> None:
        """Decides what to wait for, after an attempt that has fallen short."""
        need, candidates = shortage.need, [gpu.uuid for gpu in shortage.candidates]
        usable = fairness.usable(candidates, need.min_memory, node)
        self._ring_if_changed(
            (usable, [s.gpu.uuid for s in node if s.unavailable_reason], len(node))
        )
        ahead, unwanted = fairness.just_ahead(usable, fairness.servable(earlier, node))
        self._claims_seen = {claim.id for claim in claims}
        if len(unwanted) < need.gpu_count:
            ahead, claims = ahead or list(earlier[-1:]), ()
            interval = min(_FOR_EACH_AHEAD * len(earlier), _LONGEST) or _AT_THE_FRONT
        elif not need.share and all(s.claims for s in node if s.gpu.uuid in usable):
            interval, self.settling = _WHILE_ALL_ARE_CLAIMED, Deadline(0)
        else:
            interval = _WHILE_SETTLING if self.settling.left else _AT_THE_FRONT
        # Once another rank of the launch has been served, so has this one.
        ahead += [w for w in earlier if self._launch and w.claim.launch == self._launch]
        ahead = list(dict.fromkeys(ahead))
        # While it settles, the reason for waiting goes untold, so another attempt must follow.
        self._ahead, self._due = ahead, Deadline(min(interval, self.settling.left or interval))
        self._watcher.follow(
            [Record(self._ledger.folder, claim, claim.uuids) for claim in claims]
            + [Record(self._queue.folder, waiter.claim, waiter.candidates) for waiter in ahead]
        )

    def plan_after_fault(
        self, shortage: Choice, node: Sequence[GpuStatus], parents: tuple[str, ...]
    ) -> None:
        """Decides what to wait for, after an attempt that has failed, by the last that did not."""
        earlier = []
        with contextlib.suppress(StateError):
            earlier = self.earlier_waiters(parents)
        self.settling = Deadline(0)
        self.plan(shortage, [status._replace(claims=()) for status in node], earlier, ())

    def wait(self, deadline: Deadline) -> bool:
        """Waits until another attempt may end otherwise. Returns False at the deadline."""
        while self._due.left:
            if not self._next_check.left:
                self._next_check = Deadline(_CHECK_INTERVAL)
                if self.place:
                    with contextlib.suppress(StateError):
                        self._queue.keep(self.place)
                if any(map(is_stopped, self._ahead)):
                    break
            if self._watcher.wait(deadline.within(min(self._due.left, self._next_check.left))):
                break
            if not deadline.left:
                return False
        return True

    def _ring_if_changed(self, gpus: object) -> None:
        if self.place and self._gpus_seen not in (None, gpus):
            self._queue.folder.ring(self.place.claim.id)
        self._gpus_seen = gpus


class Record(NamedTuple):
    """A claim or a place, and where it lies."""

    folder: PublicFolder[Any]
    claim: UserClaim
    uuids: Sequence[str]


class RecordWatcher:
    """Sleeps on the records' kernel copies. One with none, as in a sandbox, is polled."""

    def __init__(self) -> None:
        self._connections: dict[tuple[int, str], socket.socket] = {}
        self._polled: list[Record] = []
        self._next_poll = Deadline(0)

    def follow(self, records: Sequence[Record]) -> None:
        """Watches these records, and no others."""
        # A copy takes only so many connections in its life, so those that still serve are kept.
        ended = self._ended(0)
        kept, self._connections, self._polled = self._connections, {}, []
        for record in records:
            key = (id(record.folder), record.claim.id)
            if key in kept and kept[key].fileno() not in ended:
                self._connections[key] = kept.pop(key)
                continue
            with contextlib.suppress(OSError):
                self._connections[key] = record.folder.copies.connect(record.claim.id)
                continue
            self._polled.append(record)
        for connection in kept.values():
            connection.close()

    def wait(self, deadline: Deadline) -> bool:
        """Waits for news of any record. Returns False if the time runs out first."""
        while True:
            if self._polled and not self._next_poll.left:
                if not all(is_still_there(*record) for record in self._polled):
                    return True
                self._next_poll = Deadline(_POLL_INTERVAL)
            if self._ended(
                min(deadline.left, self._next_poll.left) if self._polled else deadline.left
            ):
                return True
            if not deadline.left:
                return False

    def _ended(self, seconds: float) -> list[int]:
        """Returns the connections that have been closed, and waits that long for the first."""
        poll = select.poll()
        for connection in self._connections.values():
            poll.register(connection, select.POLLIN)
        return [fd for fd, _ in poll.poll(1000 * seconds)]
