"""Notices Xids, ECC errors and lost GPUs, and reports the first of each kind on each GPU."""

from collections.abc import Iterator, Mapping

from gpuclaim.base.errors import Problem
from gpuclaim.claims import log
from gpuclaim.claims.faults import Fault
from gpuclaim.claims.record import AnyClaim, JobClaim, is_shared
from gpuclaim.claims.usage import MOST_FAULTS
from gpuclaim.monitor.launch import MonitorOrders
from gpuclaim.monitor.owner import Owner
from gpuclaim.node import xids
from gpuclaim.node.nvml import health
from gpuclaim.node.nvml.monitor import WatchedGpu


class FaultWatch:
    """The faults of one claim's GPUs. It hears of Xids from the moment that it is made."""

    def __init__(
        self, claim: AnyClaim, orders: MonitorOrders, gpus: Mapping[str, WatchedGpu], owner: Owner
    ) -> None:
        self._claim, self._labels, self._gpus, self._owner = claim, orders.labels, gpus, owner
        self._ecc_errors = dict(orders.ecc_errors)
        self._problems: dict[str, Problem] = {}
        self._seen: dict[object, Fault] = {}
        self._messages: dict[object, str] = {}
        for gpu in gpus.values():
            gpu.listen()

    def look(self) -> None:
        for uuid, gpu in self._gpus.items():
            for fault in self._new_on(uuid, gpu):
                self._note(fault)

    def records(self) -> list[Fault]:
        return [
            fault._replace(was_told=self._messages[key] not in self._owner.untold)
            for key, fault in self._seen.items()
        ]

    def _new_on(self, uuid: str, gpu: WatchedGpu) -> Iterator[Fault]:
        label = self._labels[uuid]
        yield from (Fault.of_xid(uuid, label, xid) for xid in gpu.new_xids())
        errors, problem = gpu.errors_and_fault()
        is_new = problem and problem != self._problems.get(uuid)
        if errors and errors > self._ecc_errors[uuid]:
            self._ecc_errors[uuid] = errors
            if not problem:
                yield Fault.of_problem(uuid, label, health.contained(errors))
        if problem and is_new:
            self._problems[uuid] = problem
            yield Fault.of_problem(uuid, label, problem)

    def _note(self, fault: Fault) -> None:
        # A program's own faults must leave room for the hardware's.
        room = MOST_FAULTS if fault.blame == xids.HARDWARE else MOST_FAULTS // 2
        if earlier := self._seen.get(fault.key):
            self._seen[fault.key] = fault._replace(times=earlier.times + 1)
        elif len(self._seen) < room:
            self._seen[fault.key] = fault
            self._messages[fault.key] = fault.for_owner(is_shared(self._claim, fault.uuid))
            if isinstance(self._claim, JobClaim):
                log.write(self._claim, fault.for_log())
            if not self._claim.parents:  # Otherwise the claim around this one says it.
                self._owner.tell(self._messages[fault.key])
