"""Jobs' records, each with a second copy on disk.

A copy keeps a job's GPUs if someone deletes the hooks' folder. It also lets a job that a reboot
cuts off get its line in the history. It is written after its record, and removed before it.
"""

import contextlib
import os
from collections.abc import Sequence

from gpuclaim.base.errors import StateError
from gpuclaim.claims.folder import RecordFolder
from gpuclaim.claims.paths import HOOKS_FOLDER, LASTING_FOLDER
from gpuclaim.claims.record import JobClaim, decode_job_claim


class JobFolder(RecordFolder[JobClaim]):
    """The hooks' folder of claims. A record that is missing from it is read from its copy."""

    def __init__(self) -> None:
        super().__init__(HOOKS_FOLDER, "claims", decode_job_claim)
        # It is named after the host, since diskless nodes may share the lasting folder.
        name = f"claims.{os.uname().nodename}"
        self._copies = RecordFolder(LASTING_FOLDER, name, decode_job_claim)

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
