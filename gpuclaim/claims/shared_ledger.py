"""The ledger of users' own claims, in a folder that every user can write and none can trust.

A claim lives while its record is locked. The lock belongs to the open file, so it is inherited,
and the kernel drops it when the last process that has the file ends.
"""

import contextlib
import fcntl
import os
import stat
from collections.abc import Callable

from gpuclaim.base import file_locks, files, processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import StateError
from gpuclaim.base.processes import Process, ProcessId
from gpuclaim.claims.ledger import Ended, Ledger
from gpuclaim.claims.record import Record
from gpuclaim.claims.witnesses import Witnesses

USERS_FOLDER = "/tmp/gpuclaim"
# Above the descriptors that shell scripts pick for themselves.
_FIRST_DESCRIPTOR = 100


def new_record() -> Record:
    """Its id starts with the uid, so that a file in another's name is seen to be forged."""
    return Record("local", f"{os.geteuid()}.{os.urandom(6).hex()}", processes.current().id)


class SharedLedger(Ledger):
    def __init__(self, folder: str = USERS_FOLDER, section: str = "claims") -> None:
        super().__init__(folder)
        self._section = section
        self._descriptors: dict[str, list[int]] = {}
        self._genuine: dict[str, bool] = {}

    def prepare(self, subfolder: str = "") -> str:
        def make_file(path: str) -> None:
            os.close(files.create(path, 0o666))

        folder = f"{self.folder}/{self._section}"
        with self.explained():
            _make_shared(self.folder, stat.S_IFDIR | 0o1777, os.mkdir)
            _make_shared(folder, stat.S_IFDIR | 0o1777, os.mkdir)
            _make_shared(f"{self.folder}/lock", stat.S_IFREG | 0o666, make_file)
        return folder

    def end(self, claim: Record, deadline: Deadline, released: bool = True) -> Ended:
        try:
            return super().end(claim, deadline, released)
        except BaseException:
            # Half ended by Ctrl-C, it would keep its other GPUs for as long as its owner lives.
            self._remove_files(claim)
            raise

    def descriptors(self, claim: Record) -> list[int]:
        """What a child must inherit to keep the claim alive."""
        return self._descriptors[claim.id]

    def holder_of(self, claim: Record) -> ProcessId | None:
        holder = super().holder_of(claim)
        return holder if holder and _runs_as_owner(holder, claim) else None

    def wait_for_end(self, claim: Record) -> None:
        with contextlib.suppress(OSError), self._opened(claim) as fd:
            file_locks.wait_for_writer(fd)
        if _runs_as_owner(claim.owner, claim):
            claim.owner.wait_until_gone(Deadline(float("inf")), longest_pause=0.5)

    def _names(self) -> list[str]:
        names = super()._names()
        self._genuine = {name: self._genuine.get(name) or self._is_genuine(name) for name in names}
        return [name for name in names if self._genuine[name]]

    def _is_genuine(self, name: str) -> bool:
        try:
            status = os.lstat(f"{self.folder}/{self._section}/{name}")
        except OSError:
            return False
        owned = name.partition("@")[2].startswith(f"local-{status.st_uid}.")
        return owned and stat.S_ISREG(status.st_mode)

    def _decode(self, claim: Record, uuids: list[str]) -> Record:
        return super()._decode(claim, uuids)._replace(user=processes.user_name(_uid(claim)))

    def _judge(self, claim: Record, witnesses: Witnesses) -> bool:
        if not claim.uuids:
            return claim.owner.alive()
        with contextlib.suppress(OSError), self._opened(claim) as fd:
            if file_locks.has_writer(fd):
                return True
        # Some programs close every descriptor that they inherit.
        return _runs_as_owner(claim.owner, claim)

    def _opened(self, claim: Record) -> contextlib.AbstractContextManager[int]:
        return files.opened(self.path(claim.uuids[0], claim))

    def _write_record(self, fd: int, claim: Record) -> None:
        with files.opened(f"{self.folder}/{self._section}") as folder:
            # systemd-tmpfiles spares a locked folder when it clears old files out of /tmp.
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(folder, fcntl.LOCK_SH | fcntl.LOCK_NB)
            self._descriptors[claim.id] = [
                fcntl.fcntl(kept, fcntl.F_DUPFD_CLOEXEC, _FIRST_DESCRIPTOR) for kept in (fd, folder)
            ]
        file_locks.take(fd, exclusive=True)
        super()._write_record(fd, claim)

    def _remove_files(self, claim: Record) -> bool:
        removed = super()._remove_files(claim)
        for fd in self._descriptors.pop(claim.id, ()):
            os.close(fd)
        return removed

    def _open_lock(self, path: str) -> int:
        self.prepare()
        # With O_CREAT, fs.protected_regular would refuse another user's file.
        return os.open(path, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK)


def _uid(claim: Record) -> int:
    return int(claim.job.partition(".")[0])


def _runs_as_owner(identity: ProcessId, claim: Record) -> bool:
    process = Process.find(identity.pid)
    return bool(
        process and process.id == identity and not process.ended and process.uid == _uid(claim)
    )


def _make_shared(path: str, mode: int, make: Callable[[str], None]) -> None:
    """Another user may have just made it, and be about to open it up."""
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
