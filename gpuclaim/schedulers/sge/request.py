"""Reads a job's request from `qstat -j ID -xml`, and works out what it was debited.

The document as a whole is often malformed, since it embeds the job's variables raw. But `<` is
escaped in all of them, so the one element that matters can be cut out safely and parsed alone.
"""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple
from xml.etree import ElementTree

from gpuclaim.base.errors import RequestError, SchedulerError

PER_SLOT, PER_JOB, PER_HOST = "slot", "job", "host"
_KINDS = {"1": PER_SLOT, "true": PER_SLOT, "2": PER_JOB, "3": PER_HOST}
# Open Cluster Scheduler lets a parallel job ask differently for its master task and the others.
ALL_TASKS, MASTER_TASK, OTHER_TASKS = "0", "1", "2"
_UNPRINTABLE = re.compile(rb"[^ -~\n]|&")


class Request(NamedTuple):
    amount: float
    per: str
    scope: str = ALL_TASKS


def read_owner(document: bytes) -> str:
    """It raises SchedulerError unless the document describes a job: qstat exits 0 regardless."""
    if b"<djob_info" in document and (owner := re.search(rb"<JB_owner>([^<]+)<", document)):
        return owner[1].decode(errors="replace")
    if b"<unknown_jobs" in document:
        raise SchedulerError("qmaster no longer knows the job")
    words = re.findall(rb"<AN_text>([^<]*)<", document) or [re.sub(rb"<[^<>]*>", b" ", document)]
    said = " ".join(b" ".join(words).decode(errors="replace").split())[:300]
    if "submit" in said:
        remedy = "make this node a submit host with `qconf -as`"
    else:
        remedy = "check that qmaster is up"
    raise SchedulerError(f"qstat could not ask qmaster ({said or 'no output'}); {remedy}")


def read_requests(document: bytes, name: str) -> list[Request]:
    """The hard requests for the complex with exactly this name."""
    requests = []
    for scope, resources in _hard_lists(document):
        for entry in _entries(resources):
            if entry["CE_name"] != name:
                continue
            if not (per := _KINDS.get(entry.get("CE_consumable", "").lower())):
                raise RequestError(f"the complex {name} is not consumable; fix it with `qconf -mc`")
            requests.append(Request(_amount(entry, name), per, scope))
    return requests


def debited(requests: Sequence[Request], slots_by_host: Sequence[int]) -> tuple[float, float]:
    """What the scheduler took from this host, the first, and from all the others together."""
    local_slots, *remote_slots = slots_by_host
    here = elsewhere = 0.0
    for amount, per, scope in requests:
        master, others = scope != OTHER_TASKS, scope != MASTER_TASK
        if per == PER_SLOT:
            here += amount * (master + others * (local_slots - 1))
            elsewhere += amount * others * sum(remote_slots)
        else:
            here += amount * (master or (per == PER_HOST and local_slots > 1))
            elsewhere += amount * (per == PER_HOST and others) * len(remote_slots)
    return here, elsewhere


def whole_number(amount: float, slots: int, name: str) -> int:
    # qstat prints six decimals, so a third for each of three slots comes to 0.999999.
    count = round(amount)
    if not math.isclose(amount, count, abs_tol=1e-6 * slots) or (amount and not count):
        raise RequestError(f"the request for {name} comes to {amount:g} GPUs; ask for whole GPUs")
    return count


def _hard_lists(document: bytes) -> Iterator[tuple[str, ElementTree.Element]]:
    if (resources := _cut_out(document, "JB_hard_resource_list")) is not None:
        yield ALL_TASKS, resources
    if (sets := _cut_out(document, "JB_request_set_list")) is not None:
        for request_set in sets.iter():
            if (resources := request_set.find("JRS_hard_resource_list")) is not None:
                yield request_set.findtext("JRS_scope", ALL_TASKS).strip(), resources


def _cut_out(document: bytes, tag: str) -> ElementTree.Element | None:
    opening, closing = f"<{tag}>".encode(), f"</{tag}>".encode()
    _, found, rest = document.partition(opening)
    if not found:
        return None
    content, closed, rest = rest.partition(closing)
    if opening in rest:
        raise SchedulerError(f"qstat's answer has {tag} twice")
    try:
        return ElementTree.fromstring(opening + _UNPRINTABLE.sub(b" ", content) + closed)
    except ElementTree.ParseError as error:
        raise SchedulerError(f"cannot read {tag} in qstat's answer: {error}") from None


def _entries(resources: ElementTree.Element) -> list[dict[str, str]]:
    """Flavours wrap each request in `qstat_l_requests`, in `element`, or in nothing at all."""
    entries: list[dict[str, str]] = []
    for field in resources.iter():
        if field.tag == "CE_name":
            entries.append({})
        if entries:
            entries[-1].setdefault(field.tag, (field.text or "").strip())
    return entries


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
