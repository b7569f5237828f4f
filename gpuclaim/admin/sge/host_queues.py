"""What the site's own queues on one host do with GPUs: which offer them, and which give way."""

import re
from collections.abc import Mapping

from gpuclaim.admin.sge.cell_state import SUBORDINATES, Cell
from gpuclaim.admin.sge.journal import Journal
from gpuclaim.admin.sge.settings import Capacity, QueueValue
from gpuclaim.schedulers.sge import qconf
from gpuclaim.schedulers.sge.qconf import pairs, unless_none


class HostQueues:
    """It leaves out gpuclaim's changes, and its `copies`, which come with their originals."""

    def __init__(
        self, host: str, gpu: str, copies: Mapping[str, str], cell: Cell, journal: Journal
    ) -> None:
        self.host, self._cell, self._journal = host, cell, journal
        self.names = sorted(set(cell.queues_by_host[host]).difference(copies))
        self.capacity = Capacity(gpu, host).read(cell)
        stated = {queue: self.offered(queue).get(gpu) for queue in self.names}
        self.limits = {queue: amount(text) for queue, text in stated.items() if text}
        """The number of GPUs in each queue that states one."""
        is_for_all = self.capacity or Capacity(gpu, "global").read(cell)
        self.counts_in_queues = not is_for_all and any(self.limits.values())
        """Whether only the queues that state a number have any GPUs."""
        # Without the journal, a queue that was copied looks like one that never had GPUs.
        offering = (q for q in self.names if self.limits.get(q, not self.counts_in_queues))
        self.with_gpus = sorted({*offering, *copies.values()} & {*self.names}) or self.names

    def setting(self, queue: str, key: str) -> str:
        own = self._journal.sites_value(QueueValue(queue, self.host, key), self._cell)
        return own or self._cell.inherited_value(queue, self.host, key)

    def offered(self, queue: str) -> dict[str, str]:
        return pairs(self.setting(queue, "complex_values"))

    def subordinates(self, queue: str) -> dict[str, str]:
        """Returns each queue that this one suspends, with the number of slots that takes, if any.

        The setting is such as "low.q=1,other.q", or "slots=8(low.q:0:sr)" for one job at a time.
        """
        text = unless_none(self.setting(queue, SUBORDINATES)) or ""
        if slot_wise := re.match(r"slots=[0-9]+\((.*)\)", text):
            return {entry.partition(":")[0]: "" for entry in re.split(r"[\s,]+", slot_wise[1])}
        return dict(re.findall(r"([^\s,=]+)=?([0-9]*)", text))

    def is_slot_wise(self, queue: str) -> bool:
        return "(" in self.setting(queue, SUBORDINATES)

    def preemption(self) -> dict[str, list[str]]:
        """Returns, for each GPU queue that has any, the GPU queues below it.

        Two that suspend each other only take turns, and neither is below the other.
        """
        reach = {queue: self._all_below(queue) for queue in self.with_gpus}
        below = {
            queue: [low for low in self.with_gpus if low in lower and queue not in reach[low]]
            for queue, lower in reach.items()
        }
        return {queue: lower for queue, lower in below.items() if lower}

    def frees_gpus_when_suspended(self, queue: str) -> bool:
        """Whether the site has its own way to end or requeue the jobs that are suspended there."""
        method = unless_none(self.setting(queue, "suspend_method")) or ""
        environments = (unless_none(self.setting(queue, "ckpt_list")) or "").replace(",", " ")
        return bool(re.search("/|KILL|TERM", method)) or any(
            "x" in qconf.show("-sckpt", name)["when"] for name in environments.split()
        )

    def _all_below(self, queue: str) -> set[str]:
        """Only slot-wise lists form a tree, in which a queue is above all its descendants."""
        found = [queue]
        for each in found:
            if each != queue and not (self.is_slot_wise(queue) and self.is_slot_wise(each)):
                continue
            found += (q for q in self.subordinates(each) if q in self.names and q not in found)
        return set(found[1:])


def amount(text: str | None) -> float:
    """Reads a number of GPUs. What is no number counts as none."""
    return float(text) if text and re.fullmatch(r"[0-9]+(\.[0-9]*)?", text) else 0
