"""Which of the free GPUs a request gets."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuclaim.base.deadline import Deadline
from gpuclaim.node.gpus import Gpu
from gpuclaim.node.probe import Probe

_LINKS_TIME = 4.0
_FLAT_OUT_PERCENT = 90


Links = Mapping[str, Mapping[str, int]]
"""How well each two GPUs are linked, by bus id."""


class Policy(NamedTuple):
    """One of `config.POLICIES`, with what it has to know of the node."""

    name: str
    links: Links

    @staticmethod
    def named(name: str, probe: Probe, deadline: Deadline) -> "Policy":
        """Returns the policy. Only `topology` asks the driver for the links."""
        return Policy(name, probe.links(deadline.within(_LINKS_TIME)) if name == "topology" else {})

    @property
    def choose_outside_lock(self) -> bool:
        """Whether it can take so long to pick that others should not have to wait."""
        return self.name == "topology"

    def pick(self, free: Sequence[Gpu], count: int) -> list[Gpu]:
        """Returns `count` of the free GPUs. There must be that many. Ties go by PCI order."""
        return _PICKERS[self.name](_without_flat_out(free, count), count, self.links)


def _first(free: list[Gpu], count: int, links: Links) -> list[Gpu]:
    return free[:count]


def _most_memory(free: list[Gpu], count: int, links: Links) -> list[Gpu]:
    return sorted(free, key=lambda gpu: -(gpu.memory_free or 0))[:count]


def _best_linked(free: list[Gpu], count: int, links: Links) -> list[Gpu]:
    from gpuclaim.claims.topology import best_group

    if count in (0, len(free)):
        return free[:count]
    scores = [[links.get(one.bus_id, {}).get(other.bus_id, 0) for other in free] for one in free]
    return [free[position] for position in best_group(scores, count)]


_PICKERS = {"pci": _first, "memory": _most_memory, "topology": _best_linked}


def runs_flat_out(gpu: Gpu) -> bool:
    """Whether the GPU's utilisation is near 100%.

    On a free GPU that may be work that the driver does not list, as from another container. It may
    also be a figure that lags, or the driver scrubbing memory, so the GPU still serves.
    """
    return (gpu.utilization or 0) >= _FLAT_OUT_PERCENT


def _without_flat_out(free: Sequence[Gpu], count: int) -> list[Gpu]:
    """Leaves out the GPUs that run flat out, as far as `count` others remain."""
    flat_out = list(filter(runs_flat_out, free))
    shortfall = max(0, count - (len(free) - len(flat_out)))
    return [gpu for gpu in free if gpu not in flat_out[shortfall:]]
