"""The installer's part for models, memory, capabilities, MIG slices and shares.

A host with several models may get a queue for each. Only so does Grid Engine count them exactly.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence

from gpuclaim.admin.node_setup import NodeFacts
from gpuclaim.admin.sge.cell_state import Cell
from gpuclaim.admin.sge.journal import Change, Journal
from gpuclaim.admin.sge.settings import (
    Capacity,
    ComplexEntry,
    HostNote,
    HostValue,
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
from gpuclaim.schedulers.sge.host_resources import HostResources
from gpuclaim.schedulers.sge.qconf import pairs, pairs_text
from gpuclaim.schedulers.sge.queues import instances
from gpuclaim.schedulers.sge.resources import Consumable, HostAttribute, Offer

Wanted = dict[Setting, str | None]
# ECC takes up to an eighth of a GPU's memory.
_SIZES_DIFFER = 1.2
_COST = (
    "A job then gets GPUs of one model, so none can have all of that host's. Only a parallel job "
    "that counts GPUs per slot can span the queues. Jobs that name their queue need -q '{queue}*' "
    "to get GPUs there, and so does `qmod -d`. Quotas that name it do not cover the new queues."
)


class Kinds:
    """What the hosts are to offer besides a number of GPUs."""

    def __init__(
        self,
        nodes: Mapping[str, NodeFacts],
        cell: Cell,
        config: Config,
        journal: Journal,
        wanted_queues: Sequence[str],
        queue_per_model: bool,
    ) -> None:
        self._nodes, self._cell, self._config, self._journal = nodes, cell, config, journal
        self._defined = cell.complexes
        self._attributes = [
            each
            for each in resources.ATTRIBUTES.values()
            if not is_sites_own(each.name, cell, journal)
        ]
        self._originals = {
            host: queue
            for host in nodes
            if (queue := self._queue_to_copy(host, wanted_queues, queue_per_model))
        }
        """For each host that is to have a queue for each model, the queue that those copy."""
        self._earlier: dict[str, list[Setting]] = {}
        """By host, the values that earlier installs have set."""
        for setting in journal.entries:
            if isinstance(setting, Capacity | QueueMember) and self._describes_gpus(setting):
                self._earlier.setdefault(setting.host, []).append(setting)

    def complexes(self) -> list[Change]:
        """Returns the changes that define the resources."""
        wanted: list[Consumable | HostAttribute] = [*self._attributes] if self._nodes else []
        for host in self._nodes:
            wanted += [
                *self._consumables(host),
                *map(resources.for_model, self._queues(host).values()),
            ]
        changes = []
        for name, columns in {each.name: each.columns for each in wanted}.items():
            self._check_usable(name, is_consumable="JOB" in columns)
            old = " ".join(self._defined[name]) if name in self._defined else None
            changes.append(Change(ComplexEntry(name), old, old or f"{name} {name} {columns}"))
        return changes

    def installed(self, host: str) -> list[Change]:
        """Returns the changes that tell the host's hooks of its resources. They must come first."""
        ours: list[Consumable | HostAttribute] = [*self._attributes, *self._consumables(host)]
        wanted = {HostNote(host, "resources"): " ".join(each.name for each in ours)}
        if queues := self._queues(host):
            wanted[HostNote(host, "queues")] = " ".join(map("=".join, queues.items()))
        return [Change(note, note.read(self._cell), text or None) for note, text in wanted.items()]

    def queue_settings(self, host: str) -> Wanted:
        """Returns the settings that move the host's GPUs from a queue to a copy for each model."""
        if not (original := self._originals.get(host)):
            return {}
        cell, config, devices = self._cell, self._config, self._nodes[host].devices
        queues, ours = self._queues(host), [each.name for each in self._attributes]
        sites_own = {
            name: value
            for name, value in offered_by(original, host, cell).items()
            if name not in ours and not resources.consumable(name, config)
        }
        # Each copy would otherwise add as many slots as the original has.
        others = (queue for queue in cell.queues_by_host[host] if queue not in queues)
        slots = sum(int(cell.queue_value(queue, host, "slots")) for queue in others)
        no_gpus = pairs_text(sites_own, queue_values(None, devices, config, ours))
        wanted: Wanted = {
            Capacity("slots", host): Capacity("slots", host).read(cell) or str(slots),
            QueueValue(original, host, "complex_values"): no_gpus,
        }
        thresholds = pairs(cell.queue_value(original, host, "load_thresholds"))
        first = int(cell.queue_value(original, host, "seq_no")) + 1
        for rank, (name, model) in enumerate(queues.items(), start=first):
            # The site's own resources that are tied to other models are 0 there.
            tied = (
                n for n, fit in config.model_resources.items() if not models.matches(fit, model)
            )
            zeros = {each: "0" for each in tied if each in self._defined}
            wanted[ModelQueue(name, original)] = "present"
            wanted[QueueValue(name, host, "complex_values")] = pairs_text(
                sites_own, zeros, queue_values(model, devices, config, ours)
            )
            wanted[QueueValue(name, host, "load_thresholds")] = pairs_text(
                thresholds, {resources.for_model(model).name: "0"}
            )
            wanted[QueueValue(name, host, "seq_no")] = str(rank)
        return wanted

    def capacities(self, host: str) -> Wanted:
        """Returns the settings that draw jobs to the host, and unsets those that no longer hold."""
        devices = self._nodes[host].devices
        wanted: Wanted = dict.fromkeys(self._earlier.get(host, ()))
        # On a host that has a queue for each model, the queues say what their GPUs are like.
        for each in [] if host in self._originals else self._attributes:
            wanted[HostValue(each.name, host)] = each.value(devices)
        wanted.update({Capacity(c.name, host): c.value(devices) for c in self._consumables(host)})
        wanted.update({QueueMember(queue, host): "yes" for queue in self._queues(host)})
        return wanted

    def disable_like_originals(self, made: Iterable[Change], say: Callable[[str], None]) -> None:
        """Keeps a host that is closed for maintenance from getting jobs through a new queue."""
        new = [
            c.setting for c in made if isinstance(c.setting, QueueMember) and c.new and not c.old
        ]
        disabled = instances("*", "-qs", "d") if new else []
        for member in new:
            if (original := self._originals[member.host], member.host) in disabled:
                commands.output("qmod", "-d", f"{member.queue}@{member.host}")
                say(f"Note: {member.queue}@{member.host} is disabled, as {original} is there.")

    def explain(self) -> Iterator[str]:
        """Yields lines on what is not offered, and what the queues cost."""
        for name in sorted(resources.ATTRIBUTES.keys() - {each.name for each in self._attributes}):
            yield f"Note: the complex {name} is the site's own, so its values are left to you."
        for host, node in self._nodes.items():
            yield from (f"Note: {host} {remark}." for remark in remarks(node.devices))
            if queues := self._queues(host):
                yield f"Note: {host} has a queue for each model: {', '.join(queues)}."
                counted = [*queues, self._originals[host]]
                problems = uncounted_queues(host, counted, self._cell, self._config)
                yield from (f"Warning: {problem}." for problem in problems)
            elif self._is_mixed(host):
                yield f"Note: {host} offers no model, since it has several. See --queue-per-model."
        yield from (_COST.format(queue=queue) for queue in dict.fromkeys(self._originals.values()))

    def _queues(self, host: str) -> dict[str, str]:
        """Returns the model of each copy that the host is to have."""
        original = self._originals.get(host)
        return _copies(original, self._nodes[host].devices) if original else {}

    def _consumables(self, host: str) -> list[Consumable]:
        """Returns the consumables for slices and shares. A resource map has its own ways."""
        counted = self._config.complex_type == "count"
        return resources.consumables(self._nodes[host].devices, self._config)[1:] if counted else []

    def _check_usable(self, name: str, is_consumable: bool) -> None:
        """Raises RequestError if the site has this name for something that will not do."""
        for entry in self._defined.values():
            if name == entry.shortcut != entry.name:
                fault = f"{name} is the shortcut of {entry.name}"
            elif name == entry.name and entry.type == "RSMAP":
                fault = f"the complex {name} is an RSMAP, which gpuclaim never overwrites"
            elif name == entry.name and is_consumable and not entry.counted_per:
                fault = f"the complex {name} exists but is not consumable"
            else:
                continue
            raise RequestError(f"{fault}; see `qconf -mc`")

    def _describes_gpus(self, setting: Setting) -> bool:
        if type(setting) is Capacity:
            is_part = setting.name != self._config.complex
            return is_part and bool(resources.consumable(setting.name, self._config))
        return True

    def _is_mixed(self, host: str) -> bool:
        return len({device.model for device in self._nodes[host].devices} - {None}) > 1

    def _queue_to_copy(self, host: str, wanted: Sequence[str], is_asked: bool) -> str | None:
        """Returns the queue that gets a copy for each model. A host that has copies keeps them."""
        noted = self._journal.our_value(HostNote(host, "queues"))
        installed = HostResources(queues=noted) if noted else self._nodes[host].installed
        if copies := installed.queue_models:
            original = original_of(*next(iter(copies.items())))
            if is_asked and wanted and original not in wanted:
                raise RequestError(
                    f"--queue-per-model: {host} has {' and '.join(copies)} already, "
                    "and a second set of queues would count each GPU twice"
                )
            return original
        here = [queue for queue in self._cell.queues_by_host[host] if queue in wanted or not wanted]
        if not (is_asked and here and self._is_mixed(host)):
            return None
        if len(here) > 1:
            raise RequestError(
                f"--queue-per-model: {host} is in {' and '.join(here)}, and a set of copies for "
                "each would count its GPUs twice; pick one with --queue"
            )
        if self._config.complex_type != "count":
            raise RequestError("--queue-per-model: with an RSMAP, Grid Engine chooses the GPUs")
        if resources.MODEL not in self._attributes:
            raise RequestError(
                f"--queue-per-model: the site has its own {resources.MODEL.name}; "
                "rename or remove that with `qconf -mc`"
            )
        for name in _copies(here[0], self._nodes[host].devices):
            if name in self._cell.queues and ModelQueue(name, here[0]) not in self._journal.entries:
                raise RequestError(f"--queue-per-model: the site has a queue {name} of its own")
        return here[0]


def is_sites_own(name: str, cell: Cell, journal: Journal) -> bool:
    """Whether the cell has a complex of this name or shortcut that no install has made."""
    return bool(cell.find_complex(name)) and ComplexEntry(name) not in journal.entries


def _copies(queue: str, devices: Sequence[Offer]) -> dict[str, str]:
    """Returns the model of each copy of the queue. The one with the least memory comes first."""
    by_size = sorted(devices, key=lambda device: (device.allocation_type != WHOLE, device.mib or 0))
    return {f"{queue}.{device.model}": device.model for device in by_size if device.model}


def original_of(copy: str, model: str) -> str:
    return copy.removesuffix(f".{model}")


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


def remarks(devices: Sequence[Offer]) -> Iterator[Problem]:
    """Says in which ways a host offers less than it has, and what would help."""
    known = resources.identified(devices)
    if len(known) < len(devices):
        yield Problem("has a GPU whose model cannot be read", "run the install again once it works")
    if not all(device.capability for device in known):
        yield Problem(
            "has a GPU whose compute capability is unknown, so no job can ask for that",
            "update the driver, and run the install again",
        )
    for model in sorted({device.model or "" for device in known}):
        sizes = resources.whole_sizes(device for device in known if device.model == model)
        if sizes and max(sizes) > _SIZES_DIFFER * min(sizes):
            yield Problem(
                f"has {model} in several sizes, and offers the smallest",
                "give each a name of its own in model_names",
            )


def uncounted_queues(
    host: str, ours: Sequence[str], cell: Cell, config: Config
) -> Iterator[Problem]:
    """Names the host's other queues that give out GPUs. Their jobs count against no model."""
    for queue in cell.queues_by_host[host]:
        if queue not in ours and offered_by(queue, host, cell).get(config.complex) != "0":
            yield Problem(
                f"jobs in {queue}@{host} take GPUs that the models' queues do not count",
                f"set {config.complex}=0 in its complex_values",
            )
