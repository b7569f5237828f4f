"""Copies of users' records that the kernel keeps, and that nobody can delete.

A copy is a few sockets in Linux's abstract namespace, so it lasts while any process has them open.
The first one listens, and whoever connects to it is woken when it closes. The names of the others
spell out the record, piece by piece, and anyone can read those in /proc.
"""

import contextlib
import hashlib
import os
import re
import socket
from collections.abc import Iterator

from gpuclaim.base import files

# A name has at most 107 bytes, and the rest of them say whose piece it is.
_PIECE_SIZE = 70
_MOST_CONNECTIONS = 128


class KernelCopies:
    """The copies of the records in one folder, ROOT/NAME."""

    def __init__(self, root: str, name: str) -> None:
        # A container with a /tmp of its own may still share the host's sockets.
        place = f"{root}/{name}"
        with contextlib.suppress(OSError):
            parent = os.stat(os.path.dirname(root))
            place += f" {parent.st_dev} {parent.st_ino}"
        self._prefix = f"gpuclaim/{_digest(place)[:8]}/"

    @contextlib.contextmanager
    def made(self, record_id: str, text: str) -> Iterator[list[int]]:
        """Gives a new copy's descriptors, the listener's first. Without text, it has no others."""
        name, whole = self._name(record_id), text and f"{record_id} {text.strip()}"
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
            if len(found) == total and _digest(record_id) == key:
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
        """Returns the numbered pieces of each copy, by its key and its number of pieces."""
        pieces: dict[tuple[str, int], dict[int, str]] = {}
        with contextlib.suppress(OSError):
            pattern = rf" @{self._prefix}(\w+)/([0-9]+)/([0-9]+)/(.*)"
            for key, n, total, piece in re.findall(pattern, files.read_text("/proc/self/net/unix")):
                pieces.setdefault((key, int(total)), {})[int(n)] = piece
        return pieces

    def _name(self, record_id: str) -> str:
        return f"\0{self._prefix}{_digest(record_id)}"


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
