"""A host's resource map: its ids, and whether they name the host's GPUs."""

from collections.abc import Sequence

from gpuclaim.admin.findings import FAULT, OK, WARNING, Finding
from gpuclaim.base.errors import GpuClaimError
from gpuclaim.base.text import comma_list
from gpuclaim.claims.availability import Rules, assess
from gpuclaim.config import Config
from gpuclaim.node.gpus import Gpu
from gpuclaim.node.names import select_named
from gpuclaim.schedulers.sge import map_ids, qconf


def ids(name: str, host: str) -> list[str]:
    return map_ids.parse(qconf.show("-se", host).get("complex_values", ""), name)


def examine(host: str, node: Sequence[Gpu], config: Config) -> Finding:
    """Checks that each id names a GPU that jobs may have, and that each such GPU has an id."""
    listed, remedy = ids(config.complex, host), f"correct the ids with `qconf -me {host}`"
    offered = [s.gpu for s in assess(node, [], Rules.as_configured(config)) if s.is_offered]
    named = []
    for each in listed:
        try:
            (gpu,) = select_named([map_ids.gpu_name(each)], node)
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
