"""Copies of users' records that the kernel keeps, and that nobody can delete.

A copy is a few sockets in Linux's abstract namespace, so it lasts while any process has them open.
The first one listens, and whoever connects to it is woken when it closes. The names of the others
spell out the record, piece by piece, and anyone can read those in /proc. So a copy also
shows a record to containers that have a /tmp of their own, as long as they share the network.
"""

import contextlib
import errno
import hashlib
import os
import re
import socket
from collections.abc import Iterator

from gpuclaim.base import files
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import StateError
from gpuclaim.claims.record import tmp_of

# A name has at most 107 bytes, and the rest of them say whose piece it is.
_PIECE_SIZE = 70
_MOST_CONNECTIONS = 128
_PAUSE_FOR_LOCK = 0.002
_locks: set[socket.socket] = set()


class KernelCopies:
    """The copies of the records in the folder ROOT/NAME, whichever /tmp that lies in."""

    def __init__(self, root: str, name: str) -> None:
        self._folder = f"{root}/{name}"

    @contextlib.contextmanager
    def made(self, record_id: str, text: str) -> Iterator[list[int]]:
        """Gives a new copy's descriptors, the listener's first."""
        name, whole = self._name(record_id), f"{record_id} {text.strip()}"
        pieces = [whole[at : at + _PIECE_SIZE] for at in range(0, len(whole), _PIECE_SIZE)]
        names = [name, *(f"{name}/{n}/{len(pieces)}/{piece}" for n, piece in enumerate(pieces))]
        with contextlib.ExitStack() as stack:
            sockets = [stack.enter_context(socket.socket(socket.AF_UNIX)) for _ in names]
            for each, own_name in zip(sockets, names, strict=True):
                each.bind(own_name)
            sockets[0].listen(_MOST_CONNECTIONS)
            sockets[0].setblocking(False)
            yield [each.fileno() for each in sockets]

    def read(self) -> dict[str, bytes]:
        """Returns each copy's record, by id. A copy that has been revoked may be among them."""
        pieces = self._pieces()
        if any(len(found) != total for (_, total), found in pieces.items()):
            # The kernel's list can skip a line while sockets come and go.
            for copy, found in self._pieces().items():
                pieces.setdefault(copy, {}).update(found)
        records = {}
        for (key, total), found in pieces.items():
            record_id, _, text = "".join(found[n] for n in sorted(found)).partition(" ")
            if len(found) == total and self._name(record_id) == f"\0{key}":
                records[record_id] = text.encode()
        return records

    def is_held(self, record_id: str) -> bool:
        """Whether the record has a copy that has not been revoked."""
        try:
            self.connect(record_id).close()
        except OSError as error:
            return isinstance(error, BlockingIOError)  # It has too many connections.
        return True

    def connect(self, record_id: str) -> socket.socket:
        """Returns a socket that becomes readable when the copy ends, or its owner rings."""
        connection = socket.socket(socket.AF_UNIX)
        try:
            connection.setblocking(False)
            connection.connect(self._name(record_id))
        except OSError:
            connection.close()
            raise
        return connection

    def _pieces(self) -> dict[tuple[str, int], dict[int, str]]:
        """Returns the numbered pieces of each copy, by its name and its number of pieces."""
        pieces: dict[tuple[str, int], dict[int, str]] = {}
        with contextlib.suppress(OSError):
            pattern = r" @(gpuclaim/\w+/\w+)/([0-9]+)/([0-9]+)/(.*)"
            for key, n, total, piece in re.findall(pattern, files.read_text("/proc/self/net/unix")):
                pieces.setdefault((key, int(total)), {})[int(n)] = piece
        return pieces

    def _name(self, record_id: str) -> str:
        place = " ".join(map(str, (self._folder, *(tmp_of(record_id) or ()))))
        return f"\0gpuclaim/{_digest(place)[:8]}/{_digest(record_id)}"


@contextlib.contextmanager
def locked(root: str, deadline: Deadline) -> Iterator[None]:
    """Holds a lock that needs no file: only one socket at a time can have a name."""
    name = f"gpuclaim/{_digest(root)[:8]}/lock"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # A sandbox may forbid sockets.
            lock = stack.enter_context(socket.socket(socket.AF_UNIX))
            _locks.add(lock)
            stack.callback(_locks.discard, lock)
            while not _take_name(lock, name):
                if not deadline.pause(_PAUSE_FOR_LOCK):
                    raise StateError(f"another process keeps @{name} locked", "`ss -xap` names it")
        yield


def _take_name(lock: socket.socket, name: str) -> bool:
    try:
        lock.bind(f"\0{name}")
    except OSError as error:
        if error.errno != errno.EADDRINUSE:
            raise
        return False
    return True


def _close_locks() -> None:
    """Keeps a child that another thread has forked from holding a lock for all its life."""
    for lock in _locks:
        lock.close()


os.register_at_fork(after_in_child=_close_locks)


def ring(listener: int) -> None:
    """Wakes whoever is connected to the copy."""
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(listener)) as own:
        while True:
            own.accept()[0].close()


def revoke(listener: int) -> None:
    """Ends the copy, even if children still have its descriptors."""
    with contextlib.suppress(OSError), socket.socket(fileno=os.dup(listener)) as own:
        own.shutdown(socket.SHUT_RDWR)
    ring(listener)


def _digest(text: str) -> str:
    return hashlib.blake2b(os.fsencode(text), digest_size=6).hexdigest()
