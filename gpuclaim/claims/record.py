"""The three kinds of record, and the JSON in which they are stored.

Stored keys never change. Add new ones without raising VERSION: a reader drops all the details of
a version that it does not know. The types are checked by hand, since every prolog reads records,
and msgspec takes longer to import than a prolog can spare.
"""

import contextlib
import json
import os
import re
import time
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple

from gpuclaim.base import processes
from gpuclaim.base.paths import USERS_FOLDER
from gpuclaim.base.processes import ProcessId

if TYPE_CHECKING:
    from gpuclaim.node.gpus import Gpu

VERSION = 1
NO_PROJECT = "(none)"
USERS_KIND = "local"
"""A user's claim has this in its id and in `status`, where a job's has its scheduler."""
_ID = r"([a-z]+)-([0-9a-z.]{1,64})-([1-9][0-9]{0,7})-([0-9]{1,20})"


class Part(NamedTuple):
    """What a claim has of a GPU that is not wholly its own: a MIG instance, or a share."""

    uuid: str
    fraction: float
    profile: str | None = None
    """None for a share."""
    memory: int | None = None
    """The bytes that a share may use, if the driver tells the GPU's size."""


class SchedulerDetails(NamedTuple):
    """What it takes to find a job's processes, and to tell that it still exists."""

    cgroup: str | None = None
    """The folder of the cgroup in which gpuclaim confines it."""
    group_id: int | None = None
    """The group that Grid Engine gives to all its processes."""
    job_folder: str | None = None
    """Its spool folder, on a Grid Engine host that is not its master."""
    job_file: str | None = None
    """execd's own copy of the job, on such a host."""
    node: str | None = None
    """The scheduler's name for this node."""
    contained: bool = False
    """Whether a slurmstepd runs for the whole allocation, as with PrologFlags=Contain."""
    sluid: str | None = None
    """Slurm's unique id for it, which names its cgroup from 26.05 on."""
    output: str | None = None
    """The file or terminal that has its standard error, if the prolog knows that."""
    other_hosts: str | None = None
    """On a Grid Engine job's master: the others on which it has GPUs, with commas between."""
    queues: str | None = None
    """Its Grid Engine queues on this host, with commas between."""
    gives_way: bool = False
    """The prolog of a job in a queue above its own may displace it."""
    job_name: str | None = None
    project: str | None = None
    """Under Slurm, its account. It is NO_PROJECT for a job without one."""
    queue: str | None = None
    """The queue or partition, as the site calls it. A model's queue goes by its original."""
    fraction: float | None = None
    """How much of each GPU the scheduler has granted, if it shares them out itself."""
    is_uncounted: bool = False
    """It started before the hooks, and has GPUs that the scheduler does not know of."""


class JobClaim(NamedTuple):
    """A job's claim on GPUs of this node, which a hook made."""

    scheduler: str
    job: str
    owner: ProcessId
    """The process that stands for this run of the job. The scheduler's adapter picks it."""
    uuids: tuple[str, ...] = ()
    user: str | None = None
    created: float | None = None
    boot: str | None = None
    shared: bool = False
    details: SchedulerDetails = SchedulerDetails()
    shown_as: str | None = None
    """What users call the job, if not its id: 7 for Grid Engine's 7.1, or 22_3 under Slurm."""
    parts: tuple[Part, ...] = ()
    models: Mapping[str, str | None] = MappingProxyType({})
    """The driver's name for each GPU, by UUID. Only the history needs them."""
    sizes: Mapping[str, int | None] = MappingProxyType({})
    """The bytes of memory that each has in all, likewise."""
    labels: Mapping[str, str] = MappingProxyType({})
    """Each GPU's index, by UUID. By these, a GPU that is lost is still shown with its job."""

    @property
    def id(self) -> str:
        return f"{self.scheduler}-{self.job}-{self.owner.pid}-{self.owner.start}"

    @property
    def parents(self) -> tuple[str, ...]:
        """Always empty, since a job's claim lies within no other."""
        return ()

    @property
    def name(self) -> str:
        return self.shown_as or self.job

    def on(self, gpus: Sequence["Gpu"]) -> "JobClaim":
        """Returns the claim on these GPUs, as of now."""
        return self._replace(
            uuids=tuple(gpu.uuid for gpu in gpus),
            models={gpu.uuid: gpu.model for gpu in gpus},
            sizes={gpu.uuid: gpu.memory_total for gpu in gpus},
            labels={gpu.uuid: gpu.label for gpu in gpus},
            created=time.time(),
        )

    @property
    def gives_way_on_other_hosts(self) -> bool:
        """Whether its monitor has to pass on their wishes to displace it."""
        return self.details.gives_way and bool(self.details.other_hosts)

    def predates_boot(self) -> bool:
        return self.boot not in (None, processes.boot_id())

    def describe(self) -> str:
        return f"job {self.name} ({self.user or 'unknown user'})"

    def encode(self) -> str:
        by_uuid = {name: dict(getattr(self, name)) for name in ("models", "sizes", "labels")}
        fields = {**self._asdict(), **by_uuid}
        known = {key: value for key, value in fields.pop("details")._asdict().items() if value}
        return _encode({**known, **fields})


class UserClaim(NamedTuple):
    """A claim that a process made for itself, with `claim()`, `gpuclaim run` or a sweep."""

    token: str
    """The user's uid, a random part and the ledger's tag, with dots between them.

    The uid shows up a file in another's name. A stored id may have no tag.
    """
    owner: ProcessId
    uuids: tuple[str, ...] = ()
    created: float | None = None
    shared: bool = False
    parents: tuple[str, ...] = ()
    """The ids of the claims that this one lies within, outermost first."""
    label: str = ""
    parts: tuple[Part, ...] = ()
    launch: str = ""
    """The ranks that share a claim have a record each, with the same key here."""
    rank: int | None = None

    @staticmethod
    def new(**details: Any) -> "UserClaim":
        """Returns a claim of this process's, with a new id."""
        token = f"{os.geteuid()}.{os.urandom(6).hex()}.{_ledger_tag()}"
        return UserClaim(token, processes.current().id, **details)

    @property
    def id(self) -> str:
        return f"{USERS_KIND}-{self.token}-{self.owner.pid}-{self.owner.start}"

    @property
    def uid(self) -> int:
        return int(self.token.partition(".")[0])

    @property
    def user(self) -> str:
        return processes.user_name(self.uid)

    def describe(self) -> str:
        return f"pid {self.owner.pid} ({', '.join(filter(None, (self.label[:60], self.user)))})"

    def encode(self) -> str:
        return _encode(self._asdict())


AnyClaim = JobClaim | UserClaim


class Waiter(NamedTuple):
    """A place in the queue for users' claims."""

    claim: UserClaim
    """The claim that it waits to make. It has no GPUs, and was `created` on joining the queue."""
    candidates: tuple[str, ...]
    """The UUIDs of the GPUs that would do."""
    wanted: int = 0
    min_memory: int = 0

    def encode(self) -> str:
        need = {"uuids": self.candidates, "wanted": self.wanted, "min_memory": self.min_memory}
        return _encode({**self.claim._asdict(), **need})


def share_of(claim: AnyClaim, uuid: str) -> Part | None:
    """Returns the claim's share of the GPU, if it has booked one."""
    return next((part for part in claim.parts if part.uuid == uuid and not part.profile), None)


def is_shared(claim: AnyClaim, uuid: str) -> bool:
    """Whether others may be on that GPU of the claim's."""
    return claim.shared or bool(share_of(claim, uuid))


def one_for_each_launch(claims: Sequence[AnyClaim]) -> list[AnyClaim]:
    """Returns the claims, with only the first record of those that ranks share."""
    first: dict[object, AnyClaim] = {}
    for n, claim in enumerate(claims):
        key = (claim.uid, claim.launch) if isinstance(claim, UserClaim) and claim.launch else n
        first.setdefault(key, claim)
    return list(first.values())


def is_users(claim_id: str) -> bool:
    return claim_id.startswith(f"{USERS_KIND}-")


def is_from_another_ledger(claim_id: str) -> bool:
    """Whether a user's claim was made with another /tmp than this process has."""
    return bool(tmp_of(claim_id)) and f".{_ledger_tag()}-" not in claim_id


def tmp_of(claim_id: str) -> tuple[int, int] | None:
    """Returns the device and inode of the /tmp with which a user's claim was made, if known."""
    tag = re.search(r"\.[0-9a-f]+\.([0-9a-f]+)x([0-9a-f]+)-", claim_id)
    return (int(tag[1], 16), int(tag[2], 16)) if tag else None


def _ledger_tag() -> str:
    """Tells one /tmp from another. The ledger's own folder would not do: it may be deleted."""
    with contextlib.suppress(OSError):
        place = os.stat(os.path.dirname(USERS_FOLDER))
        return f"{place.st_dev:x}x{place.st_ino:x}"
    return "0"


def decode_job_claim(claim_id: str, uuids: Sequence[str], content: bytes) -> JobClaim | None:
    """Returns the claim, or None if the id is not one."""
    if not (match := re.fullmatch(_ID, claim_id)):
        return None
    stored = _decode(uuids, content)
    fields = _of_type(stored, uuids=tuple, created=float, shared=bool, user=str, boot=str)
    fields.update(_of_type(stored, shown_as=str, models=dict, sizes=dict, labels=dict))
    fields["parts"] = _parts(stored)
    details = _of_type(stored, cgroup=str, group_id=int, job_folder=str, job_file=str)
    details.update(_of_type(stored, node=str, contained=bool, sluid=str))
    details.update(_of_type(stored, output=str, other_hosts=str, queues=str))
    details.update(_of_type(stored, gives_way=bool, is_uncounted=bool))
    details.update(_of_type(stored, job_name=str, project=str, queue=str, fraction=float))
    return JobClaim(
        match[1], match[2], _owner(match), details=SchedulerDetails(**details), **fields
    )


def decode_user_claim(claim_id: str, uuids: Sequence[str], content: bytes) -> UserClaim | None:
    """Returns the claim, or None if the id is not one."""
    if not (match := re.fullmatch(_ID, claim_id)):
        return None
    stored = _decode(uuids, content)
    details = _of_type(stored, uuids=tuple, created=float, shared=bool, parents=list, label=str)
    details.update(_of_type(stored, launch=str, rank=int))
    parents = tuple(map(str, details.pop("parents", ())))
    return UserClaim(match[2], _owner(match), parents=parents, parts=_parts(stored), **details)


def decode_waiter(claim_id: str, uuids: Sequence[str], content: bytes) -> Waiter | None:
    """Returns the waiter, or None if the id is not one."""
    if not (claim := decode_user_claim(claim_id, uuids, content)):
        return None
    need = _of_type(_decode(uuids, content), wanted=int, min_memory=int)
    return Waiter(claim._replace(uuids=()), claim.uuids, **need)


def _owner(claim_id: re.Match[str]) -> ProcessId:
    return ProcessId(int(claim_id[3]), int(claim_id[4]))


def _encode(fields: dict[str, Any]) -> str:
    if parts := fields.pop("parts"):
        fields["parts"] = [part._asdict() for part in parts]
    return json.dumps({"version": VERSION, **fields}) + "\n"


def _parts(stored: Mapping[str, Any]) -> tuple[Part, ...]:
    """Returns the parts. If they are damaged, the claim counts as having its GPUs whole."""
    types = {"uuid": str, "fraction": float, "profile": str, "memory": int}
    try:
        parts = tuple(Part(**_of_type(entry, **types)) for entry in stored.get("parts", ()))
    except (TypeError, AttributeError):
        return ()
    return parts if all(0 < part.fraction <= 1 for part in parts) else ()


def _decode(uuids: Sequence[str], content: bytes) -> dict[str, Any]:
    """Returns a record's fields. `uuids` come from its files' names, which outrank the content.

    Damaged content costs only the details: the claim keeps its GPUs while its owner lives.
    """
    try:
        stored = json.loads(content)
        if stored["version"] == VERSION and 0 <= stored["created"] < 1e11:
            ordered = tuple(sorted(uuids, key=stored["uuids"].index))
            return {**stored, "uuids": ordered, "created": float(stored["created"])}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        pass
    return {"uuids": tuple(sorted(uuids))}


def _of_type(stored: Mapping[str, Any], **types: type) -> dict[str, Any]:
    """Returns those of the named fields that have the right type."""
    return {key: stored[key] for key, kind in types.items() if type(stored.get(key)) is kind}
