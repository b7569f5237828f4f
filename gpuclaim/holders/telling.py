"""Lets a holder put a line into its job's output."""

import contextlib
import os

from gpuclaim import schedulers
from gpuclaim.base.processes import Process
from gpuclaim.claims.record import AnyClaim, JobClaim


def tell(process: Process, message: str) -> None:
    """Writes to the process's standard error, if that can be opened."""
    flags = os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY
    path = f"/proc/{process.id.pid}/fd/2"
    with contextlib.suppress(OSError), open(os.open(path, flags), "w", errors="replace") as errors:
        errors.write(f"gpuclaim: {message}\n")


def first_process(claim: AnyClaim) -> Process | None:
    """Returns the oldest of the claim's processes that belong to its user, if one has started."""
    if not isinstance(claim, JobClaim):
        return Process.find(claim.owner.pid) if claim.owner.alive() else None
    witnesses = schedulers.witnesses_for(claim.scheduler)
    own = (p for p in witnesses.suspects(claim) if witnesses.belongs_to(claim, p))
    mine = (process for process in own if process.uid == os.getuid())
    return min(mine, key=lambda process: (process.id.start, process.id.pid), default=None)
