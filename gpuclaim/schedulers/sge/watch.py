"""Follows a Grid Engine job, through a waiting qsub or through the accounting file."""

import contextlib
import re
import signal
import threading
import time
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from gpuclaim.base import commands
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError
from gpuclaim.schedulers import watch
from gpuclaim.schedulers.client import SubmittedJob
from gpuclaim.schedulers.sge import job_states
from gpuclaim.schedulers.watch import ENDED, OUT_OF_TIME, RUNNING, JobResult, JobState, Watch

_MOST_REASONS = 4
# qmaster writes the accounting file every 15 s by default.
_ACCOUNTING_TIME = 20.0
_FIRST_PAUSE_BESIDE_QSUB = 2.5
_DAY = 86_400

_DELETED = JobResult(1, "was cancelled: it was deleted from the queue")
_KILLED = watch.killed_by(signal.SIGKILL)
_CANCELLED_OR_KILLED = "was cancelled, or killed by SIGKILL"
_UNRECORDED = JobResult(
    None,
    "left no record in qacct, so its status is unknown: it was deleted before it ran, or this "
    "host has no up-to-date accounting file",
)
# Values of `failed`. With any other but 0, the run failed around the job, which may run again.
_REQUEUED, _OVER_LIMIT, _BY_SIGNAL = (24, 25), 37, 100
_OVER_QUEUES_LIMIT = "reached its time limit, or another such as h_vmem"


class SgeWatch(Watch):
    """Waits until qmaster no longer has the job, and then reads its accounts."""

    def __init__(
        self,
        job: str,
        tasks: Sequence[int] = (),
        time_limit: int | None = None,
        submitted: float | None = None,
    ) -> None:
        super().__init__(job, tasks)
        self._time_limit = time_limit
        # Job ids start again at ten million, so the accounts may have an older job with this one's.
        self._since: list[str] = []
        if submitted:
            self._since = ["-b", time.strftime("%Y%m%d%H%M", time.localtime(submitted - _DAY))]
        self._timeout: Deadline | None = None

    def _cancel(self) -> None:
        commands.output("qdel", self.job)

    def _why_waiting(self) -> str | None:
        reasons = job_states.details(self.job, "scheduling info")
        if not reasons or "turned off" in reasons[0]:  # As schedd_job_info is by default.
            said = commands.run(["qalter", "-w", "p", self.job])
            reasons = re.findall(r"cannot run .*", said.stdout + said.stderr)
        if not reasons and job_states.is_held(self.job):
            return "it is held, or waits for another job"
        return "; ".join(reasons[:_MOST_REASONS]) or None

    def _ask_state(self) -> JobState:
        return job_states.state(self.job)

    def _ask_result(self, known: dict[str, JobResult]) -> JobResult | None:
        missing = [task for task in self.task_names if task not in known]
        endings = self._accounts(dict.fromkeys(missing, _UNRECORDED)) if missing else {}
        if endings == {"": _KILLED}:
            return _KILLED._replace(reason=_CANCELLED_OR_KILLED)
        return None if endings is None else watch.of_tasks({**endings, **known})

    def _accounts(self, assumed: dict[str, JobResult]) -> dict[str, JobResult] | None:
        """Returns the assumed endings as qacct corrects them, or None while it may yet do so."""
        self._timeout = self._timeout or Deadline(_ACCOUNTING_TIME)
        may_change = self.waits_for_accounts and bool(self._timeout.left)
        records = read_accounts(self.job, self._since, self._time_limit)
        if records is None:
            # Only accounts that lack the task can confirm that it was deleted before it ran.
            deleted = (task for task, ending in assumed.items() if ending == _DELETED)
            assumed, records = {**assumed, **dict.fromkeys(deleted, _UNRECORDED)}, {}
        if may_change and not all(task in records and records[task].is_last for task in assumed):
            return None
        return {**assumed, **{task: record.ending for task, record in records.items()}}


class SyncWatch(SgeWatch):
    """Reads what `qsub -sync y` says of each task. qsub's own status is 0 for a deleted job."""

    def __init__(self, submission: SubmittedJob, time_limit: int | None) -> None:
        super().__init__(submission.job, submission.tasks, time_limit, time.time())
        self._qsub, self._pause = submission.process, _FIRST_PAUSE_BESIDE_QSUB
        # It says nothing of a success.
        self._said = dict.fromkeys(map(str, submission.tasks), JobResult(0))
        # qsub would stop if nobody read it.
        self._reader = threading.Thread(target=self._read, args=(submission.lines,), daemon=True)
        self._reader.start()
        self._is_parallel = job_states.may_be_parallel(self.job)

    def has_ended_for_sure(self) -> bool:
        """Whether qsub has ended, and not by losing track of the job."""
        if self._reader.is_alive():
            return False
        status = self._qsub.wait()
        return not status or (status > 0 and any(each.status for each in self._said.values()))

    def _ask_state(self) -> JobState:
        if not self._reader.is_alive():
            return ENDED if self.has_ended_for_sure() else super()._ask_state()
        # Only qsub says when the job has ended, so qstat may fail.
        with contextlib.suppress(SchedulerError):
            return RUNNING if (state := super()._ask_state()) == ENDED else state
        return RUNNING

    def _ask_result(self, known: dict[str, JobResult]) -> JobResult | None:
        if not self.has_ended_for_sure() or known.keys() >= set(self.task_names):
            return super()._ask_result(known)
        endings = {**self._said, **known}
        doubtful = {
            t: said for t, said in self._said.items() if t not in known and self._is_in_doubt(said)
        }
        if (recorded := self._accounts(doubtful) if doubtful else {}) is None:
            return None
        for task, said in doubtful.items():
            # qdel is a SIGKILL in the accounts.
            is_either = (said, recorded[task]) == (_DELETED, _KILLED)
            endings[task] = JobResult(1, _CANCELLED_OR_KILLED) if is_either else recorded[task]
        return watch.of_tasks(endings)

    def _is_in_doubt(self, said: JobResult) -> bool:
        """Whether only the accounts can tell how the task has ended.

        A SIGKILL may have been for a limit. And qsub takes a parallel job for deleted if it ends
        while it has tasks, since qmaster then deletes those.
        """
        return said in (_KILLED, _UNRECORDED) or (said == _DELETED and self._is_parallel)

    def _read(self, lines: Iterable[str]) -> None:
        for line in lines:
            if not (job := re.search(rf"(?i)job {self.job}(?:\.([0-9]+))?\b", line)):
                continue
            if code := re.search(r"exit code ([0-9]+)", line):
                ending = JobResult(int(code[1]))
            elif (name := re.search(r"signal (SIG\w+)", line)) and hasattr(signal, name[1]):
                ending = watch.killed_by(getattr(signal, name[1]))
            elif "successfully scheduled" in line:  # After `-now y`.
                continue
            else:
                ending = _DELETED if "Unable to run" in line else _UNRECORDED
            self._said[job[1] or ""] = ending


class Account(NamedTuple):
    """The latest run of a job, or of an array's task, that qmaster has written down."""

    ending: JobResult
    is_last: bool
    """False if a later record may yet take its place."""


def read_accounts(
    job: str, options: Sequence[str], time_limit: int | None
) -> dict[str, Account] | None:
    """Returns the job's records by task, or None if qacct does not work here.

    Each `qrsh -inherit` leaves a record too, well before its job's. Only some flavours can leave
    those out, and some others mark them.
    """
    with contextlib.suppress(SchedulerError):
        usage = commands.run(["qacct", "-help"])
        only_masters = ["-m"] if "[-m]" in usage.stdout + usage.stderr else []
        done = commands.run(["qacct", *only_masters, "-j", job, *options])
        if not done.returncode or "not found" in done.stdout + done.stderr:
            return parse_accounts(done.stdout, time_limit, bool(only_masters))
    return None


def parse_accounts(text: str, time_limit: int | None, only_masters: bool) -> dict[str, Account]:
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
        # For `qdel -f`, qmaster itself writes a record, with a status of 0 and no usage.
        if ending == JobResult(0) and re.fullmatch(r"[0.]+B?", fields.get("ru_maxrss", "")):
            ending = watch.CANCELLED
        records[numbers.get("taskid", "")] = Account(ending, has_run and is_jobs_own)
    return records


def _ending(failed: int, status: int, ran_out: bool | None, cause: str) -> JobResult:
    if (failed == _BY_SIGNAL and ran_out) or (failed == _OVER_LIMIT and ran_out is not False):
        return OUT_OF_TIME if ran_out else OUT_OF_TIME._replace(reason=_OVER_QUEUES_LIMIT)
    if failed == _OVER_LIMIT:
        return JobResult(status, "went over a limit, such as h_vmem")
    if failed == _BY_SIGNAL and status > 128:
        return watch.killed_by(status - 128)
    return JobResult(status or 1, f"failed: {cause}") if failed else JobResult(status)
