"""How records lie on disk. Every file is named PART@ID.

A record is hard-linked under the UUID of each of its devices, so the names alone say who has what.
A part that is a plain word is no device: `holder` and `monitor` have those processes' ids, `notes`
is the holder's log, and `usage` what the monitor has seen.
"""

import contextlib
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

from gpuclaim.base import files, process_lock
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import StateError
from gpuclaim.base.paths import PERSISTENT_FOLDER, RUNTIME_FOLDER
from gpuclaim.claims.record import JobClaim, decode_job_claim

R = TypeVar("R")

MAX_PART_SIZE = 1 << 16


class DeletedError(StateError):
    """Someone has deleted the folder, or a part of it, while it was in use. Try again."""

    def __init__(self, root: str) -> None:
        super().__init__(f"{root} is missing, or something keeps deleting it")


@contextlib.contextmanager
def explained(root: str) -> Iterator[None]:
    """Turns an OSError into a StateError that names the folder."""
    with files.explained("use", root, "check that it has free space and the right owner"):
        try:
            yield
        except FileNotFoundError:
            raise DeletedError(root) from None


def make_protected(root: str, name: str) -> str:
    """Makes the folder ROOT/NAME if it is missing, and checks that users cannot change it."""
    for folder in (root, f"{root}/{name}"):
        with explained(root):
            with contextlib.suppress(FileExistsError):
                os.mkdir(folder, 0o755)
            status = os.stat(folder)
        if not files.is_protected(status) or status.st_mode & stat.S_IWGRP:
            raise StateError(
                f"{folder} must belong to the hooks' user and be writable by no one else"
            )
    return folder


class RecordFolder(Generic[R]):
    """The records in ROOT/NAME, where only the hooks' user can write."""

    def __init__(
        self, root: str, name: str, decode: Callable[[str, Sequence[str], bytes], R | None]
    ) -> None:
        self.root, self._name, self._decode = root, name, decode
        self._known: dict[tuple[str, tuple[str, ...]], R | None] = {}
        self._removed: set[str] = set()
        """The ids that were given to `remove`. Another user's files stay, but no longer count."""

    def prepare(self) -> None:
        """Makes the folder, or checks that it can be used."""
        make_protected(self.root, self._name)
        process_lock.load_library()  # Meanwhile, a hook's probe is still starting.

    def path(self, part: str, record_id: str) -> str:
        return f"{self.root}/{self._name}/{part}@{record_id}"

    def paths(self, part: str, record_id: str) -> list[str]:
        """Returns the file's path, and that of any copy."""
        return [self.path(part, record_id)]

    def names(self) -> set[str]:
        """Returns the names of the files, and of those that were deleted but still count."""
        with explained(self.root):
            return set(files.list_folder(f"{self.root}/{self._name}"))

    def was_deleted(self, record_id: str, uuids: Sequence[str]) -> bool:
        """Whether any of the record's links is missing."""
        return not all(os.path.lexists(self.path(uuid, record_id)) for uuid in uuids)

    def read(self) -> list[R]:
        """Returns every record. One that was left half made or half removed may have no UUIDs.

        A file is read only once, so a second call is quick enough to make under the lock.
        """
        devices: dict[str, list[str]] = {}
        for name in sorted(self.names()):
            part, _, record_id = name.partition("@")
            if record_id not in self._removed:
                devices.setdefault(record_id, []).extend([] if part.isalpha() else [part])
        keys = [(record_id, tuple(uuids)) for record_id, uuids in devices.items()]
        self._known = {key: self._known.get(key) or self._load(*key) for key in keys}
        return list(filter(None, self._known.values()))

    def read_part(self, part: str, record_id: str) -> bytes:
        """Returns the file's content, or nothing if it cannot be read."""
        try:
            return files.read_bytes(self.path(part, record_id), MAX_PART_SIZE)
        except OSError:
            return b""

    def add(self, record_id: str, uuids: Sequence[str], text: str) -> None:
        """Writes a record, and links it under all its UUIDs or under none."""
        draft = self.path("draft", record_id)
        self._removed.discard(record_id)
        self._known.pop((record_id, tuple(sorted(uuids))), None)
        try:
            with explained(self.root):
                files.remove(draft)
                with open(files.create(draft), "w") as file:
                    self._keep_alive(record_id, file.fileno())
                    file.write(text)
                for uuid in uuids:
                    os.link(draft, self.path(uuid, record_id))
        except BaseException:
            self.remove(record_id, uuids)
            raise
        files.remove(draft)

    def back_up(self, record_id: str, uuids: Sequence[str], text: str) -> None:
        """Does whatever is too slow for the lock to make a new record outlast its deletion."""

    def remove(self, record_id: str, uuids: Sequence[str]) -> bool:
        """Removes a record's files. Of several processes that do so at once, one gets True."""
        self._removed.add(record_id)
        parts = ("draft", "holder", "monitor", "notes", "usage", *uuids)
        removed = [files.remove(self.path(part, record_id)) for part in parts]
        return bool(uuids) and removed[-1]

    @contextlib.contextmanager
    def locked(self, deadline: Deadline) -> Iterator[None]:
        """Holds the lock that keeps other processes from adding a claim.

        Raises DeletedError if its file goes meanwhile, since others are then locking a new one.
        """
        self.prepare()
        path = f"{self.root}/lock"
        with explained(self.root):
            fd = self._open_lock(path)
        with process_lock.held(fd, path, deadline):
            yield
            if not files.is_still_at(fd, path):
                raise DeletedError(self.root)

    def _load(self, record_id: str, uuids: Sequence[str]) -> R | None:
        content = self.read_part(uuids[0], record_id) if uuids else b""
        return self._decode(record_id, uuids, content)

    def _keep_alive(self, record_id: str, fd: int) -> None:
        """Is given each new record's open file. A job's record needs no lock to live."""

    def _open_lock(self, path: str) -> int:
        # Anyone who could read the file could keep root out with a shared lock.
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)


class JobFolder(RecordFolder[JobClaim]):
    """Jobs' records. One that is missing from the hooks' folder is read from its copy on disk.

    A copy keeps a job's GPUs if someone deletes the hooks' folder. It also lets a job that a reboot
    cuts off get its line in the history. It is written after its record, and removed before it.
    """

    def __init__(self) -> None:
        super().__init__(RUNTIME_FOLDER, "claims", decode_job_claim)
        # It is named after the host, since diskless nodes may share the lasting folder.
        name = f"claims.{os.uname().nodename}"
        self._copies = RecordFolder(PERSISTENT_FOLDER, name, decode_job_claim)

    def paths(self, part: str, record_id: str) -> list[str]:
        return [self.path(part, record_id), self._copies.path(part, record_id)]

    def names(self) -> set[str]:
        names = super().names()
        with contextlib.suppress(StateError):
            names |= self._copies.names()
        return names

    def read_part(self, part: str, record_id: str) -> bytes:
        return super().read_part(part, record_id) or self._copies.read_part(part, record_id)

    def back_up(self, record_id: str, uuids: Sequence[str], text: str) -> None:
        with contextlib.suppress(StateError):  # A job can run without a copy.
            self._copies.prepare()
            self._copies.add(record_id, uuids, text)

    def remove(self, record_id: str, uuids: Sequence[str]) -> bool:
        was_deleted = self.was_deleted(record_id, uuids[-1:])
        removed_copy = self._copies.remove(record_id, uuids)
        return super().remove(record_id, uuids) or (was_deleted and removed_copy)

    def _load(self, record_id: str, uuids: Sequence[str]) -> JobClaim | None:
        claim = super()._load(record_id, uuids)
        # A crash can leave a copy empty, and so without the id of its boot.
        if (
            claim
            and not claim.boot
            and self.was_deleted(record_id, uuids)
            and not claim.owner.alive()
        ):
            return claim._replace(boot="unknown")
        return claim
