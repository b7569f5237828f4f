"""Which of the free GPUs a request gets."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuclaim.base.deadline import Deadline
from gpuclaim.node.gpus import Gpu
from gpuclaim.node.probe import Probe

_LINKS_TIME = 4.0
_FLAT_OUT_PERCENT = 90


Links = Mapping[str, Mapping[str, int]]
"""How well each two GPUs are linked, by bus id."""
Scores = Sequence[Sequence[int]]
Group = tuple[int, ...]

# 8 GPUs can be paired in 105 ways, and 16 in two million.
_MOST_FOR_FULL_SEARCH = 8
# For a single GPU, the others are divided once for each choice and each of these sizes.
_MOST_FOR_LOOKING_AHEAD, _USUAL_SIZES = 16, (2, 4, 8)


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
    """Chooses well-connected GPUs, and leaves well-connected ones for those who come next."""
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


def best_group(scores: Scores, size: int) -> Group:
    """Returns the `size` GPUs to take, as positions in `scores`.

    `scores` is a symmetric table of how well each two GPUs are linked. The GPUs are divided into
    groups of that size, so that the links inside the groups add up to the most. The best one wins.
    """
    if size == 1:
        return (_least_missed(scores),)
    return max(_full_groups(scores, size), key=lambda group: _worth(scores, group))


def _least_missed(scores: Scores) -> int:
    """Returns the GPU without which the others still make the best groups.

    So single GPUs use up a group that is broken already, before they break another.
    """
    everyone = range(len(scores))
    if len(scores) > _MOST_FOR_LOOKING_AHEAD:
        return min(everyone, key=lambda one: sorted(scores[one], reverse=True))

    def worth_without(one: int) -> int:
        others = [other for other in everyone if other != one]
        rest = [[scores[row][column] for column in others] for row in others]
        sizes = (size for size in _USUAL_SIZES if size <= len(rest))
        return sum(_worth(rest, group) for size in sizes for group in _full_groups(rest, size))

    return max(everyone, key=worth_without)


def _full_groups(scores: Scores, size: int) -> list[Group]:
    divide = _divide_exactly if len(scores) <= _MOST_FOR_FULL_SEARCH else _divide_roughly
    return sorted(group for group in divide(scores, size) if len(group) == size)


def _worth(scores: Scores, group: Group) -> int:
    """Returns the total score of the links inside a group."""
    return sum(scores[one][other] for one, other in itertools.combinations(group, 2))


def _divide_exactly(scores: Scores, size: int) -> list[Group]:
    """Returns the best division into groups of `size` and a remainder, by trying them all."""

    @functools.cache
    def best(rest: Group) -> tuple[int, list[Group]]:
        if not rest:
            return 0, []
        options = []
        # The first GPU goes into a full group, or into the remainder if there is one.
        for length in filter(None, (size, len(rest) % size)):
            for partners in itertools.combinations(rest[1:], length - 1):
                group = (rest[0], *partners)
                worth, groups = best(tuple(one for one in rest if one not in group))
                options.append((worth + _worth(scores, group), [group, *groups]))
        return max(options, key=lambda option: option[0])

    return best(tuple(range(len(scores))))[1]


def _divide_roughly(scores: Scores, size: int) -> list[Group]:
    """Returns a good division into groups of `size` and a remainder, without trying them all.

    It grows each group greedily, then swaps members between groups while that helps.
    """

    def pull(one: int, group: Sequence[int]) -> int:
        """Returns the total score of the links from one GPU to a group."""
        return sum(scores[one][other] for other in group)

    rest, groups = list(range(len(scores))), []
    while rest:
        group = [rest.pop(0)]
        while rest and len(group) < size:
            group.append(max(rest, key=functools.partial(pull, group=group)))
            rest.remove(group[-1])
        groups.append(group)

    improved = True
    while improved:
        improved = False
        for left, right in itertools.combinations(groups, 2):
            for i, j in itertools.product(range(len(left)), range(len(right))):
                one, other = left[i], right[j]
                after = pull(one, right) + pull(other, left) - 2 * scores[one][other]
                if after > pull(one, left) + pull(other, right):
                    left[i], right[j] = other, one
                    improved = True
    return [tuple(sorted(group)) for group in groups]
