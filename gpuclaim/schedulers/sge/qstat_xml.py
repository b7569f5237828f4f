"""Reads a job's owner and requests from `qstat -j ID -xml`.

An XML parser would often reject the document, which embeds the job's variables raw. But `<` is
escaped in all of them, so every tag is qstat's own, and the few that matter can be picked out.
"""

import re

from gpuclaim.base.errors import SchedulerError
from gpuclaim.schedulers.sge.request import ALL_TASKS, HardRequest, Submission


def decode(document: str) -> Submission:
    return Submission(_owner(document), _hard_requests(document))


def _owner(document: str) -> str:
    if "<unknown_jobs" in document:
        raise SchedulerError("qmaster no longer knows the job")
    check_is_answer(document)
    return document.partition("<JB_owner>")[2].partition("<")[0]


def check_is_answer(document: str) -> None:
    """Raises SchedulerError if qstat failed, which its status hides."""
    if "<djob_info" in document and re.search(r"<JB_owner>[^<]+<", document):
        return
    words = re.findall(r"<AN_text>([^<]*)<", document) or [re.sub(r"<[^<>]*>", " ", document)]
    said = " ".join(" ".join(words).split())[:300]
    if "submit" in said:
        remedy = "make this node a submit host with `qconf -as`"
    else:
        remedy = "check that qmaster is up"
    raise SchedulerError(f"qstat could not ask qmaster ({said or 'no output'}); {remedy}")


def _hard_requests(document: str) -> list[HardRequest]:
    """Returns the hard requests, in any flavour's layout.

    Flavours wrap a request in `qstat_l_requests`, in `element` or in nothing at all, so only
    CE_name marks where one starts.
    """
    if "</djob_info>" not in document:
        raise SchedulerError("qstat's answer is cut short")
    found: list[dict[str, str]] = []
    scope, hard = ALL_TASKS, False
    for tag, text in re.findall(r"<(/?(?:CE|JB|JRS)_\w+)>([^<]*)", document):
        if tag.endswith("_hard_resource_list"):
            hard = not tag.startswith("/")
        elif tag == "JRS_scope":
            scope = text.strip()
        elif hard and tag == "CE_name":
            found.append({tag: text.strip(), "scope": scope})
        elif hard and found:
            found[-1].setdefault(tag, text.strip().replace("&amp;", "&"))
    # An amount is not CE_stringval, which is the text as typed, and may be 0x2, 010 or TRUE.
    fields = ("CE_name", "CE_doubleval", "CE_consumable", "scope", "CE_stringval")
    return [HardRequest(*(entry.get(field, "") for field in fields)) for entry in found]
