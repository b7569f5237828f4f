"""What a job requested, and what Grid Engine counted for that."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import NamedTuple

from gpuclaim.base.errors import RequestError, SchedulerError, SetUpError
from gpuclaim.config import Config

PER_SLOT, PER_JOB, PER_HOST = "slot", "job", "host"
COUNTED_PER = {"1": PER_SLOT, "true": PER_SLOT, "2": PER_JOB, "3": PER_HOST}
# Open Cluster Scheduler lets a parallel job ask differently for its master task and the others.
ALL_TASKS, MASTER_TASK, OTHER_TASKS = "0", "1", "2"
QUEUES_VARIABLE = "GPUCLAIM_QUEUES"
"""Tells a job's first task on a host of its slots there, as in "all.q.v100:1/all.q.a100:2"."""
FLAGS_VARIABLE = "GPUCLAIM_RUN_FLAGS"
"""Tells that task the master's claim id and which of these hold, with slashes between.

The shepherd hook reads it too.
"""
FIRST_RUN, GIVES_WAY, RERUNS, BY_UUID = "first-run", "gives-way", "reruns", "by-uuid"
NO_RERUN = 2
"""A job's JB_restart after `-r n`."""


class ComplexRequest(NamedTuple):
    """A job's request for one consumable: so much for each slot, host or job."""

    amount: float
    per: str
    scope: str = ALL_TASKS


class HardRequest(NamedTuple):
    """One `-l NAME=VALUE` of a job's, in the words of qstat's XML."""

    name: str
    amount: str
    consumable: str
    scope: str = ALL_TASKS
    text: str = ""
    """The value as it was typed. Only that means anything for a string."""


class ParallelEnvironment(NamedTuple):
    """The settings of a job's parallel environment that bear on its GPUs."""

    control_slaves: bool = True
    job_is_first_task: bool = True
    ignores_others_on_master: bool = False
    """Open Cluster Scheduler's ign_sreq_on_mhost."""


class HostShare(NamedTuple):
    """A job's part of one host."""

    slots: int
    is_master: bool


class Granted(NamedTuple):
    """A job's slots in one queue on one host."""

    host: str
    slots: int
    queue: str


class JobRequest(NamedTuple):
    """Who submitted a job, and what they asked for."""

    owner: str
    requests: list[HardRequest]
    parallel: ParallelEnvironment | None = None
    """None if the job has none, or its settings are not known."""
    granted: Sequence[Granted] = ()
    """Where it runs, the master's queue first. Only execd's file of the job tells that."""
    may_rerun: bool = True
    """False after `-r n`."""
    context: Mapping[str, str] = MappingProxyType({})
    """What `-ac` has set."""

    def requests_for(self, name: str) -> list[ComplexRequest]:
        """Returns the requests for the complex with exactly this name."""
        found = []
        for request in (request for request in self.requests if request.name == name):
            if not (per := COUNTED_PER.get(request.consumable.lower())):
                raise SetUpError(f"the complex {name} is not consumable; fix it with `qconf -mc`")
            found.append(ComplexRequest(_amount(request), per, request.scope))
        if len({request.scope for request in found}) < len(found):
            raise SchedulerError(f"qstat's answer has the request for {name} twice")
        return found


def never_ran_key(job: str) -> str:
    """Returns the name in a job's context which says that only its prolog has run so far."""
    return f"gpuclaim_never_ran.{job.partition('.')[2]}"  # An array's tasks share one context.


def shares(granted: Sequence[Granted]) -> dict[str, HostShare]:
    """Returns each host's share, from the slots in each queue instance. The master comes first."""
    slots: dict[str, int] = {}
    for host, count, _ in granted:
        slots[host] = slots.get(host, 0) + count
    return {host: HostShare(count, host == granted[0].host) for host, count in slots.items()}


def queue_shares(granted: Sequence[Granted], host: str) -> list[tuple[str, HostShare]]:
    """Returns the job's share of each of its queues on one host."""
    here = (row for row in granted if row.host == host)
    return [(row.queue, HostShare(row.slots, row is granted[0])) for row in here]


def gpus(requested: JobRequest, share: HostShare, config: Config) -> int:
    """Returns how many GPUs the job gets on one host."""
    default = ComplexRequest(config.complex_default, config.complex_default_per)
    requests = requested.requests_for(config.complex) or [default]
    return whole_number(counted(requests, share, requested.parallel), share.slots, config.complex)


def counted(
    requests: Sequence[ComplexRequest], share: HostShare, parallel: ParallelEnvironment | None
) -> float:
    """Returns what the scheduler took from one host."""
    total = 0.0
    for amount, per, scope in requests:
        tasks = _tasks_in_scope(scope, share, parallel or ParallelEnvironment())
        if per == PER_SLOT:
            total += amount * tasks
        elif tasks and (per == PER_HOST or share.is_master):
            total += amount
    return total


def _tasks_in_scope(scope: str, share: HostShare, parallel: ParallelEnvironment) -> int:
    """Returns for how many of the job's tasks on the host a request counts."""
    if scope == MASTER_TASK:
        return 1 if share.is_master else 0
    if scope == ALL_TASKS or not share.is_master:
        return share.slots
    if parallel.ignores_others_on_master:
        return 0
    return share.slots - 1 if parallel.job_is_first_task else share.slots


def whole_number(amount: float, slots: int, name: str) -> int:
    """Returns the amount as a number of GPUs, or raises RequestError if it is a fraction."""
    # qstat prints six decimals, so a third for each of three slots comes to 0.999999.
    count = round(amount)
    if not math.isclose(amount, count, abs_tol=1e-6 * slots) or (amount and not count):
        raise RequestError(f"the request for {name} comes to {amount:g} GPUs; ask for whole GPUs")
    return count


def _amount(request: HardRequest) -> float:
    name, text = request.name, request.amount
    try:
        amount = float(text)
    except ValueError:
        raise SchedulerError(f"qstat gives {text!r} as the amount of {name}") from None
    if not 0 <= amount < 1e6:
        raise RequestError(f"{name}={text} is not a number of GPUs")
    return amount
