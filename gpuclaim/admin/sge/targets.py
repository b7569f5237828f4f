"""Which hosts an install is for, and which of those have GPUs."""

from collections.abc import Collection, Mapping, Sequence

from gpuclaim.admin.node_setup import NodeFacts
from gpuclaim.admin.sge import exec_hosts
from gpuclaim.base.errors import RequestError
from gpuclaim.base.text import short_host
from gpuclaim.config import Config
from gpuclaim.hosts import names
from gpuclaim.node.gpus import NO_LIBRARY, NO_MODULE
from gpuclaim.schedulers.sge import qconf, queues


def hosts_by_queue(wanted_queues: Sequence[str], wanted: Sequence[str]) -> dict[str, list[str]]:
    """Returns the full names of each queue's wanted hosts, or of all if none is named."""
    existing = qconf.lines("-sql")
    for queue in wanted_queues:
        if queue not in existing:
            raise RequestError(f"there is no queue {queue!r}; there are {', '.join(existing)}")
    members = {queue: queues.hosts(queue) for queue in wanted_queues}
    everywhere = dict.fromkeys(host for hosts in members.values() for host in hosts)
    chosen = choose(everywhere, wanted, " or ".join(wanted_queues))
    return {queue: [host for host in hosts if host in chosen] for queue, hosts in members.items()}


def choose(members: Collection[str], wanted: Sequence[str], owner: str) -> set[str]:
    """Returns the members that are wanted. A host group may have other hosts too."""
    chosen = set()
    words = list(filter(None, names.split(text.replace(" ", ",") for text in wanted)))
    for word in words:
        named = set(map(short_host, names.expand([word], "sge")))
        if not (matches := {host for host in members if short_host(host) in named}):
            raise RequestError(f"{word!r} is not a host of {owner}; they are {', '.join(members)}")
        chosen |= {word} if word in members else matches
    return chosen if words else set(members)


def left_out(
    nodes: Mapping[str, NodeFacts | None], config: Config
) -> tuple[list[str], dict[str, NodeFacts]]:
    """Returns lines on the hosts that have nothing to offer, and those that may only be broken."""
    offering = {host for _, host in queues.with_gpus(config)} if nodes else set()
    lines, doubtful = [], {}
    for host, node in nodes.items():
        # A node that shares its image with GPU nodes has the library, but cannot load the module.
        excuses = (NO_LIBRARY,) if host in offering else (NO_LIBRARY, NO_MODULE)
        if not node or (node["error"] in excuses and not exec_hosts.has_gpu_on_bus(host)):
            lines.append(f"{host}: left out, since it has no GPU")
        else:
            lines.append(f"{host}: left out, since it has no usable GPU")
            if node["error"]:
                doubtful[host] = node
        if host in offering:
            lines.append(f"Warning: Grid Engine offers GPUs on {host} all the same; set them to 0.")
    return lines, doubtful
