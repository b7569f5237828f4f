"""The installer's part for what hosts offer: GPUs, slices and shares, and what those are like."""

from collections.abc import Iterator, Mapping, Sequence

from gpuclaim.admin.node_setup import NodeFacts
from gpuclaim.admin.sge import model_queues
from gpuclaim.admin.sge.cell_state import Cell
from gpuclaim.admin.sge.counting import PREEMPT, Counting
from gpuclaim.admin.sge.journal import Change, Journal
from gpuclaim.admin.sge.model_queues import ModelQueues, Wanted
from gpuclaim.admin.sge.settings import (
    Capacity,
    ComplexEntry,
    HostNote,
    HostValue,
    QueueMember,
    Setting,
)
from gpuclaim.base.errors import Problem, RequestError
from gpuclaim.base.text import comma_list
from gpuclaim.config import Config
from gpuclaim.schedulers.sge import published, resources
from gpuclaim.schedulers.sge.resources import Consumable, HostAttribute, Offer

# ECC takes up to an eighth of a GPU's memory.
_SIZES_DIFFER = 1.2


class OfferPlan:
    """What the hosts are to offer, and how that is counted."""

    def __init__(
        self,
        nodes: Mapping[str, NodeFacts],
        cell: Cell,
        config: Config,
        journal: Journal,
        queues_to_copy: Sequence[str] | None,
        preempt: bool | None,
    ) -> None:
        """`queues_to_copy` is empty for all of them, and None if no new copies are wanted."""
        self._nodes, self._cell, self._config = nodes, cell, config
        self._defined = cell.complexes
        self._attributes = [
            each
            for each in resources.ATTRIBUTES.values()
            if not is_sites_own(each.name, cell, journal)
        ]
        has_sensor = config.complex_type == "count"
        self._publishes = has_sensor and not is_sites_own(published.NAME, cell, journal)
        self.copies: dict[str, ModelQueues] = {}
        self._counting: dict[str, Counting] = {}
        for host, node in nodes.items():
            self.copies[host] = copies = ModelQueues(host, node.devices, cell, config, journal)
            if queues_to_copy is not None:
                copies.add(queues_to_copy, resources.MODEL in self._attributes)
            self._counting[host] = Counting(node.devices, copies, cell, config, journal, preempt)
        if preempt and config.complex_type != "count":
            raise RequestError(f"{PREEMPT}: with an RSMAP, Grid Engine gives no GPU to two jobs")
        if preempt and not any(each.preemption for each in self._counting.values()):
            raise RequestError(
                f"{PREEMPT}: no GPU queue on these hosts is subordinate to another",
                "make one so with `qconf -mattr queue subordinate_list LOW.q=1 HIGH.q`",
            )
        self._earlier: dict[str, list[Setting]] = {}
        """By host, the values that earlier installs have set."""
        for setting in journal.entries:
            if isinstance(setting, Capacity | QueueMember) and self._describes_gpus(setting):
                self._earlier.setdefault(setting.host, []).append(setting)

    def complexes(self) -> list[Change]:
        """Returns the changes that define the resources."""
        wanted: list[Consumable | HostAttribute] = [*self._attributes] if self._nodes else []
        for host in self._nodes:
            limits = [Consumable(pool.load_value) for pool in self._counting[host].pools]
            closing = map(resources.for_model, self.copies[host].models.values())
            wanted += [*self._consumables(host), *(limits or closing)]
        changes = []
        status = {published.NAME: published.COLUMNS} if self._publishes and self._nodes else {}
        for name, columns in ({each.name: each.columns for each in wanted} | status).items():
            self._check_usable(name, is_consumable="JOB" in columns)
            old = " ".join(self._defined[name]) if name in self._defined else None
            changes.append(Change(ComplexEntry(name), old, old or f"{name} {name} {columns}"))
        return changes

    def notes(self, host: str) -> Wanted:
        """Returns what tells the host's hooks of its resources. It must come first."""
        ours: list[Consumable | HostAttribute] = [*self._attributes, *self._consumables(host)]
        names = [*(each.name for each in ours), *([published.NAME] if self._publishes else [])]
        wanted: Wanted = {HostNote(host, "resources"): " ".join(names) or None}
        if queues := self.copies[host].models:
            wanted[HostNote(host, "queues")] = " ".join(map("=".join, queues.items()))
        return {**wanted, **self._counting[host].notes()}

    def queue_settings(self, host: str) -> Wanted:
        ours = [each.name for each in self._attributes]
        return self.copies[host].settings(ours, bool(self._counting[host].pools))

    def policies(self, host: str) -> Wanted:
        """Returns the limits that must be in place before jobs come."""
        return {**self.copies[host].policies(), **self._counting[host].rules()}

    def capacities(self, host: str) -> Wanted:
        """Returns the settings that draw jobs to the host, and unsets those that no longer hold."""
        devices, copies, kept = self._nodes[host].devices, self.copies[host], self.policies(host)
        wanted: Wanted = {each: None for each in self._earlier.get(host, ()) if each not in kept}
        wanted.update(self._counting[host].capacities())
        # On a host that has a queue for each model, the queues say what their GPUs are like.
        for each in [] if copies.originals else self._attributes:
            wanted[HostValue(each.name, host)] = each.value(devices)
        wanted.update({QueueMember(queue, host): "yes" for queue in copies.models})
        return wanted

    def obstacles(self) -> Iterator[str]:
        """Yields a sentence for each policy of the site's that cannot be kept."""
        return _by_host(
            {h: [*self._counting[h].obstacles(), *self.copies[h].obstacles()] for h in self._nodes}
        )

    def explain(self) -> Iterator[str]:
        """Yields lines on what is not offered, on preemption, and on what the queues cost."""
        for name in sorted(resources.ATTRIBUTES.keys() - {each.name for each in self._attributes}):
            yield f"Note: the complex {name} is the site's own, so its values are left to you."
        for host, node in self._nodes.items():
            yield from (f"Note: {host} {remark}." for remark in remarks(node.devices))
            if queues := (copies := self.copies[host]).models:
                yield f"Note: {host} has a queue for each model: {', '.join(queues)}."
                yield from (f"Warning: {problem}." for problem in copies.uncounted())
            elif copies.is_mixed:
                yield (
                    f"Note: {host} offers no model, since it has several, and only its least "
                    "memory and capability. See --queue-per-model."
                )
        about = {host: [each.about_preemption()] for host, each in self._counting.items()}
        yield from (f"Note: {line}" for line in _by_host(about))
        originals = (queue for copies in self.copies.values() for queue in copies.originals)
        yield from (model_queues.COST.format(queue=queue) for queue in sorted(set(originals))[:1])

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


def _by_host(problems: Mapping[str, Sequence[Problem | None]]) -> Iterator[str]:
    """Yields a sentence for each different one, with the hosts on which it holds."""
    hosts: dict[Problem, list[str]] = {}
    for host, found in problems.items():
        for problem in filter(None, found):
            hosts.setdefault(problem, []).append(host)
    return (f"on {comma_list(names)}, {problem}." for problem, names in hosts.items())


def is_sites_own(name: str, cell: Cell, journal: Journal) -> bool:
    """Whether the cell has a complex of this name or shortcut that no install has made."""
    return bool(cell.find_complex(name)) and ComplexEntry(name) not in journal.entries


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
