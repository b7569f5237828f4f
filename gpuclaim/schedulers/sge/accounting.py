"""Reads how a job has ended from Grid Engine's accounting file, through qacct."""

import contextlib
import re
from collections.abc import Sequence
from typing import NamedTuple

from gpuclaim.base import commands
from gpuclaim.base.errors import SchedulerError
from gpuclaim.schedulers import watch
from gpuclaim.schedulers.watch import OUT_OF_TIME, Ending

# Values of `failed`. With any other but 0, the run failed around the job, which may run again.
_REQUEUED, _OVER_LIMIT, _BY_SIGNAL = (24, 25), 37, 100
_OVER_QUEUES_LIMIT = "reached its time limit, or another such as h_vmem"


class Record(NamedTuple):
    """The latest run of a job, or of an array's task, that qmaster has written down."""

    ending: Ending
    is_last: bool
    """False if a later record may yet take its place."""


def read(job: str, options: Sequence[str], time_limit: int | None) -> dict[str, Record] | None:
    """Returns the job's records by task, or None if qacct does not work here.

    Each `qrsh -inherit` leaves a record too, well before its job's. Only some flavours can leave
    those out, and some others mark them.
    """
    with contextlib.suppress(SchedulerError):
        usage = commands.run(["qacct", "-help"])
        only_masters = ["-m"] if "[-m]" in usage.stdout + usage.stderr else []
        done = commands.run(["qacct", *only_masters, "-j", job, *options])
        if not done.returncode or "not found" in done.stdout + done.stderr:
            return parse(done.stdout, time_limit, bool(only_masters))
    return None


def parse(text: str, time_limit: int | None, only_masters: bool) -> dict[str, Record]:
    """Reads what `qacct -j` prints. A plain job's task is ""."""
    records = {}
    for entry in re.split(r"(?m)^=+$", text)[1:]:
        fields = dict(re.findall(r"(?m)^(\w+) +(.*?) *$", entry))
        numbers = dict(re.findall(r"(?m)^(\w+) +([0-9]+)", entry))
        failed = int(numbers["failed"])
        if failed in _REQUEUED or fields.get("pe_taskid", "NONE") != "NONE":
            continue
        seconds, status = int(numbers["ru_wallclock"]), int(numbers["exit_status"])
        # Without a limit of the job's own, it was most likely the queue's.
        ran_out = seconds >= time_limit - 1 if time_limit else None
        has_run = failed in (0, _OVER_LIMIT, _BY_SIGNAL)
        is_jobs_own = only_masters or "pe_taskid" in fields or fields["granted_pe"] == "NONE"
        ending = _ending(failed, status, ran_out, fields["failed"].lstrip("0123456789 :"))
        records[numbers.get("taskid", "")] = Record(ending, has_run and is_jobs_own)
    return records


def _ending(failed: int, status: int, ran_out: bool | None, cause: str) -> Ending:
    if (failed == _BY_SIGNAL and ran_out) or (failed == _OVER_LIMIT and ran_out is not False):
        return OUT_OF_TIME if ran_out else OUT_OF_TIME._replace(reason=_OVER_QUEUES_LIMIT)
    if failed == _OVER_LIMIT:
        return Ending(status, "went over a limit, such as h_vmem")
    if failed == _BY_SIGNAL and status > 128:
        return watch.killed_by(status - 128)
    return Ending(status or 1, f"failed: {cause}") if failed else Ending(status)
