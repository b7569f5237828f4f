"""The doctor's checks of the models, memory, slices and shares that this host offers."""

import re
from collections.abc import Iterator, Mapping, Sequence

from gpuclaim.admin.findings import FAULT, OK, WARNING, Finding
from gpuclaim.admin.sge import cell_settings, kinds, model_queues
from gpuclaim.admin.sge.cell_settings import Capacity
from gpuclaim.admin.sge.exec_hosts import HostNote
from gpuclaim.admin.sge.journal import Journal
from gpuclaim.config import Config
from gpuclaim.schedulers.sge import qconf, resources
from gpuclaim.schedulers.sge.host_notes import HostNotes
from gpuclaim.schedulers.sge.queues import instances
from gpuclaim.schedulers.sge.resources import MEMORY, MODEL, TRAITS, Offer


def examine(
    host: str, devices: Sequence[Offer], notes: HostNotes, config: Config, install: str
) -> Iterator[Finding]:
    """Compares what Grid Engine offers with the node's devices. `install` is the usual remedy."""
    journal = Journal()
    for field, text in notes._asdict().items():
        if (journal.our_value(HostNote(host, field)) or text) != text:
            yield Finding(
                "models", FAULT, f"the hooks' note of this host's {field} is lost", install
            )
            return
    if config.complex_type == "count":
        yield from _capacities(host, devices, config, install)
    queues, known = notes.queue_models, resources.identified(devices)
    if len(known) < len(devices):
        message = "not checked, since a GPU's model cannot be read"
        yield Finding("models", WARNING, message, "mend that GPU first")
    else:
        if queues:
            yield from _model_queues(host, queues, devices, config, install)
        else:
            yield _host_traits(host, devices, notes.resources.split(), install)
        for message, _, remedy in (remark.partition("; ") for remark in kinds.remarks(devices)):
            yield Finding("models", OK, f"this host {message}", remedy)
    if config.model_resources and not queues and len({device.model for device in known}) > 1:
        message = "plain jobs use up no resource of model_resources, so typed jobs may be put off"
        yield Finding("models", WARNING, message, f"{install} --queue-per-model")
    defined = qconf.complexes() if config.model_resources else {}
    for name in sorted(config.model_resources.keys() - defined.keys()):
        message = f"model_resources names {name}, but there is no such complex"
        yield Finding("models", WARNING, message, "use its full name, as `qconf -sc` shows it")


def _capacities(
    host: str, devices: Sequence[Offer], config: Config, install: str
) -> Iterator[Finding]:
    """Checks each consumable that the node needs, or that Grid Engine thinks it has."""
    stated = cell_settings.pairs(qconf.show("-se", host).get("complex_values", ""))
    offered = filter(None, (resources.consumable(name, config) for name in stated))
    for counter in dict.fromkeys([*resources.consumables(devices, config), *offered]):
        is_whole, real = counter.name == config.complex, int(counter.value(devices))
        # Any job may come to a host that sets no limit on whole GPUs, if a queue has them.
        amount = stated.get(counter.name, None if is_whole else "0")
        subject = f"{amount or 'no limit'}{'' if is_whole else f' of {counter.name}'}"
        message = f"Grid Engine offers {subject}, and the node has {real} to give"
        if amount and not re.fullmatch(r"[0-9]+(\.[0-9]*)?", amount):
            yield Finding("capacity", FAULT, f"{counter.name}={amount} is not a number", install)
        elif amount and float(amount) == real:
            yield Finding("capacity", OK, message)
        else:
            level = WARNING if amount and float(amount) < real else FAULT
            yield Finding("capacity", level, message, install)


def _host_traits(host: str, devices: Sequence[Offer], ours: Sequence[str], install: str) -> Finding:
    stated = {name: Capacity(name, host).read() for name in TRAITS if name in ours}
    if not stated:
        return Finding("models", OK, "gpuclaim offers no model or memory on this host", install)
    real = {name: TRAITS[name].value(devices) for name in stated}
    if stated != real:
        message = f"Grid Engine offers {_words(stated)}, and the node has {_words(real)}"
        return Finding("models", FAULT, message, install)
    if len(names := sorted({device.model or "unknown" for device in devices})) > 1:
        message = (
            f"this host has {' and '.join(names)}, so it offers no {MODEL.name}, "
            f"and the smallest as {MEMORY.name}"
        )
        return Finding("models", OK, message, f"to offer each: {install} --queue-per-model")
    return Finding("models", OK, f"Grid Engine offers {_words(stated)}")


def _model_queues(
    host: str, queues: Mapping[str, str], devices: Sequence[Offer], config: Config, install: str
) -> Iterator[Finding]:
    here = [queue for queue, _ in instances(f"*@{host}")]
    for queue, model in queues.items():
        real = model_queues.values(model, devices, config)
        offered = model_queues.offered_by(queue, host) if queue in here else {}
        stated = {name: offered.get(name) for name in {*real, *TRAITS}}
        if stated == {name: real.get(name) for name in stated}:
            yield Finding("models", OK, f"{queue} offers {_words(real)}")
        else:
            message = f"{queue} offers {_words(stated)}, and the node has {_words(real)}"
            yield Finding("models", FAULT, message, install)
    for model in sorted({d.model for d in devices if d.model} - set(queues.values())):
        yield Finding("models", WARNING, f"no queue offers this host's {model}", install)
    for queue in model_queues.uncounted(host, list(queues), config):
        message, _, remedy = kinds.uncounted_queue(queue, host, config).partition("; ")
        yield Finding("models", WARNING, message, remedy)


def _words(values: Mapping[str, str | None]) -> str:
    return ",".join(f"{name}={value}" for name, value in sorted(values.items()) if value) or "none"
