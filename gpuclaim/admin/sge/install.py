"""gpuclaim install sge, and its undoing."""

import re
from collections.abc import Callable, Sequence

from gpuclaim import config
from gpuclaim.admin.node_setup import NodeFacts
from gpuclaim.admin.sge import cell_settings, complex_removal, exec_hosts
from gpuclaim.admin.sge.cell_settings import Setting
from gpuclaim.admin.sge.exec_hosts import NodeFiles
from gpuclaim.admin.sge.journal import Change, Journal, setting_of
from gpuclaim.base.errors import RequestError
from gpuclaim.schedulers.sge import qconf
from gpuclaim.schedulers.sge.cell import common_folder

SHEPHERD_BUG = (
    "with admin_user {user}, Grid Engine 8.1.9 kills any hook of a job that has a terminal "
    "(qrsh, qlogin, qsub -pty y), and the queue goes into error"
)
SHEPHERD_REMEDY = "set `admin_user none` in {common}/bootstrap and restart the daemons"


def install(
    queue: str, hosts: Sequence[str], dry_run: bool, force: bool, say: Callable[[str], None]
) -> None:
    """Sets the queue up on these hosts, or on all of its hosts. `say` hears of each change."""
    settings, journal = config.load(), Journal()
    nodes = {host: exec_hosts.inspect(host) for host in _hosts_of(queue, hosts)}
    hazards = _hazards(nodes)
    if hazards and not force and not dry_run:
        raise RequestError(
            "\n".join(["nothing was changed, because", *hazards, "--force overrides this."])
        )
    for hazard in hazards:
        say(f"Warning: {hazard}")
    changes = [_complex(settings)]
    for host, node in nodes.items():
        if node["gpus"]:
            changes += _host_changes(queue, host, node, settings)
        else:
            say(f"{host}: left out, since it has no usable GPU")
    needed = [change for change in changes if change.old != change.new]
    for change in changes:
        if change in needed:
            say(str(change))
        if not dry_run:
            journal.note(change, queue)
            if change in needed:
                change.setting.write(change.new)
    say(_summary(len(needed), dry_run))
    if hazards and not force:
        raise RequestError("a real run would stop at the warnings above, unless given --force")


def uninstall(queue: str, hosts: Sequence[str], dry_run: bool, say: Callable[[str], None]) -> None:
    """Restores each setting that no other queue needs, unless someone has changed it since."""
    journal, made = Journal(), 0
    chosen = set(_hosts_of(queue, hosts)) if hosts else None
    for entry in [entry for entry in reversed(journal.entries) if queue in entry["queues"]]:
        setting = setting_of(entry)
        if chosen is not None and getattr(setting, "host", None) not in chosen:
            continue
        entry["queues"].remove(queue)
        if not entry["queues"]:
            now = entry["ours"] if isinstance(setting, NodeFiles) else setting.read()
            if now == entry["ours"]:
                say(str(Change(setting, now, entry["before"])))
                made += 1
                if not dry_run:
                    _restore(setting, entry["before"], say)
            elif now != entry["before"]:
                say(f"{setting}: left as it is, since someone has changed it to {now}")
            journal.entries.remove(entry)
        if not dry_run:
            journal.save()
    say(_summary(made, dry_run))


def _restore(setting: Setting, value: str | None, say: Callable[[str], None]) -> None:
    """Writes the setting's earlier value, and says what holds that up or has to stay."""
    if isinstance(setting, cell_settings.ComplexEntry) and value is None:
        complex_removal.remove(setting, say)
    elif isinstance(setting, NodeFiles) and value is None:
        if remains := setting.remove():
            say(f"{setting.host}: {remains}")
    else:
        setting.write(value)


def _summary(count: int, dry_run: bool) -> str:
    if not count:
        return "Nothing to change."
    return f"Dry run: {count} changes were not made." if dry_run else f"Made {count} changes."


def _hosts_of(queue: str, wanted: Sequence[str]) -> list[str]:
    """Returns the full names of the wanted hosts, or of all the queue's if none is named."""
    if queue not in (queues := qconf.lines("-sql")):
        raise RequestError(f"there is no queue {queue!r}; there are {', '.join(queues)}")
    members = [host for _, host in cell_settings.instances(queue)]
    chosen = []
    for name in wanted:
        if not (matches := [host for host in members if name in (host, host.partition(".")[0])]):
            raise RequestError(f"{name!r} is not a host of {queue}; they are {', '.join(members)}")
        chosen += matches
    return list(dict.fromkeys(chosen)) or members


def _hazards(nodes: dict[str, NodeFacts]) -> list[str]:
    """Returns what would make the installation unsafe."""
    hazards = []
    if user := cell_settings.admin_user():
        remedy = SHEPHERD_REMEDY.format(common=common_folder())
        hazards.append(f"{SHEPHERD_BUG.format(user=user)}; {remedy}.")
    for host, node in nodes.items():
        if node["writable"]:
            hazards.append(
                f"on {host}, an ordinary user can change {node['writable']}, and so what the hooks "
                "run as root; give it to root, and let nobody else write to it."
            )
        if node["error"]:
            hazards.append(f"on {host}, {node['error']}.")
        if not re.fullmatch(r"[\w/.+-]+", node["bin"]):
            raise RequestError(
                f"Grid Engine cannot run a hook in {node['bin']}; use a plainer path"
            )
    return hazards


def _complex(settings: config.Config) -> Change:
    """Returns the change that defines the complex. One that exists is left as it is."""
    name = settings.complex
    setting, entry = cell_settings.ComplexEntry(name), qconf.complexes().get(name)
    if entry and entry.consumable == "NO":
        raise RequestError(f"the complex {name} exists but is not consumable; see `qconf -mc`")
    old = setting.read()
    return Change(setting, old, old or f"{name} {name} INT <= YES JOB 0 0")


def _host_changes(queue: str, host: str, node: NodeFacts, settings: config.Config) -> list[Change]:
    """Returns one host's changes. Capacity draws jobs, so it comes last, and it is safe to stop."""
    changes = [Change(NodeFiles(host), None if node["missing"] else "present", "present")]
    wanted: list[tuple[Setting, str]] = []
    if host not in qconf.lines("-sh"):
        wanted.append((cell_settings.SubmitHost(host), "yes"))
    for hook in ("epilog", "prolog"):
        command = _chained(
            node.get("launchers", node["bin"]),
            hook,
            cell_settings.effective_hook(queue, host, hook),
        )
        wanted.append((cell_settings.QueueHook(queue, host, hook), command))
    if settings.complex_type == "count":
        others = cell_settings.other_sensors(cell_settings.configured(host, "load_sensor"))
        sensors = ",".join([*others, f"{node['bin']}/gpuclaim-sensor"])
        wanted.append((cell_settings.LoadSensors(host), sensors))
        wanted.append((cell_settings.Capacity(settings.complex, host), str(node["gpus"])))
    return changes + [Change(setting, setting.read(), value) for setting, value in wanted]


def _chained(folder: str, hook: str, existing: str | None) -> str:
    """Returns our hook, around the one that is there. Ours from an earlier install is replaced."""
    if existing and (earlier := re.fullmatch(r"root@\S*/gpuclaim-chain (.*)", existing)):
        return f"root@{folder}/gpuclaim-chain {earlier[1]}"
    if not existing or re.fullmatch(rf"\S*/gpuclaim-{hook}", existing):
        return f"root@{folder}/gpuclaim-{hook}"
    if re.search(r"[,\[\]]", existing):
        raise RequestError(f"a queue cannot hold the {hook} {existing!r}; wrap it in a script")
    prefixed = re.fullmatch(r"([^\s/@]+)@(.*)", existing)
    user, command = prefixed.groups() if prefixed else ("$job_owner", existing)
    return f"root@{folder}/gpuclaim-chain {hook} {user} {command}"
