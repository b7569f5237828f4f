"""A claim, and the form in which it is stored."""

import json
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuclaim.base.processes import ProcessId

VERSION = 1
_ID = re.compile(r"([a-z]+)-([0-9a-z.]{1,64})-([1-9][0-9]{0,7})-([0-9]{1,20})")


class Record(NamedTuple):
    scheduler: str
    job: str
    owner: ProcessId
    """Grid Engine's shepherd, Slurm's prolog, or the process that asked."""
    uuids: tuple[str, ...] = ()
    user: str | None = None
    created: float | None = None
    boot: str | None = None
    group_id: int | None = None
    """The additional group id by which Grid Engine marks the job's processes."""
    shared: bool = False
    node: str | None = None
    """Slurm's name for this node."""
    contained: bool = False
    """Slurm keeps a slurmstepd for the whole allocation."""
    parents: tuple[str, ...] = ()
    """The ids of the claims that this one lies within, outermost first."""
    label: str = ""
    wanted: int = 0
    """For a place in the queue: how many of `uuids` are wanted, each with `min_memory` free."""
    min_memory: int = 0

    @property
    def id(self) -> str:
        return f"{self.scheduler}-{self.job}-{self.owner.pid}-{self.owner.start}"

    def describe(self) -> str:
        if self.scheduler == "local":
            return f"pid {self.owner.pid} ({', '.join(filter(None, (self.label[:60], self.user)))})"
        return f"job {self.job} ({self.user or 'unknown user'})"

    def encode(self) -> str:
        return json.dumps({"version": VERSION, **self._asdict()}) + "\n"


_DETAILS: dict[str, tuple[type, ...]] = {
    "user": (str,),
    "created": (int, float),
    "boot": (str,),
    "group_id": (int,),
    "shared": (bool,),
    "node": (str,),
    "contained": (bool,),
    "label": (str,),
    "wanted": (int,),
    "min_memory": (int,),
}


def from_id(claim_id: str) -> Record | None:
    match = _ID.fullmatch(claim_id)
    return match and Record(match[1], match[2], ProcessId(int(match[3]), int(match[4])))


def decode(claim: Record, uuids: Sequence[str], content: bytes) -> Record:
    """Completes what the files' names tell. Content that is damaged, or of a later version, only
    costs the details: the claim still holds its GPUs for as long as its owner lives."""
    try:
        stored: dict[str, Any] = json.loads(content)
        details = {
            key: stored[key] for key, kinds in _DETAILS.items() if type(stored.get(key)) in kinds
        }
        if stored["version"] == VERSION and 0 <= details["created"] < 1e11:
            details["parents"] = tuple(map(str, stored.get("parents", ())))
            order = list(stored["uuids"])
            return claim._replace(uuids=tuple(sorted(uuids, key=order.index)), **details)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    return claim._replace(uuids=tuple(sorted(uuids)))
