"""A cell's configuration in memory. It is read once, edited freely, and written back at once.

So the installer plans without asking qmaster again, and a dry run differs from a real one only in
that it writes nothing back.
"""

import copy
import re
from collections import defaultdict
from collections.abc import Iterator
from functools import cached_property
from typing import Any, TypeVar

from gpuclaim.admin.node_setup import NodeChanges, NodeFacts
from gpuclaim.admin.sge import exec_hosts, quota_sets
from gpuclaim.admin.sge.quota_sets import QuotaSet
from gpuclaim.base import commands
from gpuclaim.base.errors import SchedulerError
from gpuclaim.schedulers.sge import qconf, queues
from gpuclaim.schedulers.sge.qconf import Complex, pairs, pairs_text, unless_none

T = TypeVar("T")
Queue = dict[str, dict[str, str]]
"""Each setting's values: for ALL_HOSTS, and for any host or @group that has its own."""
ALL_HOSTS = ""
SUBORDINATES = "subordinate_list"


class Cell:
    """Each table is read from qmaster when it is first used."""

    def __init__(self) -> None:
        self.nodes: dict[str, NodeFacts] = {}
        """What the hosts that were asked have told of themselves."""
        self.node_changes: dict[str, NodeChanges] = defaultdict(NodeChanges)
        self._as_read: dict[str, Any] = {}
        self._groups: dict[str, set[str]] = {}

    # These tables may be edited.

    @cached_property
    def complex_rows(self) -> dict[str, str]:
        return self._remember("complex_rows", {row.split()[0]: row for row in qconf.lines("-sc")})

    @cached_property
    def configurations(self) -> dict[str, dict[str, str]]:
        """By host, and under "global"."""
        return self._remember("configurations", qconf.configurations())

    @cached_property
    def host_values(self) -> dict[str, dict[str, str]]:
        """Each execution host's complex_values."""
        shown = self.exec_hosts.items()
        return self._remember("host_values", {h: pairs(s.get("complex_values")) for h, s in shown})

    @cached_property
    def queues(self) -> dict[str, Queue]:
        shown = qconf.show_each("qname", "-sq", "*").items()
        parsed = {name: {key: _by_host(key, q[key]) for key in q} for name, q in shown}
        return self._remember("queues", parsed)

    @cached_property
    def quotas(self) -> dict[str, QuotaSet]:
        return self._remember("quotas", quota_sets.read_all())

    @cached_property
    def submit_hosts(self) -> dict[str, str]:
        return self._remember("submit_hosts", dict.fromkeys(qconf.lines("-ss"), "yes"))

    # These are only read.

    @cached_property
    def exec_hosts(self) -> dict[str, dict[str, str]]:
        """What `qconf -se` shows of each, and of "global"."""
        options = (word for host in ("global", *qconf.lines("-sel")) for word in ("-se", host))
        return qconf.show_each("hostname", *options)

    @cached_property
    def admin_hosts(self) -> set[str]:
        return set(qconf.lines("-sh"))

    @cached_property
    def queues_by_host(self) -> dict[str, list[str]]:
        by_host = defaultdict(list)
        for queue, host in queues.instances("*"):
            by_host[host].append(queue)
        return by_host

    @property
    def hosts(self) -> list[str]:
        return [host for host in self.exec_hosts if host != "global"]

    @property
    def complexes(self) -> dict[str, Complex]:
        return qconf.complexes(self.complex_rows.values())

    def find_complex(self, name: str) -> Complex | None:
        """Returns the complex that has this name or this shortcut."""
        return next((c for c in self.complexes.values() if name in (c.name, c.shortcut)), None)

    def load_values(self, host: str) -> dict[str, str]:
        return pairs(self.exec_hosts[host].get("load_values"))

    def configured(self, host: str, key: str) -> str | None:
        """Returns the host's own setting, or else the global one."""
        own = self.configurations.get(host, {})
        return unless_none(own.get(key, self.configurations["global"].get(key)))

    def queue_value(self, queue: str, host: str, key: str) -> str:
        """Returns the queue's setting for the host, for a group of the host's, or for all hosts."""
        return self.queues[queue][key].get(host) or self.inherited_value(queue, host, key)

    def inherited_value(self, queue: str, host: str, key: str) -> str:
        """Returns what the queue's setting is if the host has none of its own."""
        values = self.queues[queue][key]
        groups = (name for name in values if name.startswith("@") and host in self._group(name))
        return values[next(groups, ALL_HOSTS)]

    def hook(self, queue: str, host: str, key: str) -> str | None:
        """Returns the prolog or epilog that Grid Engine itself gives to jobs there."""
        return unless_none(self.queue_value(queue, host, key)) or self.configured(host, key)

    def read_anew(self) -> None:
        """Forgets the tables that are written back whole, which someone may have edited by now."""
        for name in ("complex_rows", "configurations", "queues", "quotas"):
            self.__dict__.pop(name, None)
            self._as_read.pop(name, None)

    def write_back(self) -> dict[str, str]:
        """Makes the edits real. Returns what any host has to say of its changes."""
        if any(self._edits("complex_rows")):
            qconf.load("-Mc", self.complex_rows.values())
        for name, old, new in self._edits("quotas"):
            _write_quota(name, old, new)
        for host, old, new in self._edits("host_values"):
            _write_host_values(host, old, new)
        for name, old, new in self._edits("queues"):
            _write_queue(name, old, new)
        self._write_configurations()
        for host, old, _ in self._edits("submit_hosts"):
            commands.output("qconf", "-ds" if old else "-as", host)
        for name in self._as_read:
            self._remember(name, getattr(self, name))
        changes, self.node_changes = self.node_changes, defaultdict(NodeChanges)
        return exec_hosts.apply(changes)

    def _write_configurations(self) -> None:
        come_or_gone = False
        for host, old, new in self._edits("configurations"):
            if new:
                qconf.load("-Aconf" if old is None else "-Mconf", _as_lines(new), host)
            else:
                commands.output("qconf", "-dconf", host)
            come_or_gone = come_or_gone or None in (old, new)
        if come_or_gone:
            # execd notices that a configuration has changed, but not that one has come or gone.
            qconf.load("-Mconf", _as_lines(qconf.show("-sconf")), "global")

    def _remember(self, name: str, table: T) -> T:
        self._as_read[name] = copy.deepcopy(table)
        return table

    def _edits(self, name: str) -> Iterator[tuple[str, Any, Any]]:
        """Yields the key, old value and new value of each row that differs. None means no row."""
        if name in self._as_read:
            old, new = self._as_read[name], getattr(self, name)
            rows = ((key, old.get(key), new.get(key)) for key in {**old, **new})
            yield from (row for row in rows if row[1] != row[2])

    def _group(self, name: str) -> set[str]:
        if name not in self._groups:
            self._groups[name] = set(queues.hosts(f"*@{name}"))
        return self._groups[name]


def _by_host(key: str, text: str) -> dict[str, str]:
    """Reads a queue's setting, such as 1,[node1=4],[@big=8]."""
    if key == SUBORDINATES:  # Only here does qconf put a space after each comma.
        text = text.replace(", ", ",")
    own = dict(re.findall(r",\s*\[([^=\]]+)=([^\]]*)\]", text))
    return {ALL_HOSTS: re.split(r",\s*\[", text)[0], **own}


def _as_lines(settings: dict[str, str]) -> list[str]:
    return [f"{key} {value}" for key, value in settings.items()]


def _write_host_values(host: str, old: dict[str, str], new: dict[str, str]) -> None:
    removed = {name: value for name, value in old.items() if name not in new}
    changed = {name: value for name, value in new.items() if old.get(name) != value}
    for action, values in (("-dattr", removed), ("-mattr", changed)):
        if values:
            commands.output("qconf", action, "exechost", "complex_values", pairs_text(values), host)


def _write_quota(name: str, old: QuotaSet | None, new: QuotaSet | None) -> None:
    if not new:
        commands.output("qconf", "-drqs", name)
    elif old:  # Without the name, this would replace all of the cell's sets.
        qconf.load("-Mrqs", new.lines(name), arguments=[name])
    else:
        qconf.load("-Arqs", new.lines(name))


def _write_queue(name: str, old: Queue | None, new: Queue | None) -> None:
    if new:
        texts = {
            key: ",".join(f"[{host}={value}]" if host else value for host, value in values.items())
            for key, values in new.items()
        }
        qconf.load("-Mq" if old else "-Aq", _as_lines(texts))
        return
    try:
        commands.output("qconf", "-dq", name)
    except SchedulerError as error:
        raise SchedulerError(
            f"{str(error).rstrip('.')}. Once no job is in {name} or asks for it, "
            "run this command again to finish."
        ) from None
