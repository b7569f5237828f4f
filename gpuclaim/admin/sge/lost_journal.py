"""Works out what an install has changed, where its journal is missing or damaged."""

import re
from collections.abc import Collection, Iterator

from gpuclaim import config
from gpuclaim.admin.sge import quota_sets, site_hooks
from gpuclaim.admin.sge.cell_state import ALL_HOSTS, SUBORDINATES, Cell
from gpuclaim.admin.sge.journal import Change, Journal
from gpuclaim.admin.sge.settings import (
    Capacity,
    ComplexEntry,
    ConfigKey,
    HostNote,
    HostRules,
    HostValue,
    LoadSensors,
    ModelQueue,
    NextShepherd,
    NodeFiles,
    QueueHook,
    QueueMember,
    QueueValue,
    Setting,
    ShepherdCommand,
)
from gpuclaim.schedulers.sge import resources
from gpuclaim.schedulers.sge.host_resources import original_of
from gpuclaim.schedulers.sge.qconf import pairs, pairs_text

Traces = Iterator[tuple[Setting, str | None]]
"""Settings of the installer's, each with the value that it must have had before."""


def reconstruct(hosts: Collection[str], cell: Cell, journal: Journal) -> None:
    """Notes what the install must have changed on these hosts, so that it can be undone."""
    for host in hosts:
        found = [(setting, _before(setting, cell)) for setting in our_hooks(host, cell)]
        # A queue's line that was added by hand is no sign that the host's entries are lost.
        is_known = any(type(s) is not QueueHook and s in journal.entries for s, _ in found)
        found += _from_node(host, cell) if host in cell.nodes and not is_known else []
        for setting, before in dict(found).items():
            if setting not in journal.entries:
                journal.note(Change(setting, before, setting.read(cell)), cell)


def what_may_remain(cell: Cell, hosts: Collection[str]) -> Iterator[str]:
    """Names what an install may have made, but which may just as well be the site's own."""
    name = config.load_leniently()[0].complex
    offering = [host for host in cell.hosts if host in hosts and Capacity(name, host).read(cell)]
    if offering:
        yield (
            f"Not restored: the capacity of {name} on {', '.join(offering)}, where jobs now see "
            "every GPU. Check those hosts with `qconf -me HOST`, also for a limit on slots, and "
            "whether they are to stay submit hosts (`qconf -ss`)."
        )
    if name in cell.complexes:
        yield f"Not restored: the complex {name}. If the install made it, use `qconf -mc`."


def our_hooks(host: str, cell: Cell) -> Iterator[Setting]:
    """Yields the host's own settings in the cell that name a program of ours."""
    if (command := ShepherdCommand(host)).read(cell) == site_hooks.SHEPHERD_HOOK:
        yield command
    if "/gpuclaim-sensor" in (LoadSensors(host).read(cell) or ""):
        yield LoadSensors(host)
    for queue in cell.queues_by_host[host]:
        for hook in (QueueHook(queue, host, key) for key in site_hooks.HOOKS):
            if re.match(rf"root@\S*/gpuclaim-({hook.key}$|chain )", hook.read(cell) or ""):
                yield hook


def _before(setting: Setting, cell: Cell) -> str | None:
    if isinstance(setting, LoadSensors):
        return setting.without_ours(cell, None, None)
    chain = re.fullmatch(r"\S+/gpuclaim-chain \S+ (\S+) (.*)", setting.read(cell) or "")
    if not (chain and isinstance(setting, QueueHook)):
        return None
    sites_own = chain[2] if chain[1] == "$job_owner" else f"{chain[1]}@{chain[2]}"
    shared = cell.queues[setting.queue][setting.key][ALL_HOSTS]
    is_inherited = sites_own in (shared, cell.configured(setting.host, setting.key))
    return None if is_inherited else sites_own


def _from_node(host: str, cell: Cell) -> Traces:
    node = cell.nodes[host]
    if ShepherdCommand(host).read(cell) == site_hooks.SHEPHERD_HOOK:
        yield ShepherdCommand(host), site_hooks.hosts_own_shepherd(host, cell)
    ours: list[Setting] = [NodeFiles(host), NextShepherd(host)]
    ours += [HostNote(host, field) for field in node.installed._fields]
    ours += [ConfigKey(host, key) for key in node.installers_keys]
    names = node.installed.resources.split()
    for name in names:
        kind = HostValue if name in resources.ATTRIBUTES else Capacity
        ours += [ComplexEntry(name), kind(name, host)]
    for pool in node.installed.all_pools:
        ours += [ComplexEntry(pool.load_value), HostValue(pool.load_value, host)]
    ours += [HostRules(quota, host) for quota in quota_sets.OURS]
    yield from _subordinate_lists(host, node.installed.queue_models, cell)
    for queue, model in node.installed.queue_models.items():
        ours += [ComplexEntry(resources.for_model(model).name), QueueMember(queue, host)]
        ours.append(ModelQueue(queue, original_of(queue, model)))
        # The queue that was copied has 0 of each of our consumables there.
        limits = QueueValue(original_of(queue, model), host, "complex_values")
        zeros = dict.fromkeys((*names, node.settings.get("complex", "gpu")), "0")
        if values := pairs(limits.read(cell)):
            kept = {name: value for name, value in values.items() if zeros.get(name) != value}
            shared = pairs(cell.queues[limits.queue][limits.key][ALL_HOSTS])
            yield limits, None if kept.items() <= shared.items() else pairs_text(kept)
    yield from ((setting, None) for setting in ours)


def _subordinate_lists(host: str, copies: Collection[str], cell: Cell) -> Traces:
    for queue in cell.queues_by_host[host]:
        setting = QueueValue(queue, host, SUBORDINATES)
        entries = (setting.read(cell) or "").replace(",", " ").split()
        if len(kept := [e for e in entries if e.partition("=")[0] not in copies]) < len(entries):
            shared = cell.inherited_value(queue, host, SUBORDINATES).replace(",", " ").split()
            yield setting, None if kept == shared else ",".join(kept)
