"""Decides whether a GPU is free, and says why not."""

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from gpuclaim.base import processes
from gpuclaim.base.text import printable
from gpuclaim.base.units import MIB, format_size
from gpuclaim.claims import drains
from gpuclaim.claims.record import AnyClaim, Part, one_for_each_launch, share_of
from gpuclaim.config import Config
from gpuclaim.node import models
from gpuclaim.node.gpus import Gpu, GpuProcess, ignored_processes
from gpuclaim.node.names import is_named

FREE, CLAIMED, BUSY, UNAVAILABLE = "free", "claimed", "busy", "unavailable"
WHOLE, SHARE = "whole", "share"
"""Allocation types: how a device is handed out. A MIG instance's is its profile."""
_MAX_NAMED_PROCESSES = 5
# A Wayland desktop can hold hundreds of MiB that no process is listed with. An idle X server, which
# many nodes have on every GPU, is listed with 4 MiB and is no desktop.
_DESKTOPS_UNLISTED_MEMORY, _SMALLEST_DESKTOP = 1536 * MIB, 64 * MIB


class Rules(NamedTuple):
    """The site's word on when a GPU is busy or out of service, and on how it is offered."""

    max_unexplained_memory: int
    exclude: tuple[str, ...] = ()
    drained: Mapping[str, str] = MappingProxyType({})
    ignore_processes: tuple[str, ...] = ()
    model_names: Mapping[str, str] = MappingProxyType({})
    shared_gpus: tuple[str, ...] = ()
    shares_per_gpu: int = 1

    @staticmethod
    def of_site(config: Config) -> "Rules":
        """Returns the configuration's rules, with the drains as they are now."""
        return Rules.as_configured(config)._replace(drained=drains.read())

    @staticmethod
    def as_configured(config: Config) -> "Rules":
        return Rules.within_claim(config)._replace(
            exclude=config.exclude,
            shared_gpus=config.shared_gpus,
            shares_per_gpu=config.shares_per_gpu,
        )

    @staticmethod
    def within_claim(config: Config) -> "Rules":
        """Returns the rules for GPUs that a job or a claim has been given already."""
        return Rules(
            config.max_unexplained_memory,
            ignore_processes=config.ignore_processes,
            model_names=config.model_names,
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
        if reason := self.rules.drained.get(self.gpu.card_uuid) or self.gpu.fault:
            return str(reason)
        if is_named(self.gpu, self.rules.exclude):
            return "the site's configuration excludes it"
        if not self.gpu.bus_id and any(":" in name for name in self.rules.exclude):
            return "its bus id is unknown, so the site's configuration may exclude it; use UUIDs"
        if self.gpu.processes is None and self.gpu.memory_used is None:
            return "the driver reports neither its processes nor its memory; update the driver"
        return None

    @property
    def is_offered(self) -> bool:
        """Whether it counts towards the node's capacity. An unhealthy or drained GPU does."""
        return not self.gpu.mig and not is_named(self.gpu, self.rules.exclude)

    @property
    def is_unhealthy_or_drained(self) -> bool:
        """Whether it is out of service, and not merely excluded or split into MIG instances."""
        return self.is_offered and bool(self.unavailable_reason)

    @property
    def model(self) -> str | None:
        """The model's short name, such as a100."""
        return models.short_name(self.gpu.model, self.rules.model_names)

    @property
    def allocation_type(self) -> str:
        """How it is handed out: WHOLE, by the SHARE, or as a MIG instance of this profile."""
        if self.gpu.instance:
            return self.gpu.instance.profile
        return SHARE if is_named(self.gpu, self.rules.shared_gpus) and not self.gpu.mig else WHOLE

    @property
    def capacity(self) -> int:
        """How many claims it has room for. In exclusive mode, a second one could not work."""
        has_shares = self.allocation_type == SHARE and not self.gpu.exclusive
        return self.rules.shares_per_gpu if has_shares else 1

    @property
    def free_capacity(self) -> int:
        """How many more claims it can take now."""
        if self.state != CLAIMED:
            return self.capacity if self.state == FREE else 0
        outermost = [claim for claim in one_for_each_launch(self.claims) if not claim.parents]
        shares = list(filter(None, (share_of(claim, self.gpu.uuid) for claim in outermost)))
        if self.allocation_type != SHARE or not shares or len(shares) < len(outermost):
            return 0
        # The number of shares may have been changed while these were running.
        return max(0, int((1 - sum(share.fraction for share in shares)) * self.capacity + 1e-6))

    @property
    def size(self) -> int | None:
        """The bytes that one claim gets. The driver's own reservation is in nobody's share."""
        gpu = self.gpu
        if self.allocation_type != SHARE or gpu.memory_free is None or gpu.memory_used is None:
            return gpu.memory_total
        return (gpu.memory_free + gpu.memory_used) // self.capacity

    @property
    def part(self) -> Part | None:
        """What a claim on it gets, unless that is a whole GPU."""
        if instance := self.gpu.instance:
            return Part(self.gpu.uuid, instance.fraction, instance.profile)
        is_share = self.allocation_type == SHARE
        return Part(self.gpu.uuid, 1 / self.capacity, memory=self.size) if is_share else None

    @property
    def in_use(self) -> bool:
        """Whether the driver shows work on it, under a claim or not."""
        allowed = self.rules.max_unexplained_memory
        if self.gpu.display or (self.gpu.explained_memory or 0) >= _SMALLEST_DESKTOP:
            allowed += _DESKTOPS_UNLISTED_MEMORY
        return bool(self.blockers) or self._unexplained > allowed

    @property
    def blockers(self) -> Sequence[GpuProcess]:
        """The processes that make it busy if it has no claim."""
        return self._work.processes or ()

    @property
    def _work(self) -> Gpu:
        """The GPU without its ignored processes. In exclusive mode, even those keep a job out."""
        if self.gpu.exclusive or not self.gpu.processes:
            return self.gpu
        return self.gpu.without(ignored_processes(self.gpu.processes, self.rules.ignore_processes))

    @property
    def _unexplained(self) -> int:
        """Memory that nothing accounts for. What cannot be worked out makes no GPU busy."""
        used, explained = self.gpu.memory_used, self._work.explained_memory
        return 0 if used is None or explained is None else used - explained

    def has_room(self, min_memory: int) -> bool:
        return (self.gpu.memory_free or 0) >= min_memory

    def conflicts(self, share: bool, parents: tuple[str, ...] = ()) -> list[AnyClaim]:
        """Returns the claims that keep a new one, which books no share, off this GPU.

        Both must have asked to share, and must lie within the same parents. What lies within a
        claim that shares is no obstacle either.
        """
        joinable = (c for c in self.claims if share and c.shared and c.parents == parents)
        harmless = {claim.id for claim in joinable if not share_of(claim, self.gpu.uuid)}
        return [claim for claim in self.claims if harmless.isdisjoint([claim.id, *claim.parents])]

    def reason(self) -> str | None:
        """Says why the GPU is not free. It looks up users, which is too slow under the lock."""
        state = self.state
        if state == CLAIMED:
            claims = one_for_each_launch(self.claims)
            return printable("claimed by " + " and ".join(c.describe() for c in claims))
        if state == BUSY:
            return self._describe_use()
        return self.unavailable_reason

    def _describe_use(self) -> str:
        if working := self.blockers:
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
    return ". ".join(f"GPU {s.gpu.label}: {s.reason()}" for s in statuses if s.state != FREE)
