"""The doctor's checks that our hooks run wherever they must, and hide none of the site's."""

from collections.abc import Collection, Iterator, Sequence

from gpuclaim.admin.findings import FAULT, OK, WARNING, Finding
from gpuclaim.admin.sge import cell_settings, site_hooks, task_hook
from gpuclaim.admin.sge.cell_settings import Capacity, QueueHook, unless_none
from gpuclaim.admin.sge.journal import Journal
from gpuclaim.admin.sge.site_hooks import HOOKS
from gpuclaim.base.text import comma_list
from gpuclaim.config import Config
from gpuclaim.schedulers.launchers import runs_hook
from gpuclaim.schedulers.sge import qconf, queues
from gpuclaim.schedulers.sge.cell import host_name


def of_queue(queue: str, host: str, install: str, needs_root: bool) -> Finding:
    """Checks that the queue runs both hooks, as a user who may write the ledger."""
    allowed = ["root"] if needs_root else ["root", cell_settings.admin_user()]
    for hook in HOOKS:
        command = cell_settings.effective_hook(queue, host, hook) or ""
        # Only on this host can the files themselves be looked at.
        is_ours = host != host_name() and site_hooks.names_ours(command, hook)
        if not (is_ours or runs_hook(command, f"gpuclaim-{hook}")):
            return Finding("hooks", FAULT, f"{queue} does not run gpuclaim-{hook}", install)
        if command.partition("@")[0] not in allowed:
            return Finding("hooks", FAULT, f"the {hook} of {queue} does not run as root", install)
    return Finding("hooks", OK, f"{queue} runs the prolog and the epilog")


def of_task_hook(host: str, install: str) -> Iterator[Finding]:
    if task_hook.is_set(host):
        yield Finding("task hook", OK, "the tasks of parallel jobs get their GPUs")
        return
    yield Finding("task hook", WARNING, "the tasks of parallel jobs see every GPU", install)
    if user := cell_settings.admin_user():
        yield Finding(
            "admin user", FAULT, task_hook.terminal_bug(user), task_hook.terminal_remedy()
        )


def hidden(
    host: str, own_queues: Sequence[str], next_shepherd: str | None, install: str
) -> Iterator[Finding]:
    """Finds the site's own hooks and sensors that do not run here, since ours take their place."""
    journal, lost = Journal(), []
    for queue in own_queues:
        for hook in HOOKS:
            command = cell_settings.effective_hook(queue, host, hook) or ""
            sites_own = site_hooks.displaced(QueueHook(queue, host, hook), journal)
            if not sites_own or not site_hooks.names_ours(command, hook):
                continue
            if not (site_hooks.names_ours(sites_own, hook) or _chains(command, sites_own)):
                lost.append(f"{hook} {sites_own} in {queue}")
    if task_hook.is_set(host) and (shepherd := task_hook.hidden(host, next_shepherd, journal)):
        lost.append(f"shepherd_cmd {shepherd}")
    running = cell_settings.other_sensors(cell_settings.configured(host, "load_sensor"))
    lost += (f"load sensor {s}" for s in site_hooks.sensors(host, journal) if s not in running)
    for each in lost:
        yield Finding("site's hooks", WARNING, f"gpuclaim's hides the site's own {each}", install)


def _chains(command: str, sites_own: str) -> bool:
    return command.endswith(" ".join(site_hooks.split_user(sites_own)))


def of_other_hosts(config: Config, checked: Collection[str]) -> Iterator[Finding]:
    """Finds the hosts that lack the hooks, in each queue that offers GPUs anywhere."""
    offering = queues.with_gpus(config)
    gpu_hosts, without_gpus = {host for _, host in offering}, Journal().hosts_without_gpus
    shown = qconf.show_instances("*@*") if offering else {}
    lacking = [
        (queue, host)
        for (queue, host), settings in shown.items()
        if host not in checked and not all(_runs_ours(settings, host, hook) for hook in HOOKS)
    ]
    for queue in dict.fromkeys(queue for queue, _ in lacking):
        hosts = [host for each, host in lacking if each == queue]
        install = f"gpuclaim install sge --queue {queue}"
        if faulty := comma_list(host for host in hosts if host in gpu_hosts):
            message = f"{queue} lacks the hooks on {faulty}, so its jobs there see every GPU"
            yield Finding("other hosts", FAULT, message, install)
        if not any(each == queue for each, _ in offering):
            continue
        others = (host for host in hosts if host not in gpu_hosts and host not in without_gpus)
        if unknown := comma_list(h for h in others if Capacity(config.complex, h).read() != "0"):
            message = (
                f"{queue} lacks the hooks on {unknown}, so any GPUs there are open to all jobs"
            )
            yield Finding("other hosts", WARNING, message, f"{install}; it leaves out CPU nodes")


def _runs_ours(settings: dict[str, str], host: str, hook: str) -> bool:
    command = unless_none(settings.get(hook)) or cell_settings.configured(host, hook) or ""
    return site_hooks.names_ours(command, hook) or runs_hook(command, f"gpuclaim-{hook}")
