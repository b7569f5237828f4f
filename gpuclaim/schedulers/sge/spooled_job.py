"""Reads a job's request from the copy of the job that execd keeps. It needs no qmaster.

Only Son of Grid Engine's layout is known. Whatever differs from it in any way is left to qstat.
"""

import os

from gpuclaim.base import files
from gpuclaim.schedulers.sge import packing
from gpuclaim.schedulers.sge.request import KINDS, HardRequest, Submission
from gpuclaim.schedulers.sge.spool import Spool

# The type of each of a job's 85 fields, and the places of those that are needed.
_JOB = "NTNllllllTTTTTTNTNNNTNTNTTNNNNNlNlllNTrNNlllNllllNlTllTTlllllllllT-llNNNNllRRRRRRNNNl"
_JOB_NUMBER, _OWNER, _HARD_REQUESTS, _TASKS = 0, 20, 45, 64
# The ids of fields in a request, and in a task.
_NAME, _AMOUNT, _CONSUMABLE = 900, 904, 906
_TASK_NUMBER = 141150
_NOT_CONSUMABLE = 0


def read(spool: Spool) -> Submission | None:
    """Returns what was submitted, or None if there is any doubt."""
    job, task = map(int, spool.job_and_task.split("."))
    host_spool, digits = os.path.dirname(os.path.dirname(spool.folder)), f"{job:010}"
    path = f"{host_spool}/jobs/{digits[:2]}/{digits[2:6]}/{digits[6:]}.{task}"
    try:
        return decode(files.read_bytes(path), job, task)
    except (OSError, ValueError):
        return None


def decode(content: bytes, job: int, task: int) -> Submission:
    """Returns what was submitted. Raises ValueError unless the content is just this task's."""
    record = packing.unpack(content, _JOB)
    tasks = [each.get(_TASK_NUMBER) for each in record[_TASKS] or ()]
    if record[_JOB_NUMBER] != job or task not in tasks or not record[_OWNER]:
        raise ValueError("it is another job's")
    requests = [_hard_request(entry) for entry in record[_HARD_REQUESTS] or ()]
    if len({request.name for request in requests}) < len(requests):
        raise ValueError("it has a request twice")
    return Submission(record[_OWNER], requests)


def _hard_request(entry: packing.Record) -> HardRequest:
    name, amount, consumable = entry.get(_NAME), entry.get(_AMOUNT), entry.get(_CONSUMABLE)
    known = consumable == _NOT_CONSUMABLE or str(consumable) in KINDS
    if not (isinstance(name, str) and isinstance(amount, float) and known):
        raise ValueError("a request has other fields")
    # As qstat prints it, so that a request comes to the same by either way.
    return HardRequest(name, f"{amount:f}", str(consumable))
