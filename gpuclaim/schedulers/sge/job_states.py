"""What qstat says of a user's job, whatever defaults are in sge_qstat and ~/.sge_qstat.

Filters there, such as `-q` or `-l`, hide jobs from qstat's list, and no option turns them off.
They do not apply to `qstat -j`, so that has the last word.
"""

import os
import re
from xml.etree import ElementTree

from gpuclaim.base import commands, processes
from gpuclaim.base.errors import SchedulerError
from gpuclaim.schedulers.client import ListedJob, parse_time
from gpuclaim.schedulers.sge import qstat_xml
from gpuclaim.schedulers.watch import ENDED, QUEUED, RUNNING, JobState


def find(name_or_id: str) -> str | None:
    """Returns the id of such a job, if one is queued or running."""
    found = re.search(r"<JB_job_number>([0-9]+)<", _record(name_or_id))
    return found[1] if found else None


def state(job: str) -> JobState:
    """Asks about this job alone, unless it may be in error state."""
    if not (record := _record(job)):
        return ENDED
    tried = _tried(record)
    if "r" in tried:
        return RUNNING
    # An array may have tasks that have not been tried, and only the list shows those.
    if "Eqw" not in tried or not all("E" in state for state in _listed(job, record)):
        return QUEUED
    reason = "".join(f" ({text})" for text in details(job, "error reason")[:1])
    message = f"job {job} could not start, and is in error state{reason}; see `qstat -j {job}`"
    return JobState("stuck", message)


def my_jobs(gpu_complex: str) -> list[ListedJob]:
    """Returns this user's jobs, but for any that the defaults hide."""
    user = processes.user_name(os.getuid())
    done = commands.run(["qstat", "-xml", "-r", "-g", "t", "-u", user, "-s", "a"])
    if "<job_info" not in done.stdout:
        qstat_xml.check_is_answer(done.stdout or done.stderr)
    rows: dict[str, list[ElementTree.Element]] = {}
    for row in _rows(done.stdout):
        if row.findtext("JB_owner") == user:
            rows.setdefault(row.findtext("JB_job_number", ""), []).append(row)
    return [_listed_job(job, parts, gpu_complex) for job, parts in rows.items()]


def _listed_job(job: str, rows: list[ElementTree.Element], gpu_complex: str) -> ListedJob:
    queues = [name for row in rows if (name := row.findtext("queue_name"))]
    hosts = tuple(dict.fromkeys(name.partition("@")[2] for name in queues))
    is_in_error = all("E" in row.findtext("state", "") for row in rows)
    # With several slots, the request may be for each of them.
    asked = rows[0].findtext(f"hard_request[@name='{gpu_complex}']", "0")
    when = rows[0].findtext("JB_submission_time") or rows[0].findtext("JAT_start_time", "")
    return ListedJob(
        job,
        rows[0].findtext("JB_name", ""),
        RUNNING if hosts else state(job) if is_in_error else QUEUED,
        "",
        int(asked) if asked.isdecimal() else None,
        hosts,
        parse_time(when),
    )


def is_held(job: str) -> bool:
    return any("h" in state for state in _listed(job, _record(job)))


def may_be_parallel(job: str) -> bool:
    """Whether the job has a parallel environment, as it may from a default, or nobody can say."""
    try:
        record = _record(job)
    except SchedulerError:
        return True
    return not record or "<JB_pe>" in record


def waiting_for(resource: str) -> list[str]:
    """Returns the jobs that request the resource, and may have a task that has not started."""
    waiting = []
    for record in _record("*").split("<JB_job_number>")[1:]:
        tasks = record.partition("<JB_ja_structure>")[2]
        first, last, step = map(int, re.findall(r"<RN_\w+>([0-9]+)<", tasks)[:3] or [1, 1, 1])
        is_running = _tried(record).count("r") == len(range(first, last + 1, step))
        if f"<CE_name>{resource}<" in record and not is_running:
            waiting.append(record.partition("<")[0])
    return waiting


def all_records() -> str:
    """Returns all that qmaster knows of its jobs, as XML."""
    return _record("*")


def details(job: str, label: str) -> list[str]:
    """Returns the lines that `qstat -j` has under this label."""
    shown = commands.run(["qstat", "-u", "*", "-j", job]).stdout
    found = re.findall(rf"(?m)^{label}[ \d]*:(.*(?:\n[ \t].*)*)", shown)
    return list(dict.fromkeys(line.strip() for text in found for line in text.splitlines()))


def _record(job: str) -> str:
    """Returns qmaster's record of the job as XML, or nothing if it has none."""
    done = commands.run(["qstat", "-u", "*", "-j", job, "-xml"])
    if "<unknown_jobs" in done.stdout:
        return ""
    qstat_xml.check_is_answer(done.stdout or done.stderr)
    return done.stdout


def _tried(record: str) -> list[str]:
    """Returns the states of the tasks that have been sent to a host. The record has no others."""
    return [_state_of(task) for task in record.split("<JAT_status>")[1:]]


def _state_of(task: str) -> str:
    """Reads a task's part of the record, which begins with its status. 0 is idle."""
    if not task.startswith("0<"):
        return "r"
    return "Eqw" if "<QIM_message>" in task else "qw"


def _listed(job: str, record: str) -> list[str]:
    """Returns the states in qstat's list, unless the defaults hide the job or spoil the list."""
    owner = record.partition("<JB_owner>")[2].partition("<")[0]
    shown = commands.run(["qstat", "-xml", "-u", owner, "-s", "a"]).stdout if owner else ""
    return [r.findtext("state", "") for r in _rows(shown) if r.findtext("JB_job_number") == job]


def _rows(listing: str) -> list[ElementTree.Element]:
    try:
        return list(ElementTree.fromstring(listing).iter("job_list"))
    except ElementTree.ParseError:
        return []
