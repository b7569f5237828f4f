"""Reads a job's request from the copy of the job that execd keeps. It needs no qmaster.

Only Son of Grid Engine's layout is known. Whatever differs from it in any way is left to qstat.

A record is a state, its number of fields, a bit for each field, and then the fields' values.
A list first gives the id and the type of each field that its records have. Numbers are big-endian.
"""

import os
import struct
from collections.abc import Sequence
from typing import Any

from gpuclaim.base import files
from gpuclaim.schedulers.sge.request import (
    COUNTED_PER,
    NO_RERUN,
    Granted,
    HardRequest,
    JobRequest,
    ParallelEnvironment,
)
from gpuclaim.schedulers.sge.spool import Spool

# The types of a field.
NUMBER, LONG_NUMBER, REAL, TEXT, LIST, RECORD, NOT_STORED = "NLRTlr-"

Record = dict[int, Any]
"""A record's values, by field id."""
Layout = Sequence[tuple[int, str]]
"""The id and the type of each field."""

_VERSION = 0x1002_0000
_TYPES = {
    2: REAL,
    3: NUMBER,
    6: NUMBER,  # A Boolean.
    8: TEXT,
    9: LIST,
    10: RECORD,
    11: NOT_STORED,
    12: TEXT,  # A host's name.
    13: LONG_NUMBER,
}
_FORMATS = {NUMBER: ">I", LONG_NUMBER: ">Q", REAL: ">d"}
# A record in this state belongs to no list, so it gives its own layout.
_STANDS_ALONE = 1
_MAX_DEPTH = 16
# The type of each of a job's 85 fields, and the places of those that are needed.
_JOB = "NTNllllllTTTTTTNTNNNTNTNTTNNNNNlNlllNTrNNlllNllllNlTllTTlllllllllT-llNNNNllRRRRRRNNNl"
_JOB_NUMBER, _OWNER, _CONTEXT, _RESTART, _HARD_REQUESTS, _TASKS = 0, 20, 34, 40, 45, 64
# The ids of fields in a variable, a request, a task, a granted queue and a parallel environment.
_VARIABLE, _VALUE = 1400, 1401
_NAME, _TEXT, _AMOUNT, _CONSUMABLE = 900, 903, 904, 906
_TASK_NUMBER, _GRANTED, _PARALLEL_ENVIRONMENT = 141150, 141157, 141178
_QUEUE, _HOST, _SLOTS = 2100, 2102, 2103
_CONTROL_SLAVES, _JOB_IS_FIRST_TASK = 1857, 1858
_NOT_CONSUMABLE = 0


def unpack(content: bytes, types: str) -> Record:
    """Returns the file's one record, by each field's place. Raises ValueError if anything is odd.

    A file does not give the `types` of its outermost record.
    """
    reader = _Reader(content)
    if reader.number(LONG_NUMBER) != _VERSION:
        raise ValueError("it is of another version")
    record = reader.record(list(enumerate(types)), depth=0)
    if reader.position != len(content):
        raise ValueError("it goes on after its record")
    return record


class _Reader:
    """A position in the packed bytes. Each method reads one thing there, and moves past it."""

    def __init__(self, content: bytes) -> None:
        self._content, self.position = content, 0

    def number(self, kind: str = NUMBER) -> Any:
        try:
            (value,) = struct.unpack_from(_FORMATS[kind], self._content, self.position)
        except struct.error:
            raise ValueError("it is cut short") from None
        self.position += struct.calcsize(_FORMATS[kind])
        return value

    def record(self, layout: Layout, depth: int) -> Record:
        if depth > _MAX_DEPTH:
            raise ValueError("it is nested too deeply")
        if self.number() == _STANDS_ALONE:
            self._layout()
        if self.number() != len(layout):
            raise ValueError("a record has another number of fields")
        self.position += (len(layout) + 7) // 8
        return {field: self._value(kind, depth) for field, kind in layout}

    def _value(self, kind: str, depth: int) -> Any:
        if kind in _FORMATS:
            return self.number(kind)
        if kind == TEXT:
            return self._text()
        if kind == NOT_STORED or not self.number():  # Lists and records may be absent.
            return None
        if kind == RECORD:
            return self.record(self._layout(), depth + 1)
        count, _name, _changed = self.number(), self._text(), self.number()
        layout = self._layout()
        return [self.record(layout, depth + 1) for _ in range(count)]

    def _text(self) -> str:
        start, self.position = self.position, self._content.index(0, self.position) + 1
        return self._content[start : self.position - 1].decode(errors="replace")

    def _layout(self) -> Layout:
        fields = [(self.number(), self.number() & 0xFF) for _ in range(self.number())]
        if any(code not in _TYPES for _, code in fields):
            raise ValueError("a field is of an unknown type")
        return [(field, _TYPES[code]) for field, code in fields]


def path_of(spool: Spool) -> str:
    job, _, task = spool.job_and_task.partition(".")
    host_spool, digits = os.path.dirname(os.path.dirname(spool.job_folder)), job.zfill(10)
    return f"{host_spool}/jobs/{digits[:2]}/{digits[2:6]}/{digits[6:]}.{task}"


def read(spool: Spool) -> JobRequest | None:
    """Returns what was submitted, or None if there is any doubt."""
    job, task = map(int, spool.job_and_task.split("."))
    try:
        return decode(files.read_bytes(path_of(spool)), job, task)
    except (OSError, ValueError):
        return None


def decode(content: bytes, job: int, task: int) -> JobRequest:
    """Returns what was submitted. Raises ValueError unless the content is just this task's."""
    record = unpack(content, _JOB)
    tasks = [each for each in record[_TASKS] or () if each.get(_TASK_NUMBER) == task]
    if record[_JOB_NUMBER] != job or not tasks or not record[_OWNER]:
        raise ValueError("it is another job's")
    requests = [_hard_request(entry) for entry in record[_HARD_REQUESTS] or ()]
    if len({request.name for request in requests}) < len(requests):
        raise ValueError("it has a request twice")
    parallel = _parallel(tasks[0].get(_PARALLEL_ENVIRONMENT))
    granted = [_granted(entry) for entry in tasks[0].get(_GRANTED) or ()]
    context = {each.get(_VARIABLE): each.get(_VALUE) for each in record[_CONTEXT] or ()}
    may_rerun = record[_RESTART] != NO_RERUN
    return JobRequest(record[_OWNER], requests, parallel, granted, may_rerun, context)


def _granted(entry: Record) -> Granted:
    if not {_QUEUE, _HOST, _SLOTS} <= entry.keys():
        raise ValueError("a granted queue has other fields")
    return Granted(entry[_HOST], entry[_SLOTS], entry[_QUEUE].partition("@")[0])


def _parallel(entry: object) -> ParallelEnvironment | None:
    if not (isinstance(entry, dict) and {_CONTROL_SLAVES, _JOB_IS_FIRST_TASK} <= entry.keys()):
        return None
    return ParallelEnvironment(bool(entry[_CONTROL_SLAVES]), bool(entry[_JOB_IS_FIRST_TASK]))


def _hard_request(entry: Record) -> HardRequest:
    name, amount, consumable = entry.get(_NAME), entry.get(_AMOUNT), entry.get(_CONSUMABLE)
    known = consumable == _NOT_CONSUMABLE or str(consumable) in COUNTED_PER
    if not (isinstance(name, str) and isinstance(amount, float) and known):
        raise ValueError("a request has other fields")
    # As qstat prints it, so that a request comes to the same by either way.
    return HardRequest(name, f"{amount:f}", str(consumable), text=str(entry.get(_TEXT, "")))
