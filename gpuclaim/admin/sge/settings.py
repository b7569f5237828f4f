"""The single settings that an install changes, in the cell and on its hosts.

The install journal stores each class's name and its fields in order, so neither may change.
"""

import copy
import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from gpuclaim import config
from gpuclaim.admin import login_setup, node_setup, pam
from gpuclaim.admin.sge import quota_sets
from gpuclaim.admin.sge.cell_state import ALL_HOSTS, SUBORDINATES, Cell
from gpuclaim.admin.sge.quota_sets import QuotaSet, Rule
from gpuclaim.base.paths import RUNTIME_FOLDER, SCRIPTS_FOLDER
from gpuclaim.schedulers.sge.qconf import pairs, pairs_text


class Setting(ABC):
    """One setting. Its value is text, or None if it is not set."""

    @abstractmethod
    def read(self, cell: Cell) -> str | None: ...

    @abstractmethod
    def write(self, cell: Cell, value: str | None) -> None:
        """Changes the cell in memory."""

    def without_ours(self, cell: Cell, ours: str | None, before: str | None) -> str | None:
        """Returns the value less gpuclaim's part, now that someone has edited what we wrote."""
        return self.read(cell)


def host_of(setting: Setting) -> str | None:
    """Returns None for a setting of the whole cell's."""
    return getattr(setting, "host", None)


def other_sensors(sensors: str | None) -> list[str]:
    """Returns the paths in a load_sensor setting that are not gpuclaim's."""
    paths = (sensors or "").replace(",", " ").split()
    return [path for path in paths if not path.endswith("/gpuclaim-sensor")]


def _put(table: dict[str, str], key: str, value: str | None) -> None:
    if value is None:
        table.pop(key, None)
    else:
        table[key] = value


@dataclass(frozen=True)
class ComplexEntry(Setting):
    """A row of the cell's table of resources."""

    name: str

    def __str__(self) -> str:
        return f"complex {self.name}"

    def read(self, cell: Cell) -> str | None:
        return " ".join(entry) if (entry := cell.complexes.get(self.name)) else None

    def write(self, cell: Cell, value: str | None) -> None:
        _put(cell.complex_rows, self.name, value)


@dataclass(frozen=True)
class Capacity(Setting):
    """How much of a consumable a host offers."""

    name: str
    host: str

    def __str__(self) -> str:
        return f"{self.host}: capacity of {self.name}"

    def read(self, cell: Cell) -> str | None:
        return cell.host_values.get(self.host, {}).get(self.name)

    def write(self, cell: Cell, value: str | None) -> None:
        _put(cell.host_values[self.host], self.name, value)


class HostValue(Capacity):
    """A host's value for a resource that is not consumable."""

    def __str__(self) -> str:
        return f"{self.host}: {self.name}"


@dataclass(frozen=True)
class SubmitHost(Setting):
    """Whether a host may submit jobs, and so run qstat."""

    host: str

    def __str__(self) -> str:
        return f"{self.host}: submit host"

    def read(self, cell: Cell) -> str | None:
        return cell.submit_hosts.get(self.host)

    def write(self, cell: Cell, value: str | None) -> None:
        _put(cell.submit_hosts, self.host, value)


@dataclass(frozen=True)
class ConfigurationLine(Setting):
    """A line of a host's own configuration, which `qconf -sconf HOST` shows."""

    host: str
    key: ClassVar[str]

    def __str__(self) -> str:
        return f"{self.host}: {self.key}"

    def read(self, cell: Cell) -> str | None:
        return cell.configurations.get(self.host, {}).get(self.key)

    def write(self, cell: Cell, value: str | None) -> None:
        _put(cell.configurations.setdefault(self.host, {}), self.key, value)
        if not cell.configurations[self.host]:
            del cell.configurations[self.host]


class ShepherdCommand(ConfigurationLine):
    key = "shepherd_cmd"


class LoadSensors(ConfigurationLine):
    key = "load_sensor"

    def without_ours(self, cell: Cell, ours: str | None, before: str | None) -> str | None:
        others = other_sensors(self.read(cell))
        is_global = not before and others == other_sensors(cell.configured("global", self.key))
        return None if is_global else ",".join(others) or None


@dataclass(frozen=True)
class QueueValue(Setting):
    """One of a queue's settings, for one host alone."""

    queue: str
    host: str
    key: str

    def __str__(self) -> str:
        return f"{self.queue}@{self.host}: {self.key}"

    def read(self, cell: Cell) -> str | None:
        return cell.queues.get(self.queue, {}).get(self.key, {}).get(self.host)

    def write(self, cell: Cell, value: str | None) -> None:
        _put(cell.queues[self.queue][self.key], self.host, value)

    def without_ours(self, cell: Cell, ours: str | None, before: str | None) -> str | None:
        if not (now := self.read(cell)) or self.key not in ("complex_values", SUBORDINATES):
            return now
        if self.key == SUBORDINATES:
            sites = (before or cell.inherited_value(self.queue, self.host, self.key)).split(",")
            added = set((ours or "").split(",")).difference(sites)
            return ",".join(entry for entry in now.split(",") if entry not in added) or "NONE"
        earlier = pairs(before or cell.queues[self.queue][self.key][ALL_HOSTS])
        written = pairs(ours)
        kept = {
            name: earlier.get(name, "") if written.get(name) == value else value
            for name, value in pairs(now).items()
        }
        return pairs_text({name: value for name, value in kept.items() if value}) or "NONE"


class QueueHook(QueueValue):
    """A queue's prolog or epilog that runs ours. It is only ever removed."""


@dataclass(frozen=True)
class ModelQueue(Setting):
    """A queue for one model. It starts as a copy of the `original`, with no hosts."""

    queue: str
    original: str

    def __str__(self) -> str:
        return f"queue {self.queue}"

    def read(self, cell: Cell) -> str | None:
        return "present" if self.queue in cell.queues else None

    def write(self, cell: Cell, value: str | None) -> None:
        if value:
            own = {"qname": {ALL_HOSTS: self.queue}, "hostlist": {ALL_HOSTS: "NONE"}}
            cell.queues[self.queue] = {**copy.deepcopy(cell.queues[self.original]), **own}
        else:
            del cell.queues[self.queue]


@dataclass(frozen=True)
class QueueMember(Setting):
    """Whether a host is in the list of a model's queue."""

    queue: str
    host: str

    def __str__(self) -> str:
        return f"{self.host}: in {self.queue}"

    def read(self, cell: Cell) -> str | None:
        return "yes" if self.queue in cell.queues and self.host in self._members(cell) else None

    def write(self, cell: Cell, value: str | None) -> None:
        others = [host for host in self._members(cell) if host not in (self.host, "NONE")]
        members = [*others, self.host] if value else others
        cell.queues[self.queue]["hostlist"][ALL_HOSTS] = " ".join(members) or "NONE"

    def _members(self, cell: Cell) -> list[str]:
        return cell.queues[self.queue]["hostlist"][ALL_HOSTS].replace(",", " ").split()


@dataclass(frozen=True)
class HostRules(Setting):
    """A host's rules in one of the installer's own quota sets. Hosts share the rules that agree."""

    quota: str
    host: str

    def __str__(self) -> str:
        return f"{self.host}: rules in the quota {self.quota}"

    def read(self, cell: Cell) -> str | None:
        own = (text for text, hosts in self._hosts_by_rule(cell).items() if self.host in hosts)
        return "; ".join(sorted(own)) or None

    def write(self, cell: Cell, value: str | None) -> None:
        by_rule = {text: hosts - {self.host} for text, hosts in self._hosts_by_rule(cell).items()}
        for rule in quota_sets.from_text(value):
            by_rule.setdefault(str(rule), set()).add(self.host)
        rules = [
            Rule.parse(text).with_names("hosts", sorted(hosts), for_each=True)
            for text, hosts in by_rule.items()
            if hosts
        ]
        cell.quotas[self.quota] = QuotaSet(f'"{quota_sets.OURS[self.quota]}"', "TRUE", rules)
        if not rules:
            del cell.quotas[self.quota]

    def _hosts_by_rule(self, cell: Cell) -> dict[str, set[str]]:
        by_rule = {}
        for rule in cell.quotas[self.quota].rules if self.quota in cell.quotas else ():
            others = {key: names for key, names in rule.filters.items() if key != "hosts"}
            by_rule[str(rule._replace(filters=others))] = set(rule.names("hosts"))
        return by_rule


@dataclass(frozen=True)
class SiteQuota(Setting):
    """The rules of one of the site's quota sets."""

    name: str
    ADDED: ClassVar[str] = "gpuclaim_"
    """Begins the name of a rule that the installer has put in."""

    def __str__(self) -> str:
        return f"quota {self.name}"

    def read(self, cell: Cell) -> str | None:
        return (
            quota_sets.as_text(cell.quotas[self.name].rules) if self.name in cell.quotas else None
        )

    def write(self, cell: Cell, value: str | None) -> None:
        cell.quotas[self.name] = cell.quotas[self.name]._replace(rules=quota_sets.from_text(value))

    def without_ours(self, cell: Cell, ours: str | None, before: str | None) -> str | None:
        extended = (rule for rule in quota_sets.from_text(ours) if not self.is_added(rule))
        added: dict[tuple[str, ...], set[str]] = {}
        for new, old in zip(extended, quota_sets.from_text(before), strict=False):
            added.setdefault(new.subjects, set()).update(new.words - old.words)
        kept = []
        for rule in (r for r in quota_sets.from_text(self.read(cell)) if not self.is_added(r)):
            # A rule for others than before may have been any of them.
            words = added.get(rule.subjects, set().union(*added.values()))
            limits = {name: n for name, n in rule.limits.items() if f"{name}={n}" not in words}
            if queues := [name for name in rule.names("queues") if name not in words]:
                rule = rule.with_names("queues", queues, rule.is_for_each("queues"))
            kept.append(rule._replace(limits=limits or rule.limits))
        return quota_sets.as_text(kept)

    @classmethod
    def is_added(cls, rule: Rule) -> bool:
        return rule.filters.get("name", "").startswith(cls.ADDED)


@dataclass(frozen=True)
class NodeSetting(Setting):
    """A setting that lies in a host's own files."""

    host: str


class NodeFiles(NodeSetting):
    """The files that `gpuclaim install node` writes."""

    def __str__(self) -> str:
        return f"{self.host}: {SCRIPTS_FOLDER}, {', '.join(node_setup.FILES)} and {RUNTIME_FOLDER}"

    def read(self, cell: Cell) -> str | None:
        """Outdated files count too, since the uninstall has to remove them."""
        return "present"

    def write(self, cell: Cell, value: str | None) -> None:
        cell.node_changes[self.host].files = bool(value)


class LoginHook(NodeSetting):
    """The line in sshd's PAM file, and the drop-in for users' own systemd."""

    def __str__(self) -> str:
        return (
            f"{self.host}: the login hook, in {pam.PATH} and under systemd in {login_setup.DROP_IN}"
        )

    def read(self, cell: Cell) -> str | None:
        return cell.nodes[self.host].logins and "present"

    def write(self, cell: Cell, value: str | None) -> None:
        cell.node_changes[self.host].logins = bool(value)


class NextShepherd(NodeSetting):
    """The file that tells the shepherd hook which program to hand over to."""

    def __str__(self) -> str:
        return f"{self.host}: what the shepherd hook runs next"

    def read(self, cell: Cell) -> str | None:
        return cell.nodes[self.host].next_shepherd

    def write(self, cell: Cell, value: str | None) -> None:
        cell.node_changes[self.host].next_shepherd = value or ""


@dataclass(frozen=True)
class HostNote(NodeSetting):
    """One field of the file that tells a host's hooks and sensor what it offers."""

    field: str

    def __str__(self) -> str:
        if self.field == "requeuer":
            return f"{self.host}: who requeues the jobs of subordinate queues"
        return f"{self.host}: the hooks' list of its {self.field}"

    def read(self, cell: Cell) -> str | None:
        return getattr(cell.nodes[self.host].installed, self.field) or None

    def write(self, cell: Cell, value: str | None) -> None:
        cell.node_changes[self.host].installed[self.field] = value or ""


@dataclass(frozen=True)
class ConfigKey(NodeSetting):
    """One key of a host's configuration file. Its value is written as in TOML."""

    key: str

    def __str__(self) -> str:
        return f"{self.host}: {self.key} in {config.PATH}"

    def read(self, cell: Cell) -> str | None:
        stated = cell.nodes[self.host].settings
        return json.dumps(stated[self.key]) if self.key in stated else None

    def write(self, cell: Cell, value: str | None) -> None:
        cell.node_changes[self.host].settings[self.key] = value


KINDS: list[type[Setting]] = [
    *(ComplexEntry, Capacity, HostValue, SubmitHost, LoadSensors, ShepherdCommand),
    *(QueueValue, QueueHook, ModelQueue, QueueMember, NodeFiles, NextShepherd, HostNote, ConfigKey),
    *(LoginHook, HostRules, SiteQuota),
]
