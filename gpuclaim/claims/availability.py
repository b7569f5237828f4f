"""Decides whether a GPU is free, and says why not."""

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from gpuclaim.base import processes
from gpuclaim.base.text import printable
from gpuclaim.base.units import format_size
from gpuclaim.claims import drains
from gpuclaim.claims.record import AnyClaim
from gpuclaim.config import Config
from gpuclaim.node import bystanders
from gpuclaim.node.gpus import Gpu
from gpuclaim.node.names import is_named

FREE, CLAIMED, BUSY, UNAVAILABLE = "free", "claimed", "busy", "unavailable"
_MAX_NAMED_PROCESSES = 5


class Rules(NamedTuple):
    """The site's word on when a GPU is busy, and on which are out of service."""

    max_unexplained_memory: int
    exclude: tuple[str, ...] = ()
    drained: Mapping[str, str] = MappingProxyType({})
    ignore_processes: tuple[str, ...] = ()

    @staticmethod
    def of_site(config: Config) -> "Rules":
        """Returns the configuration's rules, with the drains as they are now."""
        return Rules(
            config.max_unexplained_memory, config.exclude, drains.read(), config.ignore_processes
        )


class GpuStatus(NamedTuple):
    """A GPU with the claims on it. Its `state` is FREE, CLAIMED, BUSY or UNAVAILABLE."""

    gpu: Gpu
    claims: tuple[AnyClaim, ...]
    rules: Rules

    @property
    def state(self) -> str:
        if self.unavailable_reason:
            return UNAVAILABLE
        if self.claims:
            return CLAIMED
        return BUSY if self.in_use else FREE

    @property
    def unavailable_reason(self) -> str | None:
        """Why the GPU would not be handed out even if nobody were using it."""
        if reason := self.rules.drained.get(self.gpu.uuid) or self.gpu.fault:
            return reason
        if is_named(self.gpu, self.rules.exclude):
            return "the site's configuration excludes it"
        if not self.gpu.bus_id and any(":" in name for name in self.rules.exclude):
            return "its bus id is unknown, so the site's configuration may exclude it; use UUIDs"
        if self.gpu.processes is None and self.gpu.memory_used is None:
            return "the driver reports neither its processes nor its memory; update the driver"
        return None

    @property
    def is_sick_or_drained(self) -> bool:
        """Whether it is out of service, and not merely excluded or split into MIG instances."""
        if self.gpu.mig or is_named(self.gpu, self.rules.exclude):
            return False
        return bool(self.unavailable_reason)

    @property
    def in_use(self) -> bool:
        """Whether the driver shows work on it, under a claim or not."""
        return bool(self._work.processes) or self._unexplained > self.rules.max_unexplained_memory

    @property
    def _work(self) -> Gpu:
        """The GPU without its bystanders. In exclusive mode, even those keep a job out."""
        if self.gpu.exclusive or not self.gpu.processes:
            return self.gpu
        return self.gpu.without(bystanders.among(self.gpu.processes, self.rules.ignore_processes))

    @property
    def _unexplained(self) -> int:
        """Memory that nothing accounts for. What cannot be worked out makes no GPU busy."""
        used, explained = self.gpu.memory_used, self._work.explained_memory
        return 0 if used is None or explained is None else used - explained

    def has_room(self, min_memory: int) -> bool:
        return (self.gpu.memory_free or 0) >= min_memory

    def conflicts(self, share: bool, parents: tuple[str, ...] = ()) -> list[AnyClaim]:
        """Returns the claims that keep a new one off this GPU. This is the one rule for sharing:
        both claims must have asked to share, and must lie within the same parents."""
        return [c for c in self.claims if not (share and c.shared and c.parents == parents)]

    def reason(self) -> str | None:
        """Says why the GPU is not free. It looks up users, which is too slow under the lock."""
        state = self.state
        if state == CLAIMED:
            return printable("claimed by " + " and ".join(c.describe() for c in self.claims))
        if state == BUSY:
            return self._describe_use()
        return self.unavailable_reason

    def _describe_use(self) -> str:
        if working := self._work.processes:
            return "in use by " + describe_processes([process.pid for process in working])
        return f"{format_size(self._unexplained)} in use by no listed process"


def describe_processes(pids: Sequence[int]) -> str:
    """Names the first few processes, and counts the rest."""
    named = ", ".join(map(processes.describe, pids[:_MAX_NAMED_PROCESSES]))
    more = len(pids) - _MAX_NAMED_PROCESSES
    return f"{named} and {more} more" if more > 0 else named


def assess(gpus: Iterable[Gpu], claims: Iterable[AnyClaim], rules: Rules) -> list[GpuStatus]:
    """Returns the status of each GPU, in the same order."""
    by_uuid: dict[str, tuple[AnyClaim, ...]] = {}
    for claim in claims:
        for uuid in claim.uuids:
            by_uuid[uuid] = (*by_uuid.get(uuid, ()), claim)
    return [GpuStatus(gpu, by_uuid.get(gpu.uuid, ()), rules) for gpu in gpus]


def explain(statuses: Iterable[GpuStatus]) -> str:
    """Says why those that are not free are not, as in "GPU 0: claimed by job 7 (alice)"."""
    return ". ".join(f"GPU {s.gpu.number}: {s.reason()}" for s in statuses if s.state != FREE)
