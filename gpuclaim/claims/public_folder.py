"""Records in a folder that every user can write, and none can trust.

Such a record lives while it is locked. The lock belongs to the open file, so children inherit it,
and the kernel drops it when the last process that has the file ends.
"""

import contextlib
import fcntl
import os
import stat
from collections.abc import Callable, Sequence

from gpuclaim.base import file_locks, files, processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import StateError
from gpuclaim.claims.folder import R, RecordFolder, explained
from gpuclaim.claims.record import USERS_KIND

# Above the descriptors that shell scripts pick for themselves.
_FIRST_DESCRIPTOR = 100


class PublicFolder(RecordFolder[R]):
    """A sticky folder of records. A file counts only if it belongs to the uid in its name."""

    def __init__(
        self, root: str, name: str, decode: Callable[[str, Sequence[str], bytes], R | None]
    ) -> None:
        super().__init__(root, name, decode)
        self.descriptors: dict[str, list[int]] = {}
        """For each record that was added here, what a child must inherit to keep it alive."""
        self._genuine: set[str] = set()

    def prepare(self) -> None:
        with explained(self.root):
            _make_public(self.root, stat.S_IFDIR | 0o1777, os.mkdir)
            _make_public(f"{self.root}/{self._name}", stat.S_IFDIR | 0o1777, os.mkdir)
            _make_public(f"{self.root}/lock", stat.S_IFREG | 0o666, _make_file)

    def remove(self, record_id: str, uuids: Sequence[str]) -> bool:
        """Removes this user's record, or anyone's for root. Any other only ceases to count here.

        The folder's owner could delete them all, but could not end their holders. A holder that
        has lost its record would keep its GPUs, with nothing left to say that it may be killed.
        """
        self._removed.add(record_id)
        may_remove = os.geteuid() == 0 or _belongs_to(record_id, os.geteuid())
        removed = may_remove and super().remove(record_id, uuids)
        for fd in self.descriptors.pop(record_id, ()):
            os.close(fd)
        return removed

    def is_locked(self, record_id: str, uuid: str) -> bool:
        """Whether any process still has the record open as its own."""
        with contextlib.suppress(OSError), files.opened(self.path(uuid, record_id)) as fd:
            return file_locks.has_writer(fd)
        return False

    def _names(self) -> list[str]:
        self._genuine = {n for n in super()._names() if n in self._genuine or self._is_genuine(n)}
        return list(self._genuine)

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
            self.descriptors[record_id] = [
                fcntl.fcntl(kept, fcntl.F_DUPFD_CLOEXEC, _FIRST_DESCRIPTOR) for kept in (fd, folder)
            ]
        file_locks.take(fd, exclusive=True)

    def _open_lock(self, path: str) -> int:
        self.prepare()
        # With O_CREAT, fs.protected_regular would refuse another user's file.
        return os.open(path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)


def _belongs_to(record_id: str, uid: int) -> bool:
    return record_id.startswith(f"{USERS_KIND}-{uid}.")


def _make_file(path: str) -> None:
    os.close(files.create(path, 0o666))


def _make_public(path: str, mode: int, make: Callable[[str], None]) -> None:
    """Makes a file or folder with this mode, or checks the one that is there.

    It waits a little for the right mode, since another user may have made it only just now.
    """
    patience = Deadline(2)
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
        elif not right_kind or not patience.pause(0.005):
            raise StateError(
                f"{path} must be {stat.filemode(mode)} for users to share it; "
                f"ask {processes.user_name(status.st_uid)} or root to remove it"
            )
