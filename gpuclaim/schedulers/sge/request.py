"""What a job requested, and what Grid Engine debited for that."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from gpuclaim.base.errors import RequestError, SchedulerError

PER_SLOT, PER_JOB, PER_HOST = "slot", "job", "host"
KINDS = {"1": PER_SLOT, "true": PER_SLOT, "2": PER_JOB, "3": PER_HOST}
# Open Cluster Scheduler lets a parallel job ask differently for its master task and the others.
ALL_TASKS, MASTER_TASK, OTHER_TASKS = "0", "1", "2"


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


class Submission(NamedTuple):
    """Who submitted a job, and what they asked for."""

    owner: str
    requests: list[HardRequest]

    def requests_for(self, name: str) -> list[ComplexRequest]:
        """Returns the requests for the complex with exactly this name."""
        found = []
        for request in (request for request in self.requests if request.name == name):
            if not (per := KINDS.get(request.consumable.lower())):
                raise RequestError(f"the complex {name} is not consumable; fix it with `qconf -mc`")
            found.append(ComplexRequest(_amount(request), per, request.scope))
        if len({request.scope for request in found}) < len(found):
            raise SchedulerError(f"qstat's answer has the request for {name} twice")
        return found


def debited(
    requests: Sequence[ComplexRequest], slots_by_host: Sequence[int]
) -> tuple[float, float]:
    """Returns what the scheduler took from this host, the first, and from all the others."""
    local_slots, *remote_slots = slots_by_host
    here = elsewhere = 0.0
    for amount, per, scope in requests:
        master, others = scope != OTHER_TASKS, scope != MASTER_TASK
        if per == PER_SLOT:
            here += amount if master else 0
            here += amount * (local_slots - 1) if others else 0
            elsewhere += amount * sum(remote_slots) if others else 0
        else:
            here += amount if master or (per == PER_HOST and local_slots > 1) else 0
            elsewhere += amount * len(remote_slots) if others and per == PER_HOST else 0
    return here, elsewhere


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
