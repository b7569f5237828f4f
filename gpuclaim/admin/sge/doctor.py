"""The doctor's checks of Grid Engine. Most of them need an admin host."""

from collections.abc import Collection, Iterator

from gpuclaim.admin import hook_scripts, login_setup, node_setup
from gpuclaim.admin.findings import FAULT, OK, WARNING, Finding
from gpuclaim.admin.node_setup import NodeFacts
from gpuclaim.admin.sge import (
    confinement_check,
    gpu_complex,
    offers_check,
    policy_check,
    site_hooks,
)
from gpuclaim.admin.sge.cell_state import Cell
from gpuclaim.admin.sge.journal import Journal
from gpuclaim.admin.sge.settings import Capacity, QueueHook, other_sensors
from gpuclaim.admin.sge.site_hooks import HOOKS, INSTALL
from gpuclaim.base import commands
from gpuclaim.base.text import comma_list
from gpuclaim.config import PATH, Config
from gpuclaim.node.gpus import Gpu
from gpuclaim.schedulers.hook_commands import runs_hook
from gpuclaim.schedulers.sge import host_resources, qconf, queues
from gpuclaim.schedulers.sge.cell import admin_user, common_folder, host_name

NOT_CHECKED = "cell"
"""The finding by which a host says that only an admin host can check the rest."""
_LOST_HOOK = Finding(
    "hooks",
    FAULT,
    "this host has lost gpuclaim's shepherd_cmd, so its jobs get no hooks and it must offer no GPU",
    f"on an admin host: {INSTALL}",
)


def examine(node: tuple[Gpu, ...], settings: Config) -> Iterator[Finding]:
    """Checks this GPU node: qstat, its spool, its confinement, and what the cell says of it."""
    host = host_name()
    yield (reach := _qstat(host))
    if reach.level != OK:
        return
    yield from policy_check.of_queue_states(host)
    if spool := node_setup.read_only_spool():
        yield Finding("spool", FAULT, *site_hooks.read_only_spool(spool))
    cell = None if qconf.is_denied() else Cell()
    yield from confinement_check.examine(host, node, settings, cell)
    if cell:
        following = hook_scripts.next_shepherd()
        cell.nodes[host] = NodeFacts(
            snapshot=node,
            installed=host_resources.read(),
            next_shepherd=following,
            logins="present" if login_setup.present() else None,
        )
        yield from examine_host(host, settings, cell)
        yield from _other_hosts(settings, {host}, cell)
        return
    yield _LOST_HOOK if hook_scripts.has_lost_shepherd_hook() else _offer(host, settings)
    yield Finding(
        NOT_CHECKED,
        WARNING,
        "its settings for this host were not checked, since only an admin host may read them",
        f"run `gpuclaim doctor --hosts {host}` on an admin host, or add --submit",
    )


def examine_login_host(settings: Config) -> Iterator[Finding]:
    """Checks what a host without GPUs can see of the cell."""
    if qconf.is_denied():
        if not queues.with_gpus(settings):
            message = f"no queue offers {settings.complex}"
            remedy = f"if the cell's GPUs have another name, set `complex` in {PATH}"
            yield Finding("complex", FAULT, message, remedy)
    else:
        yield _complex(settings, cell := Cell())
        yield from _other_hosts(settings, set(), cell)


def examine_host(host: str, settings: Config, cell: Cell) -> Iterator[Finding]:
    """Checks a host's capacities, sensor and hooks. `cell.nodes` must have that host."""
    journal = Journal.load()
    yield _complex(settings, cell)
    if not cell.queues_by_host[host]:
        yield Finding("hooks", FAULT, f"no queue has {host}", "add it to a queue's hostlist")
    elif cell.nodes[host].snapshot:
        yield from _capacities(host, settings, cell, journal)
    yield from _hooks(host, settings, cell)
    yield from _hidden_hooks(host, cell, journal)
    yield from confinement_check.of_cell(host, settings, cell)
    entry = cell.complexes.get(settings.complex)
    spans_hosts = bool(entry and entry.counted_per in ("slot", "host"))
    has_sums = bool(cell.nodes[host].installed.quotas)
    for problem in site_hooks.forbidden_by_jsv(host, spans_hosts, has_sums, cell):
        yield Finding("jsv", WARNING, *problem)


def _qstat(host: str) -> Finding:
    answer = commands.run(["qstat", "-u", "nobody"])
    if not answer.returncode:
        return Finding("submit host", OK, "qstat works from here")
    said = " ".join((answer.stderr or answer.stdout).split())
    remedy = f"qconf -as {host}" if "submit" in said else "check that qmaster is up"
    return Finding(
        "submit host", FAULT, f"qstat fails, so the cell was not checked: {said}", remedy
    )


def _offer(host: str, settings: Config) -> Finding:
    """Checks, without qconf, that a job could get a GPU here."""
    if offering := [queue for queue, there in queues.with_gpus(settings) if there == host]:
        return Finding("capacity", OK, f"jobs can get GPUs here in {', '.join(offering)}")
    message = f"no queue offers {settings.complex} on this host"
    return Finding("capacity", FAULT, message, f"on an admin host: {INSTALL}")


def _complex(settings: Config, cell: Cell) -> Finding:
    """Compares the complex with the settings."""
    name = settings.complex
    if reason := gpu_complex.why_reserved(name, cell):
        return Finding(
            "complex", FAULT, reason, f"correct `complex` in {PATH}, and run `{INSTALL}`"
        )
    if not (entry := cell.find_complex(name)):
        return Finding("complex", FAULT, f"there is no complex {name}", INSTALL)
    if entry.name != name:
        message = f"{name} is only the shortcut of {entry.name}"
        return Finding("complex", FAULT, message, f"{INSTALL} --complex {entry.name}")
    if not entry.counted_per:
        return Finding("complex", FAULT, f"{name} is not consumable", "make it JOB in `qconf -mc`")
    wanted = gpu_complex.settings_for(entry, (), cell)
    default, per = wanted["complex_default"], wanted.get("complex_default_per")
    if default != settings.complex_default or per not in (None, settings.complex_default_per):
        message = (
            f"{name} defaults to {default} per {entry.counted_per}, which the prolog cannot see"
        )
        remedy = f'set complex_default = {default} and complex_default_per = "{per or "job"}"'
        return Finding("complex", FAULT, message, remedy)
    if (entry.type == "RSMAP") == (settings.complex_type == "count"):
        remedy = f'set complex_type = "{wanted["complex_type"]}"'
        return Finding("complex", FAULT, f"{name} is of type {entry.type}", remedy)
    return Finding("complex", OK, f"{name} is counted per {entry.counted_per}")


def _capacities(host: str, config: Config, cell: Cell, journal: Journal) -> Iterator[Finding]:
    if (entry := cell.complexes.get(config.complex)) and entry.type == "RSMAP":
        yield offers_check.of_resource_map(host, config, cell)
        config = config._replace(complex_type="rsmap")
    if config.complex != (usual := Config().complex) and Capacity(usual, host).read(cell):
        message = (
            f"jobs can ask for {usual} here, but only those that ask for {config.complex} get GPUs"
        )
        yield Finding("complex", WARNING, message, f"remove {usual} with `qconf -me {host}`")
    yield from offers_check.examine(host, config, cell, journal)
    has_sensor = "gpuclaim-sensor" in (cell.configured(host, "load_sensor") or "")
    if config.complex_type == "count" and not has_sensor:
        yield Finding("sensor", WARNING, "jobs may be sent to unhealthy or occupied GPUs", INSTALL)


def _hooks(host: str, config: Config, cell: Cell) -> Iterator[Finding]:
    """Checks that every job here runs both hooks, by the shepherd hook or by its queue."""
    has_shepherd_hook = site_hooks.has_shepherd_hook(host, cell)
    if cell.nodes[host].next_shepherd and not has_shepherd_hook:
        yield _LOST_HOOK
        return
    users = ["root"] if config.confine else ["root", admin_user()]
    faults = [
        fault
        for queue in cell.queues_by_host[host]
        if (fault := _fault_of_queue(queue, host, cell, users, has_shepherd_hook))
    ]
    yield from faults or [Finding("hooks", OK, "every job here runs the prolog and the epilog")]
    if has_shepherd_hook:
        return
    yield Finding("shepherd hook", WARNING, "the tasks of parallel jobs see every GPU", INSTALL)
    if user := admin_user():
        message = (
            f"with admin_user {user} and no shepherd hook, Grid Engine 8.1.9 kills any hook of a "
            "job that has a terminal (qrsh, qlogin, qsub -pty y), and the queue goes into error"
        )
        bootstrap = f"set `admin_user none` in {common_folder()}/bootstrap and restart the daemons"
        yield Finding("admin user", FAULT, message, f"{INSTALL}, or {bootstrap}")


def _fault_of_queue(
    queue: str, host: str, cell: Cell, users: Collection[str | None], has_shepherd_hook: bool
) -> Finding | None:
    """Checks the hooks that were wired by hand. The shepherd hook adds those that were not."""
    for hook in HOOKS:
        command, name = cell.hook(queue, host, hook) or "", f"gpuclaim-{hook}"
        if has_shepherd_hook and not runs_hook(command, name, is_here=False):
            continue
        remedy = f"take it out of the queue, and run `{INSTALL}`" if name in command else INSTALL
        if not runs_hook(command, name, is_here=host == host_name()):
            return Finding("hooks", FAULT, f"{queue} does not run {name}", remedy)
        if command.partition("@")[0] not in users:
            return Finding("hooks", FAULT, f"the {hook} of {queue} does not run as root", remedy)
    return None


def _hidden_hooks(host: str, cell: Cell, journal: Journal) -> Iterator[Finding]:
    """Finds the site's own settings that do not count here, since ours take their place."""
    shepherd, lost = site_hooks.sites_shepherd(host, cell, journal), []
    is_followed = shepherd in (None, cell.nodes[host].next_shepherd)
    is_installed = site_hooks.has_shepherd_hook(host, cell)
    if is_installed and not (is_followed or site_hooks.is_shepherd_hook(shepherd)):
        lost.append(f"shepherd_cmd {shepherd}")
    running = other_sensors(cell.configured(host, "load_sensor"))
    meant = site_hooks.sites_sensors(host, cell, journal)
    lost += (f"load sensor {sensor}" for sensor in meant if sensor not in running)
    for each in lost:
        yield Finding("site's hooks", WARNING, f"gpuclaim's hides the site's own {each}", INSTALL)
    if any(type(setting) is QueueHook and setting.host == host for setting in journal.entries):
        message = "an earlier install's lines in the queues hide any prolog or epilog that you add"
        yield Finding("site's hooks", WARNING, message, INSTALL)


def _other_hosts(config: Config, checked: Collection[str], cell: Cell) -> Iterator[Finding]:
    """Finds the hosts that lack the hooks, in each queue that offers GPUs anywhere."""
    offering = queues.with_gpus(config)
    gpu_hosts, gpu_queues = {host for _, host in offering}, {queue for queue, _ in offering}
    journal, faulty, unknown = Journal.load(), [], []
    for host, here in cell.queues_by_host.items():
        if host in checked or site_hooks.has_shepherd_hook(host, cell):
            continue
        if all(site_hooks.queue_runs(hook, queue, host, cell) for queue in here for hook in HOOKS):
            continue
        capacity = Capacity(config.complex, host).read(cell)
        if host in gpu_hosts or capacity not in (None, "0"):
            faulty.append(host)
        elif gpu_queues.intersection(here) and not (capacity or host in journal.hosts_without_gpus):
            unknown.append(host)
    if faulty:
        message = f"jobs on {comma_list(faulty)} get no hooks, and so see every GPU"
        yield Finding("other hosts", FAULT, message, INSTALL)
    if unknown:
        message = f"jobs on {comma_list(unknown)} get no hooks, so any GPUs there are open to all"
        yield Finding("other hosts", WARNING, message, f"{INSTALL}; it leaves out CPU nodes")
