"""A ledger: which claims live, and how one ends.

Only adding a claim needs the lock. A claim's id is never reused and its death is final, so anyone
may drop a dead one at any time.
"""

import signal
import time
from collections.abc import Callable, Sequence
from typing import Generic, NamedTuple, TypeVar

from gpuclaim.base import files, processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.processes import ProcessId
from gpuclaim.claims import usage
from gpuclaim.claims.faults import Fault
from gpuclaim.claims.folder import DeletedError, RecordFolder, explained
from gpuclaim.claims.record import AnyClaim
from gpuclaim.claims.usage import IntruderRecord, Usage

C = TypeVar("C", bound=AnyClaim)

HOLDER_MODULE, MONITOR_MODULE = "gpuclaim.holders", "gpuclaim.monitor"
# A context's memory comes free only when the driver has cleaned up after the holder.
_HOLDER_EXIT_TIME = 2.0
_LAST_LOOK_TIME = 2.0


RELEASED = "released"
FOUND_DEAD = "found dead"
"""Its owner had gone some time before."""
TAKEN_BACK = "taken back"
"""Its job never started on it."""


class ClaimEnd(NamedTuple):
    """How a claim ended, and what its holder and its monitor had to report."""

    how: str
    """RELEASED, FOUND_DEAD or TAKEN_BACK."""
    time: float
    holder_log: str
    usage: dict[str, Usage]
    intruders: Sequence[IntruderRecord] = ()
    faults: Sequence[Fault] = ()
    idle_seconds: int | None = None
    """For how long its job had been idle, if it was ended for that."""


class Ledger(Generic[C]):
    """The claims in one folder.

    `find_dead` returns those of some claims that are provably over. One that is in doubt keeps its
    GPUs. `on_end` records an ending. It must call the function that it is given, which removes the
    claim's record. Of several processes that end one claim, that returns True to one.
    """

    def __init__(
        self,
        folder: RecordFolder[C],
        find_dead: Callable[[Sequence[C]], list[C]],
        on_end: Callable[[C, ClaimEnd, Callable[[], bool]], object] = lambda _, __, remove: (
            remove()
        ),
    ) -> None:
        self.folder, self._find_dead, self._on_end = folder, find_dead, on_end

    def read(self) -> list[C]:
        """Returns the claims, oldest first, without judging them. It is quick."""
        return sorted((c for c in self.folder.read() if c.uuids), key=lambda c: c.created or 0)

    def find(self, claim_id: str) -> C | None:
        return next((claim for claim in self.read() if claim.id == claim_id), None)

    def live(self) -> list[C]:
        """Returns the claims that are not dead. It changes nothing."""
        dead = self._find_dead(claims := self.read())
        return [claim for claim in claims if claim not in dead]

    def drop_dead(self, deadline: Deadline) -> list[C]:
        """Ends the dead claims, and returns the others."""
        dead, timeout = self._find_dead(claims := self.read()), deadline.within(_HOLDER_EXIT_TIME)
        for claim in [*self._abandoned(), *dead]:
            self.end(claim, timeout, FOUND_DEAD)
        return [claim for claim in claims if claim not in dead]

    def add(self, claim: C) -> None:
        """Stores a claim. Unless its GPUs are the caller's already, hold `folder.locked`."""
        self.folder.add(claim.id, claim.uuids, claim.encode())

    def back_up(self, claim: C) -> None:
        """Makes a new claim outlast a deletion of the folder. Raises if one has come first."""
        self.folder.back_up(claim.id, claim.uuids, claim.encode())
        if self.folder.was_deleted(claim.id, claim.uuids):
            raise DeletedError(self.folder.root)

    def end(
        self, claim: C, deadline: Deadline, how: str = RELEASED, faults: Sequence[Fault] = ()
    ) -> ClaimEnd:
        """Stops the claim's helpers, and has `on_end` remove its record.

        Every claim ends here. The record goes after the helpers, so that whoever comes next can
        finish an ending that was interrupted. `faults` are those that the monitor has missed.
        """
        self.stop_helpers(claim, deadline)
        ending = self.ending_now(claim, how)
        ending = ending._replace(faults=[*ending.faults, *faults])
        self._on_end(claim, ending, lambda: self.folder.remove(claim.id, claim.uuids))
        return ending

    def stop_helpers(self, claim: C, deadline: Deadline) -> None:
        """Has the monitor take a last look and leave, and kills the holder."""
        if monitor := self.monitor_of(claim):
            monitor.kill(signal.SIGTERM)
            monitor.wait_until_gone(deadline.within(min(_LAST_LOOK_TIME, deadline.left / 2)))
            monitor.kill()
        if holder := self.holder_of(claim):
            holder.kill()
            holder.wait_until_gone(deadline.within(_HOLDER_EXIT_TIME))

    def ending_now(self, claim: C, how: str = RELEASED) -> ClaimEnd:
        """Returns what there would be to record if the claim ended now. It changes nothing."""
        seen, now = self.folder.read_part("usage", claim.id), time.time()
        return ClaimEnd(
            how,
            now,
            self.log_of(claim),
            usage.decode(seen, claim, now),
            usage.decode_intruders(seen, claim),
            usage.decode_faults(seen, claim),
            usage.decode_idle_end(seen),
        )

    def set_helper(self, claim: C, part: str, process: ProcessId) -> None:
        """Records the claim's "holder" or its "monitor"."""
        path = self.folder.path(part, claim.id)
        with explained(self.folder.root), open(files.create(path), "w") as file:
            file.write(f"{process.pid} {process.start}\n")

    def holder_of(self, claim: C) -> ProcessId | None:
        """Returns the holder that was started for the claim. It may have ended since."""
        return self._helper(claim, "holder", HOLDER_MODULE)

    def monitor_of(self, claim: C) -> ProcessId | None:
        """The same for its monitor."""
        return self._helper(claim, "monitor", MONITOR_MODULE)

    def _helper(self, claim: C, part: str, module: str) -> ProcessId | None:
        words = self.folder.read_part(part, claim.id).split()
        if not words and self.folder.was_deleted(claim.id, claim.uuids):
            found = processes.mentioning("cmdline", f"\0{module}\0{claim.id}\0")
            return min((process.id for process in found), key=lambda p: p.start, default=None)
        if len(words) != 2 or not all(word.isdigit() and len(word) < 20 for word in words):
            return None
        pid, start = map(int, words)
        return ProcessId(pid, start) if 1 < pid < 1 << 31 else None

    def log_of(self, claim: C) -> str:
        """Returns what the claim's holder has printed."""
        return self.folder.read_part("notes", claim.id).decode(errors="replace").strip()

    def usage_of(self, claim: C) -> dict[str, Usage]:
        """Returns what the claim's monitor has measured, by UUID."""
        return usage.decode(self.folder.read_part("usage", claim.id), claim, time.time())

    def _abandoned(self) -> list[C]:
        """Returns the records that name no GPU, and never will, since their owners have gone."""
        unfinished = [c for c in self.folder.read() if not c.uuids and not c.owner.alive()]
        # An owner may have finished its record, and ended, since that listing.
        return [claim for claim in unfinished if claim in self.folder.read()]
