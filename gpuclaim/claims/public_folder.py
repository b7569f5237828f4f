"""Records in a folder that every user can write, and none can trust.

Such a record lives while it is locked. The lock belongs to the open file, so children inherit it,
and the kernel drops it when the last process that has the file ends. It also has a kernel copy,
which lives in the same way, and stands in for the files if someone deletes them, or if they lie in
another container's /tmp.
"""

import contextlib
import fcntl
import json
import os
import re
import socket
import stat
import struct
from collections.abc import Callable, Iterator, Sequence

from gpuclaim.base import file_locks, files, processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import StateError
from gpuclaim.claims import kernel_copies
from gpuclaim.claims.folder import R, RecordFolder, explained
from gpuclaim.claims.record import USERS_KIND

# Above the descriptors that shell scripts pick for themselves.
_FIRST_DESCRIPTOR = 100
_CREDENTIALS = struct.Struct("iII")


class PublicFolder(RecordFolder[R]):
    """A sticky folder of records. A file counts only if it belongs to the uid in its name."""

    def __init__(
        self, root: str, name: str, decode: Callable[[str, Sequence[str], bytes], R | None]
    ) -> None:
        super().__init__(root, name, decode)
        self.copies = kernel_copies.KernelCopies(root, name)
        self._own_locks: dict[str, list[int]] = {}
        self._own_copies: dict[str, list[int]] = {}
        self._genuine: set[str] = set()
        self._deleted: dict[str, bytes] = {}
        """The records that only their copies still have whole, by id."""

    def prepare(self) -> None:
        with explained(self.root):
            _make_public(self.root, stat.S_IFDIR | 0o1777, os.mkdir)
            _make_public(f"{self.root}/{self._name}", stat.S_IFDIR | 0o1777, os.mkdir)
            _make_public(f"{self.root}/lock", stat.S_IFREG | 0o666, _make_file)

    def descriptors(self, record_id: str) -> list[int]:
        """Returns what a child must inherit to keep alive a record that was added here."""
        return [*self._own_locks[record_id], *self._own_copies.get(record_id, ())]

    def names(self) -> set[str]:
        self._genuine = {n for n in super().names() if n in self._genuine or self._is_genuine(n)}
        names, self._deleted = set(self._genuine), {}
        for record_id, text in self.copies.read().items():
            links = {f"{uuid}@{record_id}" for uuid in _uuids_in(text)}
            is_users = re.match(rf"{USERS_KIND}-[0-9]{{1,10}}\.", record_id)
            if is_users and not links <= names and self.copies.is_held(record_id):
                names |= links
                self._deleted[record_id] = text
        return names

    def add(self, record_id: str, uuids: Sequence[str], text: str) -> None:
        """Writes a record and makes its copy. One that is added again keeps the copy it has."""
        self.prepare()
        if record_id in self._own_locks:
            super().remove(record_id, uuids)
            _close(self._own_locks.pop(record_id))
        if record_id not in self._own_copies:
            # A sandbox may forbid sockets. The record then has its files alone.
            with contextlib.suppress(OSError), self.copies.made(record_id, text) as sockets:
                self._own_copies[record_id] = _kept(sockets)
        super().add(record_id, uuids, text)

    def remove(self, record_id: str, uuids: Sequence[str]) -> bool:
        """Removes this user's record, or anyone's for root. Any other only ceases to count here.

        The folder's owner could delete them all, but could not end their holders. A holder that
        has lost its record would keep its GPUs, with nothing left to say that it may be killed.
        """
        self._removed.add(record_id)
        may_remove = os.geteuid() == 0 or _belongs_to(record_id, os.geteuid())
        removed = may_remove and super().remove(record_id, uuids)
        # The copy goes last, since that wakes those who wait for the record to go.
        for listener in self._own_copies.get(record_id, [])[:1]:
            kernel_copies.revoke(listener)
        _close([*self._own_locks.pop(record_id, ()), *self._own_copies.pop(record_id, ())])
        return removed

    @contextlib.contextmanager
    def locked(self, deadline: Deadline) -> Iterator[None]:
        """Holds two locks, since a container may share only our /tmp, or only our sockets."""
        with super().locked(deadline), kernel_copies.locked(self.root, deadline):
            yield

    def ring(self, record_id: str) -> None:
        """Wakes those who watch a record that was added here."""
        for listener in self._own_copies.get(record_id, [])[:1]:
            kernel_copies.ring(listener)

    def is_locked(self, record_id: str, uuid: str) -> bool:
        """Whether any process still has the record, or else its copy, open as its own."""
        try:
            with files.opened(self.path(uuid, record_id)) as fd:
                return file_locks.has_writer(fd)
        except OSError:
            return self.copies.is_held(record_id)

    def is_ours(self, record_id: str) -> bool:
        """Whether this user made a record that was just read. A copy's id proves nothing."""
        if record_id not in self._deleted:
            return _belongs_to(record_id, os.geteuid())
        with contextlib.suppress(OSError), self.copies.connect(record_id) as copy:
            return peer_uid(copy) == os.geteuid()
        return False

    def _load(self, record_id: str, uuids: Sequence[str]) -> R | None:
        if record_id in self._deleted:
            return self._decode(record_id, uuids, self._deleted[record_id])
        return super()._load(record_id, uuids)

    def _is_genuine(self, name: str) -> bool:
        try:
            status = os.lstat(f"{self.root}/{self._name}/{name}")
        except OSError:
            return False
        return _belongs_to(name.partition("@")[2], status.st_uid) and stat.S_ISREG(status.st_mode)

    def _keep_alive(self, record_id: str, fd: int) -> None:
        """Locks the new record, and keeps it open."""
        with files.opened(f"{self.root}/{self._name}") as folder:
            # systemd-tmpfiles spares a locked folder when it clears old files out of /tmp.
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
            self._own_locks[record_id] = _kept([fd, folder])
        file_locks.take(fd, exclusive=True)

    def _open_lock(self, path: str) -> int:
        # With O_CREAT, fs.protected_regular would refuse another user's file.
        return os.open(path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)


def peer_uid(connection: socket.socket) -> int:
    """Returns the user at the other end, as the kernel tells it."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    return int(_CREDENTIALS.unpack(credentials)[1])


def _kept(descriptors: Sequence[int]) -> list[int]:
    return [fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, _FIRST_DESCRIPTOR) for fd in descriptors]


def _close(descriptors: Sequence[int]) -> None:
    for fd in descriptors:
        os.close(fd)


def _uuids_in(text: bytes) -> list[str]:
    """Returns the devices that a copy names. Anyone can make a copy, so it may be junk."""
    with contextlib.suppress(ValueError, LookupError, TypeError, RecursionError):
        return [uuid for uuid in json.loads(text)["uuids"] if re.fullmatch(r"[\w-]+", uuid)]
    return []


def _belongs_to(record_id: str, uid: int) -> bool:
    return record_id.startswith(f"{USERS_KIND}-{uid}.")


def _make_file(path: str) -> None:
    os.close(files.create(path, 0o666))


def _make_public(path: str, mode: int, make: Callable[[str], None]) -> None:
    """Makes a file or folder with this mode, or checks the one that is there.

    It waits a little for the right mode, since another user may have made it only just now.
    """
    timeout = Deadline(2)
    while True:
        if not os.path.lexists(path):
            with contextlib.suppress(FileExistsError):
                make(path)
        status = os.lstat(path)
        right_kind = stat.S_IFMT(status.st_mode) == stat.S_IFMT(mode)
        if right_kind and status.st_mode & mode == mode:
            return
        if right_kind and status.st_uid == os.geteuid():
            os.chmod(path, stat.S_IMODE(mode))
        elif not right_kind or not timeout.pause(0.005):
            raise StateError(
                f"{path} must be {stat.filemode(mode)} for users to share it; "
                f"ask {processes.user_name(status.st_uid)} or root to remove it"
            )
