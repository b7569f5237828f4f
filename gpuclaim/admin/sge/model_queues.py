"""A copy of each queue for each model of a host's. Only so does Grid Engine count them exactly."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence

from gpuclaim.admin.sge import quota_sets
from gpuclaim.admin.sge.cell_state import SUBORDINATES, Cell
from gpuclaim.admin.sge.host_queues import HostQueues
from gpuclaim.admin.sge.journal import Change, Journal
from gpuclaim.admin.sge.quota_sets import Rule
from gpuclaim.admin.sge.settings import (
    Capacity,
    HostNote,
    HostRules,
    ModelQueue,
    QueueMember,
    QueueValue,
    Setting,
)
from gpuclaim.base import commands
from gpuclaim.base.errors import Problem, RequestError
from gpuclaim.claims.availability import WHOLE
from gpuclaim.config import Config
from gpuclaim.node import models
from gpuclaim.schedulers.sge import resources
from gpuclaim.schedulers.sge.host_resources import HostResources, copy_name, original_of
from gpuclaim.schedulers.sge.qconf import pairs, pairs_text
from gpuclaim.schedulers.sge.queues import instances
from gpuclaim.schedulers.sge.resources import Offer

Wanted = dict[Setting, str | None]
OPTION = "--queue-per-model"
COST = (
    "A job then gets GPUs of one model, so none can have all of that host's. Only a parallel job "
    "that counts GPUs per slot can span the queues. Jobs that name their queue need -q '{queue}*' "
    "to get GPUs there, and so does `qmod -d`."
)
_AMOUNTS = ("INT", "DOUBLE", "MEMORY")


class ModelQueues:
    """The copies that one host has, or is to have. A host that has some keeps them."""

    def __init__(
        self, host: str, devices: Sequence[Offer], cell: Cell, config: Config, journal: Journal
    ) -> None:
        self._host, self._devices = host, devices
        self._cell, self._config, self._journal = cell, config, journal
        noted = journal.our_value(HostNote(host, "queues"))
        present = (
            HostResources(queues=noted) if noted else cell.nodes[host].installed
        ).queue_models
        copies = {name: original_of(name, model) for name, model in present.items()}
        self.originals = list(dict.fromkeys(copies.values()))
        """The queues that are copied."""
        self.queues = HostQueues(host, config.complex, copies, cell, journal)

    @property
    def is_mixed(self) -> bool:
        return len({device.model for device in self._devices} - {None}) > 1

    @property
    def models(self) -> dict[str, str]:
        """The model of each copy."""
        return {name: model for queue in self.originals for name, model in self.of(queue).items()}

    def of(self, queue: str) -> dict[str, str]:
        """Returns the model of each copy of the queue, from the least memory to the most."""
        by_size = sorted(self._devices, key=lambda d: (d.allocation_type != WHOLE, d.mib or 0))
        copies = {copy_name(queue, d.model): d.model for d in by_size if d.model}
        return copies if queue in self.originals else {}

    def with_copies(self, queue: str) -> list[str]:
        return [queue, *self.of(queue)]

    def add(self, wanted: Collection[str], has_model_complex: bool) -> None:
        """Plans copies of these GPU queues, or of all. Raises RequestError if there can be none."""
        here = [queue for queue in self.queues.with_gpus if queue in wanted or not wanted]
        if not (here and self.is_mixed):
            return
        if self._config.complex_type != "count":
            raise RequestError(f"{OPTION}: with an RSMAP, Grid Engine chooses the GPUs")
        if not has_model_complex:
            raise RequestError(
                f"{OPTION}: the site has its own {resources.MODEL.name}; "
                "rename or remove that with `qconf -mc`"
            )
        for queue in (queue for queue in here if queue not in self.originals):
            self.originals.append(queue)
            for name in self.of(queue):
                if (
                    name in self._cell.queues
                    and ModelQueue(name, queue) not in self._journal.entries
                ):
                    raise RequestError(f"{OPTION}: the site has a queue {name} of its own")

    def settings(self, attributes: Collection[str], has_pools: bool) -> Wanted:
        """Returns the settings that move the host's GPUs from each queue to its copies."""
        if not self.originals:
            return {}
        # Each copy would otherwise add as many slots as its original has.
        slots = sum(int(self.queues.setting(queue, "slots")) for queue in self.queues.names)
        limit = Capacity("slots", self._host)
        wanted: Wanted = {limit: limit.read(self._cell) or str(slots)}
        for original in self.originals:
            wanted.update(self._settings_of(original, attributes, has_pools))
        return wanted

    def _settings_of(self, original: str, attributes: Collection[str], has_pools: bool) -> Wanted:
        host, cell, config, devices = self._host, self._cell, self._config, self._devices
        sites_own = {
            name: value
            for name, value in offered_by(original, host, cell).items()
            if name not in attributes and not resources.consumable(name, config)
        }
        no_gpus = pairs_text(sites_own, queue_values(None, devices, config, attributes))
        wanted: Wanted = {QueueValue(original, host, "complex_values"): no_gpus}
        thresholds = pairs(cell.queue_value(original, host, "load_thresholds"))
        first = int(cell.queue_value(original, host, "seq_no")) + 1
        for rank, (name, model) in enumerate(self.of(original).items(), start=first):
            # The site's own resources that are tied to other models are 0 there.
            tied = (
                n for n, fit in config.model_resources.items() if not models.matches(fit, model)
            )
            zeros = {each: "0" for each in tied if each in cell.complexes}
            wanted[ModelQueue(name, original)] = "present"
            wanted[QueueValue(name, host, "complex_values")] = pairs_text(
                sites_own, zeros, queue_values(model, devices, config, attributes)
            )
            # A pool has a limit of its own, which lets a job come to displace others.
            closing = pairs_text(thresholds, {resources.for_model(model).name: "0"})
            sites_thresholds = QueueValue(original, host, "load_thresholds").read(cell)
            wanted[QueueValue(name, host, "load_thresholds")] = (
                sites_thresholds if has_pools else closing
            )
            wanted[QueueValue(name, host, "seq_no")] = str(rank)
        return wanted

    def policies(self) -> Wanted:
        """Returns the settings by which what held for a queue holds for all that gpuclaim adds."""
        wanted = Wanted()
        for queue in self.queues.names if self.originals else ():
            wanted.update(self._subordinate_lists(queue))
        rules = (
            Rule({"queues": ",".join(self.with_copies(queue))}, limits)
            for queue in self.queues.with_gpus
            if (limits := self._own_limits(queue))
        )
        text = quota_sets.as_text(sorted(rules, key=str))
        return {**wanted, HostRules(quota_sets.QUEUE_TOTALS, self._host): text}

    def _subordinate_lists(self, queue: str) -> Wanted:
        """Has the queue and its copies suspend the same queues, and those queues' copies."""
        own, lower = QueueValue(queue, self._host, SUBORDINATES), self.queues.subordinates(queue)
        text = sites = self.queues.setting(queue, SUBORDINATES)
        if lower.keys() & self.originals and not self.queues.is_slot_wise(queue):
            names = (
                (name, slots) for low, slots in lower.items() for name in self.with_copies(low)
            )
            text = ",".join(f"{name}={slots}" if slots else name for name, slots in names)
        wanted: Wanted = {
            own: self._journal.sites_value(own, self._cell) if text == sites else text
        }
        for name in self.of(queue):
            exists = name in self._cell.queues
            inherited = self._cell.inherited_value(name if exists else queue, self._host, own.key)
            wanted[QueueValue(name, self._host, SUBORDINATES)] = None if text == inherited else text
        return wanted

    def summed(self) -> list[str]:
        """Returns the name of our quota, if it has GPUs, slices and shares to add up."""
        has_limit = any(map(self._gpu_limit, self.queues.with_gpus))
        has_parts = resources.fractions(self._devices, self._config)
        return [quota_sets.QUEUE_TOTALS] if has_limit and has_parts else []

    def _gpu_limit(self, queue: str) -> float:
        """Returns how many GPUs the queue may have, or 0 if that is all of them."""
        whole = int(resources.for_allocation_type(WHOLE, self._config).value(self._devices))
        limit = self.queues.limits.get(queue, 0)
        return limit if limit < whole and self._config.complex_type == "count" else 0

    def _own_limits(self, queue: str) -> dict[str, str]:
        """Returns the queue's limits that copies would multiply, or slices and shares escape."""
        limits, is_copied = {}, queue in self.originals
        if is_copied and self.queues.names[1:]:
            limits["slots"] = self.queues.setting(queue, "slots")
        for name, value in self.queues.offered(queue).items() if is_copied else ():
            entry = self._cell.complexes[name]
            is_ours = resources.consumable(name, self._config)
            if entry.counted_per and entry.type in _AMOUNTS and not is_ours:
                limits[name] = value
        sizes = resources.fractions(self._devices, self._config)
        if (gpus := self._gpu_limit(queue)) and (is_copied or sizes):
            limits |= {self._config.complex: f"{gpus:g}", **resources.parts_within(gpus, sizes)}
        return limits

    def obstacles(self) -> Iterator[Problem]:
        """Names the subordinate lists that cannot mean the same once there are copies."""
        present = self._cell.queues_by_host[self._host]
        new = {queue for queue in self.originals if not self.of(queue).keys() & set(present)}
        for queue in self.queues.names if new else ():
            lower = self.queues.subordinates(queue)
            counts_slots = queue in new and set(lower.values()) - {"1"}
            if counts_slots or (self.queues.is_slot_wise(queue) and lower.keys() & new):
                yield Problem(
                    f"the {SUBORDINATES} of {queue} counts slots, which would be "
                    "spread over each model's queue",
                    f"write it as {next(iter(lower))}=1, or leave out {OPTION}",
                )

    def uncounted(self) -> Iterator[Problem]:
        """Names the host's other queues that give out GPUs. Their jobs count against no model."""
        for queue in self.queues.with_gpus if self.originals else ():
            if queue not in self.originals:
                yield Problem(
                    f"jobs in {queue}@{self._host} take GPUs that the models' queues do not count",
                    f"copy it too, with {OPTION}, or set {self._config.complex}=0 in its "
                    "complex_values",
                )

    def disable_like_originals(self, made: Iterable[Change], say: Callable[[str], None]) -> None:
        """Keeps a host that is closed for maintenance from getting jobs through a new queue."""
        joined = {change.setting for change in made if change.new and not change.old}
        new = [name for name in self.models if QueueMember(name, self._host) in joined]
        disabled = instances(f"*@{self._host}", "-qs", "d") if new else []
        for name in new:
            if (original := original_of(name, self.models[name]), self._host) in disabled:
                commands.output("qmod", "-d", f"{name}@{self._host}")
                say(f"Note: {name}@{self._host} is disabled, as {original} is there.")


def queue_values(
    model: str | None, devices: Sequence[Offer], config: Config, ours: Collection[str]
) -> dict[str, str]:
    """Returns what a model's queue offers. The queue that was copied has no model, and no GPU.

    A consumable that a queue does not name would be unlimited there, so each is named. Of the
    attributes, only `ours` get a value.
    """
    own = [device for device in devices if model and device.model == model]
    offered = {each.name: each.value(own) for each in resources.consumables(devices, config)}
    attributes = (
        (name, each.value(own)) for name, each in resources.ATTRIBUTES.items() if name in ours
    )
    return {**offered, **{name: value for name, value in attributes if value}}


def offered_by(queue: str, host: str, cell: Cell) -> dict[str, str]:
    return pairs(cell.queue_value(queue, host, "complex_values"))
