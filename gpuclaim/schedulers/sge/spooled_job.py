"""Reads a job's request from the copy of the job that execd keeps. It needs no qmaster.

Only Son of Grid Engine's layout is known. Whatever differs from it in any way is left to qstat.
"""

import os

from gpuclaim.base import files
from gpuclaim.schedulers.sge import packing
from gpuclaim.schedulers.sge.request import (
    KINDS,
    Granted,
    HardRequest,
    ParallelEnvironment,
    Submission,
)
from gpuclaim.schedulers.sge.spool import Spool

# The type of each of a job's 85 fields, and the places of those that are needed.
_JOB = "NTNllllllTTTTTTNTNNNTNTNTTNNNNNlNlllNTrNNlllNllllNlTllTTlllllllllT-llNNNNllRRRRRRNNNl"
_JOB_NUMBER, _OWNER, _HARD_REQUESTS, _TASKS = 0, 20, 45, 64
# The ids of fields in a request, a task, a granted queue and a parallel environment.
_NAME, _TEXT, _AMOUNT, _CONSUMABLE = 900, 903, 904, 906
_TASK_NUMBER, _GRANTED, _PARALLEL_ENVIRONMENT = 141150, 141157, 141178
_QUEUE, _HOST, _SLOTS = 2100, 2102, 2103
_CONTROL_SLAVES, _JOB_IS_FIRST_TASK = 1857, 1858
_NOT_CONSUMABLE = 0


def path_of(spool: Spool) -> str:
    job, _, task = spool.job_and_task.partition(".")
    host_spool, digits = os.path.dirname(os.path.dirname(spool.job_folder)), job.zfill(10)
    return f"{host_spool}/jobs/{digits[:2]}/{digits[2:6]}/{digits[6:]}.{task}"


def read(spool: Spool) -> Submission | None:
    """Returns what was submitted, or None if there is any doubt."""
    job, task = map(int, spool.job_and_task.split("."))
    try:
        return decode(files.read_bytes(path_of(spool)), job, task)
    except (OSError, ValueError):
        return None


def decode(content: bytes, job: int, task: int) -> Submission:
    """Returns what was submitted. Raises ValueError unless the content is just this task's."""
    record = packing.unpack(content, _JOB)
    tasks = [each for each in record[_TASKS] or () if each.get(_TASK_NUMBER) == task]
    if record[_JOB_NUMBER] != job or not tasks or not record[_OWNER]:
        raise ValueError("it is another job's")
    requests = [_hard_request(entry) for entry in record[_HARD_REQUESTS] or ()]
    if len({request.name for request in requests}) < len(requests):
        raise ValueError("it has a request twice")
    parallel = _parallel(tasks[0].get(_PARALLEL_ENVIRONMENT))
    granted = [_granted(entry) for entry in tasks[0].get(_GRANTED) or ()]
    return Submission(record[_OWNER], requests, parallel, granted)


def _granted(entry: packing.Record) -> Granted:
    if not {_QUEUE, _HOST, _SLOTS} <= entry.keys():
        raise ValueError("a granted queue has other fields")
    return Granted(entry[_HOST], entry[_SLOTS], entry[_QUEUE].partition("@")[0])


def _parallel(entry: object) -> ParallelEnvironment | None:
    if not (isinstance(entry, dict) and {_CONTROL_SLAVES, _JOB_IS_FIRST_TASK} <= entry.keys()):
        return None
    return ParallelEnvironment(bool(entry[_CONTROL_SLAVES]), bool(entry[_JOB_IS_FIRST_TASK]))


def _hard_request(entry: packing.Record) -> HardRequest:
    name, amount, consumable = entry.get(_NAME), entry.get(_AMOUNT), entry.get(_CONSUMABLE)
    known = consumable == _NOT_CONSUMABLE or str(consumable) in KINDS
    if not (isinstance(name, str) and isinstance(amount, float) and known):
        raise ValueError("a request has other fields")
    # As qstat prints it, so that a request comes to the same by either way.
    return HardRequest(name, f"{amount:f}", str(consumable), text=str(entry.get(_TEXT, "")))
