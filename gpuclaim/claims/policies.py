"""Which of the free GPUs a request gets."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuclaim.base.deadline import Deadline
from gpuclaim.node.gpus import Gpu
from gpuclaim.node.probe import Probe

_LINKS_TIME = 4.0


class Policy(NamedTuple):
    name: str
    links: Mapping[str, Mapping[str, int]]
    """How well each two GPUs are linked, by bus id. Only `topology` has them."""

    @staticmethod
    def named(name: str, probe: Probe, deadline: Deadline) -> "Policy":
        return Policy(name, probe.links(deadline.within(_LINKS_TIME)) if name == "topology" else {})

    @property
    def costly(self) -> bool:
        return self.name == "topology"

    def pick(self, free: Sequence[Gpu], count: int) -> list[Gpu]:
        """`count` of them, or none if there are too few. Ties go by PCI order."""
        if len(free) < count:
            return []
        if self.name == "memory":
            return sorted(free, key=lambda gpu: -(gpu.memory_free or 0))[:count]
        if self.name == "topology" and 0 < count < len(free):
            from gpuclaim.claims.topology import best_group

            rows = [self.links.get(gpu.bus_id, {}) for gpu in free]
            scores = [[row.get(gpu.bus_id, 0) for gpu in free] for row in rows]
            return [free[position] for position in best_group(scores, count)]
        return list(free[:count])
