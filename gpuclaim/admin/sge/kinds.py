"""The installer's part for models, memory, MIG slices and shares."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from gpuclaim.admin.node_setup import NodeFacts
from gpuclaim.admin.sge import model_queues
from gpuclaim.admin.sge.cell_settings import (
    Capacity,
    ComplexEntry,
    HostValue,
    ModelQueue,
    QueueMember,
    Setting,
)
from gpuclaim.admin.sge.exec_hosts import HostNote
from gpuclaim.admin.sge.journal import Change, Journal
from gpuclaim.base.errors import RequestError
from gpuclaim.config import Config
from gpuclaim.schedulers.sge import qconf, resources
from gpuclaim.schedulers.sge.resources import Counter, Offer, Trait

# ECC takes up to an eighth of a GPU's memory.
_SIZES_DIFFER = 1.2


class Kinds:
    """What the hosts of one queue are to offer besides a number of GPUs."""

    def __init__(
        self,
        queue: str,
        nodes: Mapping[str, NodeFacts],
        config: Config,
        journal: Journal,
        queue_per_model: bool,
    ) -> None:
        self._queue, self._config, self._journal = queue, config, journal
        # A host with an earlier release tells of no devices, and its hooks heed none of this.
        self._nodes = {host: node for host, node in nodes.items() if "devices" in node}
        self._defined = qconf.complexes()
        self._traits = [trait for trait in resources.TRAITS.values() if self._is_ours(trait)]
        self._split = [host for host in self._nodes if self._gets_queues(host, queue_per_model)]

    def complexes(self) -> list[Change]:
        """Returns the changes that define the resources."""
        wanted: list[Counter | Trait] = [*self._traits] if self._nodes else []
        for host in self._nodes:
            wanted += [*self._counters(host), *map(resources.for_model, self.queues(host).values())]
        changes = []
        for name, columns in {each.name: each.columns for each in wanted}.items():
            self._check_usable(name, is_consumable="JOB" in columns)
            old = " ".join(self._defined[name]) if name in self._defined else None
            changes.append(Change(ComplexEntry(name), old, old or f"{name} {name} {columns}"))
        return changes

    def queues(self, host: str) -> dict[str, str]:
        """Returns the model of each queue that the host is to have besides the one named."""
        return model_queues.names(self._queue, self._devices(host)) if host in self._split else {}

    @property
    def split_hosts(self) -> list[str]:
        """The hosts that are to have a queue for each model."""
        return self._split

    def notes(self, host: str) -> list[Change]:
        """Returns the changes that tell the host's hooks of its resources. They must come first."""
        if host not in self._nodes:
            return []
        old = self._nodes[host]["notes"]
        ours: list[Counter | Trait] = [*self._traits, *self._counters(host)]
        wanted = {"resources": " ".join(each.name for each in ours)}
        if queues := self.queues(host):
            wanted["queues"] = " ".join(f"{name}={model}" for name, model in queues.items())
        return [
            Change(HostNote(host, k), old[k] or None, text or None) for k, text in wanted.items()
        ]

    def queue_settings(self, host: str) -> list[tuple[Setting, str]]:
        if host not in self._split:
            return []
        return model_queues.wanted(self._queue, host, self._devices(host), self._config)

    def offers(self, host: str) -> list[tuple[Setting, str | None]]:
        """Returns the settings that draw jobs to the host, and unsets those that no longer hold."""
        if host not in self._nodes:
            return []
        devices, wanted = self._devices(host), dict[str, tuple[Setting, str | None]]()
        # On a host that has a queue for each model, the queues say what their GPUs are like.
        traits = [] if host in self._split or self._has_other_split(host) else self._traits
        settings: list[tuple[Setting, str | None]] = [
            *((HostValue(trait.name, host), trait.value(devices)) for trait in traits),
            *((Capacity(each.name, host), each.value(devices)) for each in self._counters(host)),
            *(model_queues.members(self._queue, host, devices) if host in self._split else []),
        ]
        for setting in self._journal.settings(self._queue, host):
            if self._is_offer(setting):
                wanted[str(setting)] = setting, None
        wanted.update((str(setting), (setting, value)) for setting, value in settings)
        return list(wanted.values())

    def follow_up(self, change: Change, say: Callable[[str], None]) -> None:
        """Keeps a host that is closed for maintenance from getting jobs through a new queue."""
        member = change.setting
        if not (isinstance(member, QueueMember) and change.new):
            return
        if model_queues.disable_like_original(self._queue, member):
            say(f"Note: {member.queue}@{member.host} is disabled, as {self._queue} is there.")

    def explain(self) -> Iterator[str]:
        """Yields lines on what is not offered, and what the queues cost."""
        for name in resources.TRAITS.keys() - {trait.name for trait in self._traits}:
            yield f"Note: the complex {name} is the site's own, so its values are left to you."
        for host in filter(self._is_mixed, self._nodes):
            if host not in self._split and not self._has_other_split(host):
                yield f"Note: {host} offers no model, since it has several. See --queue-per-model."
        for host in self._nodes:
            for remark in remarks(self._devices(host)):
                yield f"Note: {host} {remark}."
        for host in self._split:
            yield f"Note: {host} has a queue for each model: {', '.join(self.queues(host))}."
        if self._split:
            yield model_queues.COST.format(queue=self._queue)
        for host in self._nodes:
            if ours := [*self.queues(host)] or self._has_other_split(host):
                counted = [*ours, *([self._queue] if host in self._split else [])]
                for queue in model_queues.uncounted(host, counted, self._config):
                    yield f"Warning: {uncounted_queue(queue, host, self._config)}."

    def _devices(self, host: str) -> list[Offer]:
        return [Offer(*device) for device in self._nodes[host]["devices"]]

    def _counters(self, host: str) -> list[Counter]:
        """Returns the consumables for slices and shares. A resource map has its own ways."""
        counted = self._config.complex_type == "count"
        return resources.consumables(self._devices(host), self._config)[1:] if counted else []

    def _is_ours(self, trait: Trait) -> bool:
        is_taken = any(trait.name in (e.name, e.shortcut) for e in self._defined.values())
        return not is_taken or self._journal.has(ComplexEntry(trait.name))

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

    def _is_offer(self, setting: Setting) -> bool:
        if type(setting) is Capacity and setting.name != self._config.complex:
            return bool(resources.consumable(setting.name, self._config))
        return isinstance(setting, HostValue | QueueMember)

    def _is_mixed(self, host: str) -> bool:
        return len({device.model for device in self._devices(host)} - {None}) > 1

    def _has_other_split(self, host: str) -> list[str]:
        """Returns the host's queues for each model, if they are copies of another queue."""
        if HostNote(host, "queues") in self._journal.settings(self._queue, host):
            return []
        return [word.partition("=")[0] for word in self._nodes[host]["notes"]["queues"].split()]

    def _gets_queues(self, host: str, is_asked: bool) -> bool:
        """Whether the host is to have a queue for each model. One that has them keeps them."""
        if HostNote(host, "queues") in self._journal.settings(self._queue, host):
            return True
        if not is_asked or not self._is_mixed(host):
            return False
        if self._config.complex_type != "count":
            raise RequestError("--queue-per-model: with an RSMAP, Grid Engine chooses the GPUs")
        if theirs := resources.TRAITS.keys() - {trait.name for trait in self._traits}:
            raise RequestError(
                f"--queue-per-model: the site has its own {' and '.join(sorted(theirs))}; "
                "rename or remove that with `qconf -mc`"
            )
        if others := self._has_other_split(host):
            raise RequestError(
                f"--queue-per-model: {host} has {' and '.join(others)} already, "
                "and a second set of queues would count each GPU twice"
            )
        for name in model_queues.names(self._queue, self._devices(host)):
            if name in qconf.lines("-sql") and not self._journal.has(ModelQueue(name, self._queue)):
                raise RequestError(f"--queue-per-model: the site has a queue {name} of its own")
        return True


def remarks(devices: Sequence[Offer]) -> Iterator[str]:
    """Says in which ways a host offers less than it has, and what would help."""
    known = resources.identified(devices)
    if len(known) < len(devices):
        yield "has a GPU whose model cannot be read; run the install again once it works"
    for model in sorted({device.model or "" for device in known}):
        sizes = resources.whole_sizes(device for device in known if device.model == model)
        if sizes and max(sizes) > _SIZES_DIFFER * min(sizes):
            yield (
                f"has {model} in several sizes, and offers the smallest; "
                "give each a name of its own in model_names"
            )


def uncounted_queue(queue: str, host: str, config: Config) -> str:
    return (
        f"jobs in {queue}@{host} take GPUs that the models' queues do not count; "
        f"set {config.complex}=0 in its complex_values"
    )
