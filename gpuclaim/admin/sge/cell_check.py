"""The doctor's checks of what the cell says of one GPU node. They need an admin host."""

from collections.abc import Iterator
from typing import NamedTuple

from gpuclaim.admin import node_setup
from gpuclaim.admin.findings import FAULT, OK, WARNING, Finding
from gpuclaim.admin.sge import (
    cell_settings,
    confinement_check,
    gpu_complex,
    hooks_check,
    kinds_check,
    resource_maps,
)
from gpuclaim.config import Config
from gpuclaim.node.gpus import Gpu
from gpuclaim.schedulers.sge import qconf, queues
from gpuclaim.schedulers.sge.host_notes import HostNotes

NOT_CHECKED = "cell"
"""The finding by which a host says that it could not make these checks."""
_INSTALL = "gpuclaim install sge --queue {queue}"


class Host(NamedTuple):
    """What the checks need to know of the node itself."""

    name: str
    gpus: tuple[Gpu, ...]
    config: Config
    notes: HostNotes
    next_shepherd: str | None


def examine(host: Host) -> Iterator[Finding]:
    """Checks the complex, the capacity, the sensor and the hooks."""
    own_queues = [queue for queue, _ in queues.instances(f"*@{host.name}")]
    originals = [queue for queue in own_queues if queue not in host.notes.queue_models]
    install = _INSTALL.format(queue=" --queue ".join(originals) or "QUEUE")
    yield of_complex(host.config, install)
    if not own_queues:
        yield Finding("hooks", FAULT, f"no queue has {host.name}", "add it to a queue's hostlist")
    elif host.gpus:
        yield from _offers(host, install)
    for queue in own_queues:
        remedy = _INSTALL.format(queue=queue) if queue in originals else install
        yield hooks_check.of_queue(queue, host.name, remedy, needs_root=host.config.confine)
    yield from hooks_check.of_task_hook(host.name, install)
    yield from hooks_check.hidden(host.name, originals, host.next_shepherd, install)
    yield from confinement_check.of_cell(host.name, host.config, install)
    yield from _admin_host(host)


def of_complex(settings: Config, install: str) -> Finding:
    """Compares the complex with the settings. `install` is the remedy if it is missing."""
    name = settings.complex
    if not (entry := qconf.find_complex(name)):
        return Finding("complex", FAULT, f"there is no complex {name}", install)
    if entry.name != name:
        message = f"{name} is only the shortcut of {entry.name}"
        return Finding("complex", FAULT, message, f"{install} --complex {entry.name}")
    if not entry.counted_per:
        return Finding("complex", FAULT, f"{name} is not consumable", "make it JOB in `qconf -mc`")
    wanted = gpu_complex.settings_for(entry, ())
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


def _offers(host: Host, install: str) -> Iterator[Finding]:
    config, entry = host.config, qconf.complexes().get(host.config.complex)
    if entry and entry.type == "RSMAP":
        yield resource_maps.examine(host.name, host.gpus, config)
        config = config._replace(complex_type="rsmap")
    if (
        config.complex != (usual := Config().complex)
        and cell_settings.Capacity(usual, host.name).read()
    ):
        message = (
            f"jobs can ask for {usual} here, but only those that ask for {config.complex} get GPUs"
        )
        yield Finding("complex", WARNING, message, f"remove {usual} with `qconf -me {host.name}`")
    devices = node_setup.offers(host.gpus, config)
    yield from kinds_check.examine(host.name, devices, host.notes, config, install)
    has_sensor = "gpuclaim-sensor" in (cell_settings.configured(host.name, "load_sensor") or "")
    if config.complex_type == "count" and not has_sensor:
        yield Finding("sensor", WARNING, "jobs may be sent to sick or occupied GPUs", install)


def _admin_host(host: Host) -> Iterator[Finding]:
    entry = qconf.complexes().get(host.config.complex)
    if entry and entry.counted_per in ("slot", "host") and host.name not in qconf.lines("-sh"):
        message = "a job on several hosts that starts here goes into error if it has to wait"
        yield Finding("admin host", WARNING, message, f"qconf -ah {host.name}")
