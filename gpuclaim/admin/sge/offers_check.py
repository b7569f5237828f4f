"""The doctor's checks of the GPUs, slices and shares that a host offers, and of their kinds."""

import re
from collections.abc import Iterator, Mapping, Sequence

from gpuclaim.admin import node_setup
from gpuclaim.admin.findings import FAULT, OK, WARNING, Finding
from gpuclaim.admin.sge import gpu_complex, host_queues, model_queues, offers, policy_check
from gpuclaim.admin.sge.cell_state import Cell
from gpuclaim.admin.sge.counting import Counting
from gpuclaim.admin.sge.journal import Journal
from gpuclaim.admin.sge.model_queues import ModelQueues
from gpuclaim.admin.sge.quota_sets import POOLS
from gpuclaim.admin.sge.settings import Capacity, HostNote
from gpuclaim.admin.sge.site_hooks import INSTALL
from gpuclaim.base.errors import GpuClaimError
from gpuclaim.base.text import comma_list
from gpuclaim.claims.availability import Rules, assess
from gpuclaim.config import Config
from gpuclaim.node.names import select_named
from gpuclaim.schedulers.sge import resources
from gpuclaim.schedulers.sge.resources import ATTRIBUTES, CAPABILITY, MEMORY, MODEL, Offer


def examine(host: str, config: Config, cell: Cell, journal: Journal) -> Iterator[Finding]:
    """Compares what Grid Engine offers with the node's devices."""
    installed = cell.nodes[host].installed
    devices = node_setup.offers(cell.nodes[host].snapshot, config)
    for field, text in installed._asdict().items():
        if (journal.our_value(HostNote(host, field)) or text) != text:
            yield Finding(
                "models", FAULT, f"the hooks' list of this host's {field} is lost", INSTALL
            )
            return
    copies = ModelQueues(host, devices, cell, config, journal)
    counting = Counting(devices, copies, cell, config, journal)
    if config.complex_type == "count":
        yield from _capacities(counting, devices, config, cell)
    queues, known = installed.queue_models, resources.identified(devices)
    ours = installed.resources.split()
    yield from _not_yet_offered(ours, cell, journal)
    if len(known) < len(devices):
        message = "not checked, since a GPU's model cannot be read"
        yield Finding("models", WARNING, message, "mend that GPU first")
    else:
        yield from policy_check.of_counting(counting, copies, cell, journal)
        yield from policy_check.of_quotas(host, devices, config, cell, journal)
        if queues:
            yield from _model_queues(host, queues, devices, ours, config, cell)
            yield from (Finding("models", WARNING, *problem) for problem in copies.uncounted())
        else:
            yield _host_attributes(host, devices, ours, cell)
        for message, remedy in offers.remarks(devices):
            yield Finding("models", OK, f"this host {message}", remedy)
    if config.model_resources and not queues and len({device.model for device in known}) > 1:
        message = "plain jobs use up no resource of model_resources, so typed jobs may be requeued"
        yield Finding("models", WARNING, message, f"{INSTALL} --queue-per-model")
    for name in sorted(config.model_resources.keys() - cell.complexes.keys()):
        message = f"model_resources names {name}, but there is no such complex"
        yield Finding("models", WARNING, message, "use its full name, as `qconf -sc` shows it")


def of_resource_map(host: str, config: Config, cell: Cell) -> Finding:
    """Checks that each id names a GPU that jobs may have, and that each such GPU has an id."""
    node, listed = cell.nodes[host].snapshot, gpu_complex.ids_in_map(config.complex, host, cell)
    remedy = f"correct the ids with `qconf -me {host}`"
    offered = [s.gpu for s in assess(node, [], Rules.as_configured(config)) if s.is_offered]
    named = []
    for each in listed:
        try:
            (gpu,) = select_named([resources.gpu_of_map_id(each)], node)
        except GpuClaimError:
            return Finding("capacity", FAULT, f"the RSMAP's id {each} names no GPU here", remedy)
        if gpu not in offered:
            message = f"the RSMAP's id {each} names GPU {gpu.label}, which is excluded or split"
            return Finding("capacity", FAULT, message, remedy)
        if gpu in named and config.complex_type != "shared-rsmap":
            message = f"the RSMAP names GPU {gpu.label} more than once"
            return Finding(
                "capacity",
                FAULT,
                message,
                'if it is to be shared, set complex_type = "shared-rsmap"',
            )
        named.append(gpu)
    if idle := comma_list(gpu.label for gpu in offered if gpu not in named):
        return Finding("capacity", WARNING, f"the RSMAP has no id for GPUs {idle}", remedy)
    return Finding(
        "capacity", OK, f"the RSMAP's ids name GPUs {comma_list(g.label for g in named)}"
    )


def _capacities(
    counting: Counting, devices: Sequence[Offer], config: Config, cell: Cell
) -> Iterator[Finding]:
    """Checks each consumable that the node needs, or that Grid Engine thinks it has."""
    host, planned = counting.host, counting.capacities()
    stated = cell.host_values[host]
    offered = filter(None, (resources.consumable(name, config) for name in stated))
    for resource in dict.fromkeys([*resources.consumables(devices, config), *offered]):
        is_whole, real = resource.name == config.complex, int(resource.value(devices))
        # Any job may come to a host that sets no limit on whole GPUs, if a queue has them.
        amount = stated.get(resource.name, None if is_whole else "0")
        subject = f"{amount or 'no limit'}{'' if is_whole else f' of {resource.name}'}"
        message = f"Grid Engine offers {subject}, and the node has {real} to give"
        if counting.pools and (capacity := Capacity(resource.name, host)) in planned:
            # The quota does the counting, so a capacity only has to leave room for it.
            if amount and float(planned[capacity] or 0) > host_queues.amount(amount):
                message = f"the host's {resource.name}={amount} leaves no room to preempt"
                yield Finding("capacity", FAULT, message, INSTALL)
            else:
                message = f"the quota {POOLS} counts the node's {real} of {resource.name}"
                yield Finding("capacity", OK, message)
        elif amount and not re.fullmatch(r"[0-9]+(\.[0-9]*)?", amount):
            yield Finding("capacity", FAULT, f"{resource.name}={amount} is not a number", INSTALL)
        elif amount and float(amount) == real:
            yield Finding("capacity", OK, message)
        else:
            level = WARNING if amount and float(amount) < real else FAULT
            yield Finding("capacity", level, message, INSTALL)


def _not_yet_offered(ours: Sequence[str], cell: Cell, journal: Journal) -> Iterator[Finding]:
    """Names the attributes that this host could offer, and does not."""
    for name in ATTRIBUTES if ours else ():
        if name not in ours and not offers.is_sites_own(name, cell, journal):
            yield Finding("models", WARNING, f"this host does not offer {name} yet", INSTALL)


def _host_attributes(
    host: str, devices: Sequence[Offer], ours: Sequence[str], cell: Cell
) -> Finding:
    stated = {name: Capacity(name, host).read(cell) for name in ATTRIBUTES if name in ours}
    if not stated:
        return Finding("models", OK, "gpuclaim offers no model or memory on this host", INSTALL)
    real = {name: ATTRIBUTES[name].value(devices) for name in stated}
    if stated != real:
        message = f"Grid Engine offers {_words(stated)}, and the node has {_words(real)}"
        return Finding("models", FAULT, message, INSTALL)
    if len(names := sorted({device.model or "unknown" for device in devices})) > 1:
        message = (
            f"this host has {' and '.join(names)}, so it offers no {MODEL.name}, "
            f"and its lowest {MEMORY.name} and {CAPABILITY.name}"
        )
        return Finding("models", OK, message, f"to offer each: {INSTALL} --queue-per-model")
    return Finding("models", OK, f"Grid Engine offers {_words(stated)}")


def _model_queues(
    host: str,
    queues: Mapping[str, str],
    devices: Sequence[Offer],
    ours: Sequence[str],
    config: Config,
    cell: Cell,
) -> Iterator[Finding]:
    here = cell.queues_by_host[host]
    for queue, model in queues.items():
        real = model_queues.queue_values(model, devices, config, ours)
        offered = model_queues.offered_by(queue, host, cell) if queue in here else {}
        stated = {name: offered.get(name) for name in {*real, *ATTRIBUTES.keys() & ours}}
        if stated == {name: real.get(name) for name in stated}:
            yield Finding("models", OK, f"{queue} offers {_words(real)}")
        else:
            message = f"{queue} offers {_words(stated)}, and the node has {_words(real)}"
            yield Finding("models", FAULT, message, INSTALL)
    for model in sorted({d.model for d in devices if d.model} - set(queues.values())):
        yield Finding("models", WARNING, f"no queue offers this host's {model}", INSTALL)


def _words(values: Mapping[str, str | None]) -> str:
    return ",".join(f"{name}={value}" for name, value in sorted(values.items()) if value) or "none"
