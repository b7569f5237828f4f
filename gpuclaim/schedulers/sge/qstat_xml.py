"""Asks qmaster what a job requested, by `qstat -j ID -xml`, where execd's file cannot be read.

An XML parser would often reject the document, which embeds the job's variables raw. But `<` is
escaped in all of them, so every tag is qstat's own, and the few that matter can be picked out.
"""

import re

from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError
from gpuclaim.schedulers.sge.programs import Programs
from gpuclaim.schedulers.sge.request import (
    ALL_TASKS,
    NO_RERUN,
    OTHER_TASKS,
    HardRequest,
    JobRequest,
    ParallelEnvironment,
)
from gpuclaim.schedulers.sge.spool import Spool


def decode(document: str) -> JobRequest:
    owner, may_rerun = _owner(document), f"<JB_restart>{NO_RERUN}<" not in document
    requests = _hard_requests(document)
    return JobRequest(owner, requests, may_rerun=may_rerun, context=context(document))


def context(document: str) -> dict[str, str]:
    """Returns what `-ac` has set."""
    listed = document.partition("<JB_context>")[2].partition("</JB_context>")[0]
    pattern = r"<VA_variable>([^<]*)</VA_variable>\s*(?:<VA_value>([^<]*))?"
    return dict(re.findall(pattern, listed))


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


def ask(programs: Programs, spool: Spool, gpu_complex: str, deadline: Deadline) -> JobRequest:
    """Returns what was submitted, with the parallel environment's settings if they matter."""
    number = spool.job_and_task.partition(".")[0]
    requested = decode(programs.ask_qmaster(["qstat", "-j", number, "-xml"], deadline))
    requests = requested.requests_for(gpu_complex)
    decide_count = any(request.scope == OTHER_TASKS for request in requests)
    if not (requests and spool.granted and (decide_count or len(spool.granted) > 1)):
        return requested
    shown = programs.ask_qmaster(["qconf", "-sp", spool.parallel_environment], deadline)
    if not (parallel := decode_parallel_environment(shown)) and decide_count:
        raise SchedulerError(f"qconf does not show the parallel environment: {shown.strip()}")
    return requested._replace(parallel=parallel)


def decode_parallel_environment(shown: str) -> ParallelEnvironment | None:
    """Returns the settings that `qconf -sp` shows, or None if it has failed."""
    flags = {key: word == "TRUE" for key, word in re.findall(r"(?m)^(\w+) +(TRUE|FALSE)\b", shown)}
    if "control_slaves" not in flags:
        return None
    keys = ("control_slaves", "job_is_first_task", "ign_sreq_on_mhost")
    return ParallelEnvironment(*(flags.get(key, False) for key in keys))
