"""Users' own claims, and the queue for them."""

import contextlib
from collections.abc import Sequence

from gpuclaim.base import file_locks, files
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.processes import Process, ProcessId
from gpuclaim.claims import record
from gpuclaim.claims.ledger import ALIVE, DEAD, Ending, Ledger
from gpuclaim.claims.paths import USERS_FOLDER
from gpuclaim.claims.public_folder import PublicFolder
from gpuclaim.claims.record import UserClaim, Waiter


class UserLedger(Ledger[UserClaim]):
    """The ledger of users' claims. One lives while its record is locked, or its owner runs."""

    folder: PublicFolder[UserClaim]

    def __init__(self) -> None:
        super().__init__(
            PublicFolder(USERS_FOLDER, "claims", record.decode_user_claim), self._by_locks
        )

    def end(self, claim: UserClaim, deadline: Deadline, released: bool = True) -> Ending:
        try:
            return super().end(claim, deadline, released)
        except BaseException:
            # Half ended by Ctrl-C, it would keep its other GPUs for as long as its owner lives.
            self.folder.remove(claim.id, claim.uuids)
            raise

    def holder_of(self, claim: UserClaim) -> ProcessId | None:
        """Returns the holder only if it is that user's, since anyone could name any process."""
        holder = super().holder_of(claim)
        return holder if holder and _runs_as(holder, claim.uid) else None

    def wait_for_end(self, claim: UserClaim) -> None:
        path = self.folder.path(claim.uuids[0], claim.id)
        with contextlib.suppress(OSError), files.opened(path) as fd:
            file_locks.wait_for_writer(fd)
        if _runs_as(claim.owner, claim.uid):
            claim.owner.wait_until_gone(Deadline(float("inf")), longest_pause=0.5)

    def _by_locks(self, claims: Sequence[UserClaim]) -> list[str]:
        return [ALIVE if _lives(self.folder, claim, claim.uuids) else DEAD for claim in claims]


class Queue:
    """The users' claims that wait for GPUs. A place lives as long as a claim would."""

    def __init__(self) -> None:
        self._folder = PublicFolder(USERS_FOLDER, "queue", record.decode_waiter)

    def waiters(self) -> list[Waiter]:
        """Returns those that live, in the order in which they came."""
        live = [w for w in self._folder.read() if w.candidates and self._lives(w)]
        return sorted(live, key=lambda waiter: waiter.claim.created or 0)

    def join(self, waiter: Waiter) -> None:
        """Adds the waiter, and clears away those that have died."""
        self._folder.prepare()
        for other in self._folder.read():
            if not self._lives(other):
                self.leave(other)
        self._folder.add(waiter.claim.id, waiter.candidates, waiter.encode())

    def leave(self, waiter: Waiter) -> None:
        self._folder.remove(waiter.claim.id, waiter.candidates)

    def _lives(self, waiter: Waiter) -> bool:
        return _lives(self._folder, waiter.claim, waiter.candidates)


def is_stopped(waiter: Waiter) -> bool:
    """Whether the waiter's process is suspended, as by Ctrl-Z."""
    process = Process.find(waiter.claim.owner.pid)
    return bool(process and process.id == waiter.claim.owner and process.state in "Tt")


def _lives(
    folder: PublicFolder[UserClaim] | PublicFolder[Waiter], claim: UserClaim, uuids: Sequence[str]
) -> bool:
    if not uuids:  # It may be in the making.
        return claim.owner.alive()
    # Some programs close every descriptor that they inherit.
    return folder.is_locked(claim.id, uuids[0]) or _runs_as(claim.owner, claim.uid)


def _runs_as(identity: ProcessId, uid: int) -> bool:
    process = Process.find(identity.pid)
    return bool(process and process.id == identity and not process.ended and process.uid == uid)
