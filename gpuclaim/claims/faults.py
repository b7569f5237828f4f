"""What has gone wrong on a claim's GPUs: Xids, ECC errors, and GPUs that broke or were lost."""

import contextlib
import json
import os
import re
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from gpuclaim.base import files
from gpuclaim.base.errors import Problem, StateError
from gpuclaim.base.paths import RUNTIME_FOLDER
from gpuclaim.base.text import printable
from gpuclaim.claims.folder import make_protected
from gpuclaim.claims.record import JobClaim
from gpuclaim.node import xids
from gpuclaim.node.gpus import ECC_ERRORS, LOST, NO_CONTEXT

VERSION = 1
XID, ECC, GPU_LOST, CONTEXT, UNHEALTHY = KINDS = "xid", "ecc", "lost", "no_context", "unhealthy"
VERDICTS = {
    xids.PROGRAM: "That is most likely a bug in your program; compute-sanitizer can find it",
    xids.HARDWARE: "That is a fault of the hardware or its driver, not of your program",
    xids.UNCLEAR: "That can come from your program or from the hardware",
}
_ANY_PROGRAM = "That is most likely a bug in your program, or in another that shares the GPU"
RECENT = 24 * 3600
"""For how long `status` shows a fault after its job has ended."""
_MOST_JOBS_KEPT = 200
_FOLDER = f"{RUNTIME_FOLDER}/faults"


class Fault(NamedTuple):
    """One kind of fault on one GPU, and how often it has come."""

    uuid: str
    label: str
    """The GPU's index, which a lost GPU no longer tells."""
    kind: str
    cause: str
    blame: str
    time: float
    """When it was last seen."""
    xid: int | None = None
    times: int = 1
    was_told: bool = False
    """The claim's owner has heard of it."""

    @staticmethod
    def of_xid(uuid: str, label: str, xid: int) -> "Fault":
        return Fault(uuid, label, XID, xids.describe(xid), xids.blame(xid), time.time(), xid)

    @staticmethod
    def of_problem(uuid: str, label: str, problem: Problem) -> "Fault":
        starts = {ECC_ERRORS: ECC, LOST.cause: GPU_LOST, NO_CONTEXT: CONTEXT}
        kind = next((k for text, k in starts.items() if problem.cause.startswith(text)), UNHEALTHY)
        return Fault(uuid, label, kind, problem.cause, xids.HARDWARE, time.time())

    @property
    def key(self) -> tuple[str, str]:
        """It is the same for each repeat, whatever count or detail is in the brackets."""
        return self.uuid, re.sub(r" \(.*\)", "", self.cause)

    def describe(self) -> str:
        """Returns text such as "GPU 2 of node1: it has fallen off the bus"."""
        return printable(f"GPU {self.label} of {os.uname().nodename}: {self.cause}")

    def for_owner(self, is_shared: bool) -> str:
        """The driver does not say which of a GPU's programs an Xid is from."""
        is_in_doubt = is_shared and self.blame == xids.PROGRAM
        return f"{self.describe()}. {_ANY_PROGRAM if is_in_doubt else VERDICTS[self.blame]}."

    def summary(self) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "xid": self.xid,
            "cause": self.cause,
            "blame": self.blame,
            "count": self.times,
        }

    def for_log(self) -> str:
        return f"fault on gpu={self.label} uuid={self.uuid} blame={self.blame}: {self.cause}"


def keep(claim: JobClaim, faults: Sequence[Fault]) -> None:
    """Keeps the faults of a claim that has ended, for `status`. It drops the oldest jobs'."""
    stored = {"version": VERSION, "job": claim.job, "shown_as": claim.shown_as, "user": claim.user}
    with contextlib.suppress(OSError, StateError):
        make_protected(RUNTIME_FOLDER, "faults")
        text = json.dumps({**stored, "faults": faults})
        # A program that fails over and over must not push out what the hardware has done.
        group = "program" if all(each.blame == xids.PROGRAM for each in faults) else "other"
        files.replace(f"{_FOLDER}/{group}.{time.time_ns():020}.{claim.id}", text)
        names = sorted(name for name in os.listdir(_FOLDER) if name.startswith(group))
        for name in names[:-_MOST_JOBS_KEPT]:
            files.remove(f"{_FOLDER}/{name}")


class PastFault(NamedTuple):
    """A fault, with the job that met it."""

    fault: Fault
    job: str | None
    shown_as: str | None
    user: str | None


def of_ended_jobs() -> Iterator[PastFault]:
    """Yields the recent ones."""
    with contextlib.suppress(OSError):
        for name in os.listdir(_FOLDER):
            with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
                stored = json.loads(files.read_bytes(f"{_FOLDER}/{name}"))
                if stored["version"] == VERSION and not name.startswith("."):
                    faults = [Fault(*fields) for fields in stored["faults"]]
                    for fault in (each for each in faults if time.time() - each.time < RECENT):
                        yield PastFault(fault, stored["job"], stored["shown_as"], stored["user"])
