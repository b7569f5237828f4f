"""The folder of claims.

Every file in `claims/` is named PART@ID. A claim's record is hard-linked under the UUID of each of
its GPUs, so the names alone say who has what. `holder`, `notes` and `usage` are its holder's.

Only adding a claim needs the lock. A claim's id is never reused and its death is final, so anyone
may drop a dead one at any time.
"""

import contextlib
import os
import stat
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gpuclaim.base import files
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import StateError
from gpuclaim.base.processes import ProcessId
from gpuclaim.claims import record, usage
from gpuclaim.claims.record import Record
from gpuclaim.claims.usage import Usage
from gpuclaim.claims.witnesses import Witnesses

HOOKS_FOLDER = "/run/gpuclaim"
MAX_PART_SIZE = 1 << 16
# A context's memory comes free only when the driver has cleaned up after the holder.
_HOLDER_EXIT_TIME = 2.0


class Ended(NamedTuple):
    claim: Record
    released: bool
    """False if the claim was found dead, some time after its owner had gone."""
    time: float
    notes: str
    usage: dict[str, Usage]


class Ledger:
    def __init__(
        self, folder: str = HOOKS_FOLDER, on_end: Callable[[Ended], None] = lambda ended: None
    ) -> None:
        self.folder = folder
        self._section = "claims"
        self._on_end = on_end
        self._records: dict[str, Record] = {}
        self._dead: set[str] = set()
        self.in_doubt: list[Record] = []
        """The claims that the last `live` or `sweep` kept without having seen a witness."""

    def path(self, part: str, claim: Record) -> str:
        return f"{self.folder}/{self._section}/{part}@{claim.id}"

    def prepare(self, subfolder: str = "") -> str:
        """Makes a folder of the ledger if it is missing, and checks that users cannot change it."""
        for folder in (self.folder, f"{self.folder}/{subfolder or self._section}"):
            with self.explained():
                with contextlib.suppress(FileExistsError):
                    os.mkdir(folder, 0o755)
                status = os.stat(folder)
            if not files.is_protected(status) or status.st_mode & stat.S_IWGRP:
                raise StateError(
                    f"{folder} must belong to the hooks' user and be writable by no one else"
                )
        return folder

    def read(self) -> list[Record]:
        """The claims not yet known to be dead. It is quick enough to call under the lock."""
        return [claim for claim in self._entries() if claim.uuids]

    def live(self) -> list[Record]:
        """Like `sweep`, but it changes nothing."""
        return self._partition()[0]

    def sweep(self, deadline: Deadline) -> list[Record]:
        """Drops the dead claims and returns the others."""
        live, dead = self._partition()
        patience = deadline.within(_HOLDER_EXIT_TIME)
        for claim in dead:
            self.end(claim, patience, released=False)
        return live

    @contextlib.contextmanager
    def locked(self, deadline: Deadline) -> Iterator[None]:
        with self.explained():
            lock = self._acquire(deadline)
        try:
            yield
        finally:
            lock.release()

    def add(self, claim: Record) -> None:
        """Call this under the lock."""
        draft = self.path("draft", claim)
        self._dead.discard(claim.id)
        self._records.pop(claim.id, None)
        try:
            with self.explained():
                files.remove(draft)
                self._write_record(files.create(draft), claim)
                for uuid in claim.uuids:
                    os.link(draft, self.path(uuid, claim))
        except BaseException:
            self._remove_files(claim)
            raise
        files.remove(draft)

    def end(self, claim: Record, deadline: Deadline, released: bool = True) -> Ended:
        """The record goes last, so that whoever comes next can finish an interrupted ending."""
        if holder := self.holder_of(claim):
            holder.kill()
            holder.wait_until_gone(deadline.within(_HOLDER_EXIT_TIME))
        notes = self.read_part("notes", claim).decode(errors="replace")
        ended = Ended(claim, released, time.time(), notes, self.usage_of(claim))
        self._dead.add(claim.id)
        if self._remove_files(claim):
            self._on_end(ended)
        return ended

    def usage_of(self, claim: Record) -> dict[str, Usage]:
        return usage.decode(self.read_part("usage", claim), claim, time.time())

    def set_holder(self, claim: Record, holder: ProcessId) -> None:
        with self.explained(), open(files.create(self.path("holder", claim)), "w") as file:
            file.write(f"{holder.pid} {holder.start}\n")

    def holder_of(self, claim: Record) -> ProcessId | None:
        words = self.read_part("holder", claim).split()
        if len(words) != 2 or not all(word.isdigit() and len(word) < 20 for word in words):
            return None
        pid, start = map(int, words)
        return ProcessId(pid, start) if 1 < pid < 1 << 31 else None

    def read_part(self, part: str, claim: Record) -> bytes:
        try:
            return files.read_bytes(self.path(part, claim), MAX_PART_SIZE)
        except OSError:
            return b""

    def _names(self) -> list[str]:
        with self.explained():
            return files.list_folder(f"{self.folder}/{self._section}")

    def _entries(self) -> list[Record]:
        """Includes, with no UUIDs, what is left of claims that were never completed."""
        uuids: dict[str, list[str]] = {}
        for name in self._names():
            part, _, claim_id = name.partition("@")
            if claim_id not in self._dead:
                uuids.setdefault(claim_id, []).extend([part] if part.startswith("GPU-") else [])
        loaded = (self._load(claim_id, parts) for claim_id, parts in uuids.items())
        self._records = {claim.id: claim for claim in loaded if claim}
        return sorted(self._records.values(), key=lambda claim: claim.created or 0)

    def _load(self, claim_id: str, uuids: list[str]) -> Record | None:
        known = self._records.get(claim_id)
        if known and set(known.uuids) == set(uuids):
            return known
        claim = record.from_id(claim_id)
        return claim and self._decode(claim, uuids)

    def _decode(self, claim: Record, uuids: list[str]) -> Record:
        return record.decode(claim, uuids, self.read_part(uuids[0], claim) if uuids else b"")

    def _partition(self) -> tuple[list[Record], list[Record]]:
        entries, witnesses = self._entries(), Witnesses()
        verdicts = [(claim, self._judge(claim, witnesses)) for claim in entries]
        self.in_doubt = [claim for claim, alive in verdicts if alive is None and claim.uuids]
        live = [claim for claim, alive in verdicts if alive is not False and claim.uuids]
        return live, [claim for claim, alive in verdicts if alive is False]

    def _judge(self, claim: Record, witnesses: Witnesses) -> bool | None:
        return witnesses.judge(claim) if claim.uuids else claim.owner.alive()

    def _remove_files(self, claim: Record) -> bool:
        """True for exactly one of several processes that end the same claim."""
        parts = ("draft", "holder", "notes", "usage", *claim.uuids)
        removed = [files.remove(self.path(part, claim)) for part in parts]
        return bool(claim.uuids) and removed[-1]

    def _write_record(self, fd: int, claim: Record) -> None:
        try:
            files.write_all(fd, claim.encode())
        finally:
            os.close(fd)

    def _open_lock(self, path: str) -> int:
        # Anyone who could read the file could keep root out with a shared lock.
        return os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600)

    def _acquire(self, deadline: Deadline) -> Any:
        import fasteners

        path = f"{self.folder}/lock"
        while True:
            lock = fasteners.InterProcessLock(path)
            lock.lockfile = os.fdopen(self._open_lock(path), "w")
            if not lock.acquire(delay=0.001, max_delay=0.01, timeout=deadline.left):
                lock.lockfile.close()
                raise StateError(f"another process keeps {path} locked; `lslocks` names it")
            # If the file was deleted meanwhile, others are locking a new one.
            with contextlib.suppress(FileNotFoundError):
                if os.path.samestat(os.fstat(lock.lockfile.fileno()), os.lstat(path)):
                    return lock
            lock.release()

    def explained(self) -> contextlib.AbstractContextManager[None]:
        remedy = "check that it has free space and the right owner"
        return files.explained("use", self.folder, remedy)
