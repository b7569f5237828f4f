"""Notices when a claim or a place in the queue ends, at next to no cost."""

import contextlib
import select
import socket
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuclaim.base.deadline import Deadline
from gpuclaim.claims.public_folder import PublicFolder
from gpuclaim.claims.record import UserClaim
from gpuclaim.claims.user_ledger import is_still_there

_POLL_INTERVAL = 0.05


class Record(NamedTuple):
    """A claim or a place, and where it lies."""

    folder: PublicFolder[Any]
    claim: UserClaim
    uuids: Sequence[str]


class Lookout:
    """Sleeps on the records' marks. One with no mark, such as an earlier release's, is polled."""

    def __init__(self) -> None:
        self._connections: dict[tuple[int, str], socket.socket] = {}
        self._unmarked: list[Record] = []
        self._next_poll = Deadline(0)

    def follow(self, records: Sequence[Record]) -> None:
        """Watches these records, and no others."""
        # A mark takes only so many connections in its life, so those that still serve are kept.
        ended = self._ended(0)
        kept, self._connections, self._unmarked = self._connections, {}, []
        for record in records:
            key = (id(record.folder), record.claim.id)
            if key in kept and kept[key].fileno() not in ended:
                self._connections[key] = kept.pop(key)
                continue
            with contextlib.suppress(OSError):
                self._connections[key] = record.folder.marks.connect(record.claim.id)
                continue
            self._unmarked.append(record)
        for connection in kept.values():
            connection.close()

    def wait(self, deadline: Deadline) -> bool:
        """Waits for news of any record. Returns False if the time runs out first."""
        while True:
            if self._unmarked and not self._next_poll.left:
                if not all(is_still_there(*record) for record in self._unmarked):
                    return True
                self._next_poll = Deadline(_POLL_INTERVAL)
            if self._ended(
                min(deadline.left, self._next_poll.left) if self._unmarked else deadline.left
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
