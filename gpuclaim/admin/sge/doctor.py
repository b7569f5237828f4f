"""The doctor's checks of Grid Engine, for this host."""

from collections.abc import Iterator

from gpuclaim.admin import node_setup
from gpuclaim.admin.findings import FAULT, OK, WARNING, Finding
from gpuclaim.admin.sge import cell_settings, confinement_check, kinds_check, task_hook
from gpuclaim.base import commands
from gpuclaim.config import Config
from gpuclaim.node.gpus import Gpu
from gpuclaim.schedulers.launchers import runs_hook
from gpuclaim.schedulers.sge import host_notes, qconf
from gpuclaim.schedulers.sge.cell import host_name

_INSTALL = "gpuclaim install sge --queue {queue}"


def examine(node: tuple[Gpu, ...], settings: Config) -> Iterator[Finding]:
    """Checks qstat, the complex, the capacity, the sensor, the hooks and confinement."""
    host, answer = host_name(), commands.run(["qstat", "-u", "nobody"])
    if answer.returncode:
        said = " ".join((answer.stderr or answer.stdout).split())
        remedy = f"qconf -as {host}" if "submit" in said else "check that qmaster is up"
        yield Finding(
            "submit host", FAULT, f"qstat fails, so the cell was not checked: {said}", remedy
        )
        return
    yield Finding("submit host", OK, "qstat works from here")
    queues = [queue for queue, _ in cell_settings.instances(f"*@{host}")]
    originals = [queue for queue in queues if queue not in host_notes.read().queue_models]
    install = _INSTALL.format(queue=originals[0] if len(originals) == 1 else "QUEUE")
    yield _complex(settings, install)
    if node and queues:
        yield from kinds_check.examine(host, node_setup.offers(node, settings), settings, install)
        has_sensor = "gpuclaim-sensor" in (cell_settings.configured(host, "load_sensor") or "")
        if settings.complex_type == "count" and not has_sensor:
            yield Finding("sensor", WARNING, "jobs may be sent to sick or occupied GPUs", install)
    if not queues:
        yield Finding("hooks", FAULT, f"no queue has {host}", "run the doctor on a GPU node")
    for queue in queues:
        remedy = _INSTALL.format(queue=queue) if queue in originals else install
        yield _hooks(queue, host, remedy, needs_root=settings.confine)
    yield from _task_hook(host, install)
    yield from confinement_check.examine(host, node, settings, install)


def _task_hook(host: str, install: str) -> Iterator[Finding]:
    if task_hook.is_set(host):
        yield Finding("task hook", OK, "the tasks of parallel jobs get their GPUs")
        return
    yield Finding("task hook", WARNING, "the tasks of parallel jobs see every GPU", install)
    if user := cell_settings.admin_user():
        yield Finding(
            "admin user", FAULT, task_hook.terminal_bug(user), task_hook.terminal_remedy()
        )


def _complex(settings: Config, install: str) -> Finding:
    """Compares the complex with the settings. `install` is the remedy if it is missing."""
    name = settings.complex
    if not (entry := qconf.complexes().get(name)):
        return Finding("complex", FAULT, f"there is no complex {name}", install)
    if entry.consumable == "NO":
        return Finding("complex", FAULT, f"{name} is not consumable", "make it JOB in `qconf -mc`")
    default = 0 if entry.default.upper() == "NONE" else float(entry.default)
    per = "slot" if entry.consumable == "YES" else "job"
    if default != settings.complex_default or (default and per != settings.complex_default_per):
        message = f"{name} defaults to {default:g} per {per}, which the prolog cannot see"
        remedy = f'set complex_default = {default:g} and complex_default_per = "{per}"'
        return Finding("complex", FAULT, message, remedy)
    if (entry.type == "RSMAP") == (settings.complex_type == "count"):
        wanted = "rsmap" if entry.type == "RSMAP" else "count"
        return Finding(
            "complex", FAULT, f"{name} is of type {entry.type}", f'set complex_type = "{wanted}"'
        )
    return Finding("complex", OK, f"{name} is counted per {per}")


def _hooks(queue: str, host: str, install: str, needs_root: bool) -> Finding:
    """Checks that the queue runs both hooks, as a user who may write the ledger."""
    allowed = ["root"] if needs_root else ["root", cell_settings.admin_user()]
    for hook in ("prolog", "epilog"):
        command = cell_settings.effective_hook(queue, host, hook) or ""
        if not runs_hook(command, f"gpuclaim-{hook}"):
            return Finding("hooks", FAULT, f"{queue} does not run gpuclaim-{hook}", install)
        if command.partition("@")[0] not in allowed:
            return Finding("hooks", FAULT, f"the {hook} of {queue} does not run as root", install)
    return Finding("hooks", OK, f"{queue} runs the prolog and the epilog")
