"""gpuclaim install sge"""

import re
from collections.abc import Callable, Sequence

from gpuclaim import config
from gpuclaim.admin.node_setup import NodeFacts
from gpuclaim.admin.sge import cell_settings, exec_hosts, task_hook
from gpuclaim.admin.sge.cell_settings import Setting
from gpuclaim.admin.sge.exec_hosts import NodeFiles
from gpuclaim.admin.sge.journal import Change, Journal, summary
from gpuclaim.admin.sge.kinds import Kinds
from gpuclaim.base.errors import RequestError
from gpuclaim.schedulers.sge import qconf


def install(
    queue: str,
    hosts: Sequence[str],
    dry_run: bool,
    force: bool,
    say: Callable[[str], None],
    with_task_hook: bool = True,
    consumable: str | None = None,
    queue_per_model: bool = False,
) -> None:
    """Sets the queue up on these hosts, or on all of its hosts. `say` hears of each change."""

    def make(changes: list[Change]) -> None:
        for change in changes:
            if change.is_needed:
                say(str(change))
            if not dry_run:
                journal.note(change, queue)
                if change.is_needed:
                    change.setting.write(change.new)
                    kinds.follow_up(change, say)

    settings, journal = config.load(), Journal()
    nodes = {host: exec_hosts.inspect(host) for host in cell_settings.hosts_of(queue, hosts)}
    served = {host: node for host, node in nodes.items() if node["gpus"] or node.get("devices")}
    kinds = Kinds(queue, served, settings, journal, queue_per_model)
    hooked = [h for h, node in served.items() if with_task_hook and task_hook.is_available(node)]
    hazards = _hazards(nodes, [host for host in served if host not in hooked])
    if hazards and not force and not dry_run:
        raise RequestError(
            "\n".join(["nothing was changed, because", *hazards, "--force overrides this."])
        )
    for hazard in hazards:
        say(f"Warning: {hazard}")
    first, last = [_complex(settings, consumable), *kinds.complexes()], []
    for host, node in nodes.items():
        if host not in served:
            say(f"{host}: left out, since it has no usable GPU")
            continue
        first.append(Change(NodeFiles(host), None if node["missing"] else "present", "present"))
        first += kinds.notes(host)
        if host in hooked:
            first += task_hook.changes(host, node, journal)
        elif with_task_hook:
            say(f"{host}: no task hook, since its gpuclaim is too old")
        last += _host_changes(queue, host, node, settings, kinds)
    make(first)
    if not dry_run and any(map(task_hook.is_changed_by, first)):
        task_hook.wait_for_execds(say)
    # Hosts share the models' queues, and each needs to be made only once.
    make(last := list({str(change.setting): change for change in last}.values()))
    kinds.explain(say)
    if len(hooked) > 1 and " JOB " not in (first[0].new or ""):
        task_hook.mention_admin_hosts(hooked, say)
    say(summary(sum(change.is_needed for change in first + last), dry_run))
    if hazards and not force:
        raise RequestError("a real run would stop at the warnings above, unless given --force")


def _hazards(nodes: dict[str, NodeFacts], without_task_hook: list[str]) -> list[str]:
    """Returns what would make the installation unsafe."""
    hazards = []
    if (user := cell_settings.admin_user()) and not all(map(task_hook.is_set, without_task_hook)):
        hazards.append(f"{task_hook.terminal_bug(user)}; {task_hook.terminal_remedy()}.")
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


def _complex(settings: config.Config, consumable: str | None) -> Change:
    """Returns the change that defines the complex. One that exists is left as it is."""
    name = settings.complex
    setting, entry = cell_settings.ComplexEntry(name), qconf.complexes().get(name)
    if entry and entry.consumable == "NO":
        raise RequestError(f"the complex {name} exists but is not consumable; see `qconf -mc`")
    old, kind = setting.read(), qconf.CONSUMABLE[consumable or "job"]
    if entry and consumable and entry.consumable != kind:
        raise RequestError(
            f"the complex {name} exists, and is not counted per {consumable}; a change alters what "
            "users' requests mean, so make it yourself with `qconf -mc`"
        )
    return Change(setting, old, old or f"{name} {name} INT <= YES {kind} 0 0")


def _host_changes(
    queue: str, host: str, node: NodeFacts, settings: config.Config, kinds: Kinds
) -> list[Change]:
    """Returns one host's changes. Capacity draws jobs, so it comes last, and it is safe to stop."""
    wanted: list[tuple[Setting, str | None]] = [*kinds.queue_settings(host)]
    if host not in qconf.lines("-sh"):
        wanted.append((cell_settings.SubmitHost(host), "yes"))
    for hook in ("epilog", "prolog"):
        command = _chained(
            node.get("launchers", node["bin"]),
            hook,
            cell_settings.effective_hook(queue, host, hook),
        )
        for name in (queue, *kinds.queues(host)):
            wanted.append((cell_settings.QueueHook(name, host, hook), command))
    if settings.complex_type == "count":
        others = cell_settings.other_sensors(cell_settings.configured(host, "load_sensor"))
        sensors = ",".join([*others, f"{node['bin']}/gpuclaim-sensor"])
        wanted.append((cell_settings.LoadSensors(host), sensors))
        wanted.append((cell_settings.Capacity(settings.complex, host), str(node["gpus"])))
    wanted += kinds.offers(host)
    return [Change(setting, setting.read(), value) for setting, value in wanted]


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
