"""gpuclaim doctor: checks this node and its scheduler, or runs the doctor on other hosts."""

import os
import stat
import threading
import time
from collections.abc import Iterator, Sequence
from typing import TypedDict

from gpuclaim import config, schedulers
from gpuclaim.admin import hardware, holder_check, idle_check, job_check, node_setup, permissions
from gpuclaim.admin.findings import FAULT, OK, WARNING, Finding
from gpuclaim.admin.sge import confinement_check, exec_hosts
from gpuclaim.admin.sge import doctor as sge_doctor
from gpuclaim.admin.sge.cell_state import Cell
from gpuclaim.admin.slurm import doctor as slurm_doctor
from gpuclaim.base.errors import ConfigError, DriverError, GpuClaimError
from gpuclaim.base.paths import RUNTIME_FOLDER
from gpuclaim.base.text import comma_list, counted, short_host
from gpuclaim.claims import drains, whole_node
from gpuclaim.claims.availability import Rules, assess
from gpuclaim.hosts import remote
from gpuclaim.node.gpus import SPLIT, Gpu, cards, instances_of
from gpuclaim.node.names import is_named
from gpuclaim.node.probe import take_snapshot
from gpuclaim.schedulers.client import BatchClient, cluster_of_login_host
from gpuclaim.schedulers.sge import qconf

_ASK_DRIVER = "see what `nvidia-smi` says"
_EXCLUDE = "exclude"
_SCHEDULER_CHECKS = {"sge": sge_doctor.examine, "slurm": slurm_doctor.examine}
_LOGIN_HOST_CHECKS = {"sge": sge_doctor.examine_login_host}
_NEEDS_NO_DRIVER = {"slurm": slurm_doctor.needs_no_driver}


def examine(scheduler: str | None, submit: bool, try_hardware: bool = False) -> Iterator[Finding]:
    """Yields a finding for each check, as soon as it is made."""
    client, settings = schedulers.client_for(scheduler), config.Config()
    try:
        settings = config.load()
        yield Finding("config", OK, config.PATH if os.path.exists(config.PATH) else "the defaults")
    except ConfigError as error:
        yield Finding(
            "config", FAULT, str(error), "correct the file; docs/configuration.md has the keys"
        )
    yield from _readable_config()
    yield from idle_check.examine(settings, client)
    if in_job := schedulers.is_confined():
        settings = whole_node.by_uuid(settings)
    node: tuple[Gpu, ...] = ()
    began, needs_no_driver = time.monotonic(), False
    try:
        node = take_snapshot(settings.driver_wait)
        yield Finding("driver", OK, counted(len(cards(node)), "GPU"))
    except DriverError as error:
        if needs_no_driver := _NEEDS_NO_DRIVER.get(client.name, lambda _: False)(settings):
            yield Finding("driver", OK, f"none is needed: {client.title} offers no NVIDIA GPU here")
        elif cluster := cluster_of_login_host(error, scheduler):
            yield from _login_host(cluster, settings, submit or try_hardware)
            return
        else:
            yield Finding("driver", FAULT, error.cause, error.remedy or _ASK_DRIVER)
    start_seconds = time.monotonic() - began
    yield from _gpus(node, settings, sees_all=not in_job)
    if node and not in_job:
        yield from _exclusions(node, settings)
    yield from _persistence(node)
    if node:
        yield holder_check.examine_backend(node, settings)
    if try_hardware:
        yield from hardware.examine(node, start_seconds, settings)
    if in_job:
        message = "it was not checked, since this job or login sees only some of the node's GPUs"
        yield Finding("scheduler", WARNING, message, "run the doctor as root, outside a job")
        return
    try:
        if check_scheduler := _SCHEDULER_CHECKS.get(client.name):
            yield from _permissions()
            for finding in check_scheduler(node, settings):
                if not (submit and finding == confinement_check.NOT_TRIED):  # The job will try it.
                    yield finding
        if submit and not needs_no_driver:
            job = job_check.examine(client, node, settings)
            if client.name == "sge" and job.was_confined is not None:
                yield from confinement_check.of_job(job.was_confined, settings)
            yield job.finding
    except GpuClaimError as error:
        yield Finding(
            "scheduler", FAULT, str(error), "check that it is up, and that this host may ask it"
        )


def _login_host(client: BatchClient, settings: config.Config, wants_gpu: bool) -> Iterator[Finding]:
    """Checks a host that has no GPU, and on which the scheduler offers none."""
    yield Finding("driver", OK, "none is needed: this host has no GPU")
    message = f"{client.title} offers GPUs on {counted(len(client.gpu_hosts()), 'host')}"
    yield Finding("scheduler", OK, message, "to check those: gpuclaim doctor --hosts @all")
    if check_cluster := _LOGIN_HOST_CHECKS.get(client.name):
        yield from check_cluster(settings)
    if wants_gpu:
        message = "--submit and --hardware were left out, since they need a GPU here"
        yield Finding("job", WARNING, message, "add --hosts NODE")


def _readable_config() -> Iterator[Finding]:
    """Root can read it anyway, but every user's command needs it too."""
    for path, right in ((os.path.dirname(config.PATH), stat.S_IXOTH), (config.PATH, stat.S_IROTH)):
        if os.path.exists(config.PATH) and not os.stat(path).st_mode & right:
            message = f"users cannot read {path}, so their commands fail"
            yield Finding("config", FAULT, message, f"chmod a+rX {path}")


def _gpus(node: tuple[Gpu, ...], settings: config.Config, sees_all: bool) -> Iterator[Finding]:
    """Checks each GPU's health, drain and compute mode."""
    for gpu, _, rules in assess(node, [], Rules.of_site(settings)):
        if is_named(gpu, settings.exclude):
            continue
        # An instance has its GPU's fault and drain, which are told once.
        inherited = [card.fault for card in cards(node) if gpu in instances_of(card, node)]
        if gpu.fault and gpu.fault not in (SPLIT, *inherited):
            level = WARNING if gpu.mig and not instances_of(gpu, node) else FAULT
            yield Finding(
                "gpus",
                level,
                f"GPU {gpu.label}: {gpu.fault.cause}",
                gpu.fault.remedy or _ASK_DRIVER,
            )
        elif reason := rules.drained.get(gpu.uuid):
            yield Finding(
                "gpus", WARNING, f"GPU {gpu.number}: {reason}", f"gpuclaim resume {gpu.number}"
            )
        for warning in gpu.warnings:
            yield Finding(
                "gpus", WARNING, f"GPU {gpu.label}: {warning.cause}", warning.remedy or _ASK_DRIVER
            )
        if gpu.exclusive and not gpu.instance and is_named(gpu, settings.shared_gpus):
            message = f"GPU {gpu.number} is in exclusive mode, so it has room for only one share"
            yield Finding("gpus", WARNING, message, f"nvidia-smi -i {gpu.bus_id} -c DEFAULT")
    if sees_all and node and all(gpu.uuid for gpu in node):
        for uuid in sorted(drains.read().keys() - {gpu.uuid for gpu in node}):
            message = f"{uuid} is drained, but the driver does not show it"
            yield Finding("gpus", WARNING, message, f"if it was replaced, gpuclaim resume {uuid}")
    if exclusive := comma_list(gpu.label for gpu in node if gpu.exclusive):
        message = f"GPUs {exclusive} are in exclusive mode, so no holder shows them as taken"
        yield Finding(
            "compute modes", WARNING, message, "if that is not meant, `nvidia-smi -c DEFAULT`"
        )
    elif node:
        yield Finding("compute modes", OK, "no GPU is in exclusive mode")


def _exclusions(node: tuple[Gpu, ...], settings: config.Config) -> Iterator[Finding]:
    """Says what each entry of `exclude` names. A mistyped one leaves its GPU on offer."""
    for entry in dict.fromkeys(settings.exclude):
        if named := comma_list(gpu.label for gpu in node if is_named(gpu, [entry])):
            yield Finding(_EXCLUDE, OK, f"{entry} names GPU {named}")
        else:
            remedy = "unless it is meant for another host, correct it; see `nvidia-smi -L`"
            yield Finding(_EXCLUDE, WARNING, f"{entry} names no GPU here", remedy)


def _persistence(node: tuple[Gpu, ...]) -> Iterator[Finding]:
    """Warns of GPUs without persistence mode."""
    if sleepy := comma_list(gpu.number for gpu in node if gpu.persistent is False):
        message = f"it is off for GPUs {sleepy}, so jobs may have to wait for the driver to start"
        remedy = "run nvidia-persistenced with persistence mode on, or `nvidia-smi -pm 1`"
        yield Finding("persistence mode", WARNING, message, remedy)
    elif any(gpu.persistent for gpu in node):
        yield Finding("persistence mode", OK, "on")


def _permissions() -> Iterator[Finding]:
    """Checks that only root can change what the hooks run, and that the node's files exist."""
    if path := permissions.writable_by_users():
        message = f"an ordinary user can change {path}, and so what the hooks run"
        yield Finding(
            "permissions", FAULT, message, "give it to root, and let nobody else write to it"
        )
    elif os.path.isdir(RUNTIME_FOLDER) and stat.S_IMODE(os.stat(RUNTIME_FOLDER).st_mode) != 0o755:
        message = f"{RUNTIME_FOLDER} must be readable by all, and writable by its owner alone"
        yield Finding("permissions", FAULT, message, f"chmod 755 {RUNTIME_FOLDER}")
    else:
        yield Finding("permissions", OK, "only root can change what the hooks run")
    if missing := node_setup.missing_files():
        yield Finding(
            "node files", WARNING, f"missing: {', '.join(missing)}", "gpuclaim install node"
        )


class _Finding(TypedDict):
    """A finding, less its details."""

    check: str
    level: str
    message: str
    remedy: str | None


class _Answer(TypedDict):
    """What `gpuclaim doctor --json` prints."""

    findings: list[_Finding]


def examine_hosts(
    hosts: Sequence[str], options: Sequence[str], seconds: float
) -> dict[str, list[Finding]]:
    """Returns each host's findings. `options` are passed on to its doctor."""
    cell = Cell()

    def ask(host: str, cancel: threading.Event) -> list[Finding]:
        try:
            said = remote.run(host, ["doctor", "--json", *options], seconds, cancel, may_fail=True)
            findings = (Finding(**entry) for entry in remote.decode(said, _Answer)["findings"])
            return [each for finding in findings for each in _completed(host, finding, cell)]
        except GpuClaimError as error:
            remedy = "check that it has gpuclaim, and that ssh needs no password"
            return [Finding("host", FAULT, f"it could not be checked: {error}", remedy)]

    return _without_others_exclusions(dict(zip(hosts, remote.on_each(hosts, ask), strict=True)))


def _without_others_exclusions(by_host: dict[str, list[Finding]]) -> dict[str, list[Finding]]:
    """Drops the warnings of entries that name another host's GPU. Hosts may share one file."""

    def entry(finding: Finding) -> str | None:
        return finding.message.partition(" ")[0] if finding.check == _EXCLUDE else None

    passed = (each for findings in by_host.values() for each in findings if each.level == OK)
    matched = set(filter(None, map(entry, passed)))
    return {
        host: [each for each in findings if each.level == OK or entry(each) not in matched]
        for host, findings in by_host.items()
    }


def _completed(host: str, finding: Finding, cell: Cell) -> Iterator[Finding]:
    """Yields the finding or, for the checks that need an admin host, their results from here."""
    if finding.check != sge_doctor.NOT_CHECKED or qconf.is_denied():
        yield finding
        return
    wanted = short_host(host.rpartition("@")[2])
    name = next((each for each in cell.hosts if short_host(each) == wanted), host)
    cell.nodes[name] = facts = exec_hosts.inspect(host)
    yield from sge_doctor.examine_host(name, config.parse(facts.settings), cell)
