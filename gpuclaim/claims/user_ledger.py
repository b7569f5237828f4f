"""Users' own claims, and the queue for them."""

import contextlib
import math
import time
from collections.abc import Sequence
from typing import Any

from gpuclaim.base import children, file_locks, files, processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.paths import USERS_FOLDER
from gpuclaim.base.processes import Process, ProcessId
from gpuclaim.claims import record
from gpuclaim.claims.faults import Fault
from gpuclaim.claims.ledger import RELEASED, ClaimEnd, Ledger
from gpuclaim.claims.public_folder import PublicFolder
from gpuclaim.claims.record import UserClaim, Waiter

_LEAST_STEP = 0.001


class UserLedger(Ledger[UserClaim]):
    """The ledger of users' claims. One lives while its record is locked, or its owner runs."""

    folder: PublicFolder[UserClaim]

    def __init__(self) -> None:
        super().__init__(
            PublicFolder(USERS_FOLDER, "claims", record.decode_user_claim), self._unlocked
        )

    def end(
        self,
        claim: UserClaim,
        deadline: Deadline,
        how: str = RELEASED,
        faults: Sequence[Fault] = (),
    ) -> ClaimEnd:
        try:
            return super().end(claim, deadline, how, faults)
        except BaseException:
            # Half ended by Ctrl-C, it would keep its other GPUs for as long as its owner lives.
            self.folder.remove(claim.id, claim.uuids)
            raise

    def holder_of(self, claim: UserClaim) -> ProcessId | None:
        """Returns the holder only if it is that user's, since anyone could name any process."""
        holder = super().holder_of(claim)
        return holder if holder and _runs_as(holder, claim.uid) else None

    def monitor_of(self, claim: UserClaim) -> ProcessId | None:
        """Returns None: the holder of a user's claim does that work too."""
        return None

    def is_ours_and_live(self, claim: UserClaim) -> bool:
        """Whether this user has the claim's GPUs right now."""
        return self.folder.is_ours(claim.id) and is_still_there(self.folder, claim, claim.uuids)

    def wait_for_end(self, claim: UserClaim) -> None:
        path = self.folder.path(claim.uuids[0], claim.id)
        try:
            with files.opened(path) as fd:
                file_locks.wait_for_writer(fd)
        except OSError:
            with contextlib.suppress(OSError), self.folder.copies.connect(claim.id) as copy:
                children.wait_readable(copy.fileno(), Deadline(math.inf))
        if _runs_as(claim.owner, claim.uid):
            claim.owner.sleep_until_gone()

    def _unlocked(self, claims: Sequence[UserClaim]) -> list[UserClaim]:
        return [claim for claim in claims if not _lives(self.folder, claim, claim.uuids)]


class Queue:
    """The users' claims that wait for GPUs. A place lives as long as a claim would."""

    def __init__(self) -> None:
        self.folder = PublicFolder(USERS_FOLDER, "queue", record.decode_waiter)

    def waiters(self, before: Waiter | None = None) -> list[Waiter]:
        """Returns those that live, in the order in which they came, up to the one `before`."""
        found = [w for w in self.folder.read() if not before or _order(w) < _order(before)]
        return sorted((w for w in found if w.candidates and self._lives(w)), key=_order)

    def last_place(self, waiter: Waiter) -> Waiter:
        """Returns the waiter with a time that is after all others', even if the clock was set back.

        It also clears away those that have died.
        """
        times = [time.time()]
        for other in self.folder.read():
            if self._lives(other):
                times.append((other.claim.created or 0) + _LEAST_STEP)
            else:
                self.leave(other)
        return waiter._replace(claim=waiter.claim._replace(created=max(times)))

    def keep(self, waiter: Waiter) -> None:
        """Stores the waiter's place if it is new, or has been deleted."""
        if self.folder.was_deleted(waiter.claim.id, waiter.candidates):
            self.folder.add(waiter.claim.id, waiter.candidates, waiter.encode())

    def leave(self, waiter: Waiter) -> None:
        self.folder.remove(waiter.claim.id, waiter.candidates)

    def _lives(self, waiter: Waiter) -> bool:
        return _lives(self.folder, waiter.claim, waiter.candidates)


def is_still_there(folder: PublicFolder[Any], claim: UserClaim, uuids: Sequence[str]) -> bool:
    """Whether a record that was read earlier has been neither removed nor left by its owner."""
    if folder.was_deleted(claim.id, uuids[:1]):
        return folder.copies.is_held(claim.id)
    return _lives(folder, claim, uuids)


def is_stopped(waiter: Waiter) -> bool:
    """Whether the waiter's process is suspended, as by Ctrl-Z."""
    process = processes.find_in_any_namespace(waiter.claim.owner)
    return bool(process and process.state in "Tt")


def _order(waiter: Waiter) -> tuple[float, str]:
    return waiter.claim.created or 0, waiter.claim.id


def _lives(folder: PublicFolder[Any], claim: UserClaim, uuids: Sequence[str]) -> bool:
    if not uuids:  # It may be in the making.
        return claim.owner.alive()
    # Some programs close every descriptor that they inherit.
    return folder.is_locked(claim.id, uuids[0]) or _runs_as(claim.owner, claim.uid)


def _runs_as(identity: ProcessId, uid: int) -> bool:
    process = Process.find(identity.pid)
    return bool(process and process.id == identity and not process.ended and process.uid == uid)
