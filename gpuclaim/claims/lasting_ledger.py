"""A copy of the jobs' claims that outlasts a reboot. It decides nothing, and serves the history."""

import os
from collections.abc import Callable

from gpuclaim.base import processes
from gpuclaim.claims.drains import LASTING_FOLDER
from gpuclaim.claims.ledger import Ended, Ledger
from gpuclaim.claims.record import Record
from gpuclaim.claims.witnesses import Witnesses


class LastingLedger(Ledger):
    def __init__(self, on_end: Callable[[Ended], None] = lambda ended: None) -> None:
        super().__init__(LASTING_FOLDER, on_end)
        self._section = f"claims.{os.uname().nodename}"  # Diskless nodes may share the folder.

    def _judge(self, claim: Record, witnesses: Witnesses) -> bool:
        """The copies of this boot end with their originals."""
        return claim.boot == processes.boot_id() if claim.boot else claim.owner.alive()
