"""Reads a job's request from `qstat -j ID -xml`, and works out what it was debited.

An XML parser would often reject the document, which embeds the job's variables raw. But `<` is
escaped in all of them, so every tag is qstat's own, and the few that matter can be picked out.
"""

import math
import re
from collections.abc import Sequence
from typing import NamedTuple

from gpuclaim.base.errors import RequestError, SchedulerError

PER_SLOT, PER_JOB, PER_HOST = "slot", "job", "host"
_KINDS = {"1": PER_SLOT, "true": PER_SLOT, "2": PER_JOB, "3": PER_HOST}
# Open Cluster Scheduler lets a parallel job ask differently for its master task and the others.
ALL_TASKS, MASTER_TASK, OTHER_TASKS = "0", "1", "2"


class ComplexRequest(NamedTuple):
    """A job's request for one consumable: so much for each slot, host or job."""

    amount: float
    per: str
    scope: str = ALL_TASKS


def read_owner(document: str) -> str:
    """Returns the job's owner. Raises SchedulerError if qstat failed, which its status hides."""
    if "<djob_info" in document and (owner := re.search(r"<JB_owner>([^<]+)<", document)):
        return owner[1]
    if "<unknown_jobs" in document:
        raise SchedulerError("qmaster no longer knows the job")
    words = re.findall(r"<AN_text>([^<]*)<", document) or [re.sub(r"<[^<>]*>", " ", document)]
    said = " ".join(" ".join(words).split())[:300]
    if "submit" in said:
        remedy = "make this node a submit host with `qconf -as`"
    else:
        remedy = "check that qmaster is up"
    raise SchedulerError(f"qstat could not ask qmaster ({said or 'no output'}); {remedy}")


def read_requests(document: str, name: str) -> list[ComplexRequest]:
    """Returns the hard requests for the complex with exactly this name."""
    requests = []
    for scope, entry in _hard_requests(document):
        if entry["CE_name"] != name:
            continue
        if not (per := _KINDS.get(entry.get("CE_consumable", "").lower())):
            raise RequestError(f"the complex {name} is not consumable; fix it with `qconf -mc`")
        requests.append(ComplexRequest(_amount(entry, name), per, scope))
    if len({request.scope for request in requests}) < len(requests):
        raise SchedulerError(f"qstat's answer has the request for {name} twice")
    return requests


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


def _hard_requests(document: str) -> list[tuple[str, dict[str, str]]]:
    """Returns each hard request's scope and fields.

    Flavours wrap a request in `qstat_l_requests`, in `element` or in nothing at all, so only
    CE_name marks where one starts.
    """
    if "</djob_info>" not in document:
        raise SchedulerError("qstat's answer is cut short")
    found: list[tuple[str, dict[str, str]]] = []
    scope, hard = ALL_TASKS, False
    for tag, text in re.findall(r"<(/?(?:CE|JB|JRS)_\w+)>([^<]*)", document):
        if tag.endswith("_hard_resource_list"):
            hard = not tag.startswith("/")
        elif tag == "JRS_scope":
            scope = text.strip()
        elif hard and tag == "CE_name":
            found.append((scope, {tag: text.strip()}))
        elif hard and found:
            found[-1][1].setdefault(tag, text.strip())
    return found


def _amount(entry: dict[str, str], name: str) -> float:
    # CE_stringval is the text as typed, which may be 0x2, 010 or TRUE.
    text = entry.get("CE_doubleval", "")
    try:
        amount = float(text)
    except ValueError:
        raise SchedulerError(f"qstat gives {text!r} as the amount of {name}") from None
    if not 0 <= amount < 1e6:
        raise RequestError(f"{name}={text} is not a number of GPUs")
    return amount
