"""The doctor's checks of Grid Engine, on the host that it runs on."""

from collections.abc import Iterator

from gpuclaim.admin import launcher_copies
from gpuclaim.admin.findings import FAULT, OK, WARNING, Finding
from gpuclaim.admin.sge import cell_check, confinement_check, hooks_check
from gpuclaim.admin.sge.cell_check import Host
from gpuclaim.base import commands
from gpuclaim.config import PATH, Config
from gpuclaim.node.gpus import Gpu
from gpuclaim.schedulers.sge import host_notes, qconf, queues
from gpuclaim.schedulers.sge.cell import host_name


def examine(node: tuple[Gpu, ...], settings: Config) -> Iterator[Finding]:
    """Checks a GPU node: qstat, its confinement, and what the cell says of it."""
    host = Host(host_name(), node, settings, host_notes.read(), launcher_copies.next_shepherd())
    yield (reach := _qstat(host.name))
    if reach.level != OK:
        return
    yield from confinement_check.examine(host.name, node, settings)
    if qconf.is_denied():
        yield _offer(host.name, settings)
        yield Finding(
            cell_check.NOT_CHECKED,
            WARNING,
            "its settings for this host were not checked, since only an admin host may read them",
            f"run `gpuclaim doctor --hosts {host.name}` on an admin host, or add --submit",
        )
    else:
        yield from cell_check.examine(host)
        yield from hooks_check.of_other_hosts(settings, {host.name})


def examine_login_host(settings: Config) -> Iterator[Finding]:
    """Checks what a host without GPUs can see of the cell."""
    if qconf.is_denied():
        if not queues.with_gpus(settings):
            message = f"no queue offers {settings.complex}"
            remedy = f"if the cell's GPUs have another name, set `complex` in {PATH}"
            yield Finding("complex", FAULT, message, remedy)
    else:
        yield cell_check.of_complex(settings, "gpuclaim install sge --queue QUEUE")
        yield from hooks_check.of_other_hosts(settings, set())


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
    return Finding(
        "capacity", FAULT, message, "on an admin host: gpuclaim install sge --queue QUEUE"
    )
