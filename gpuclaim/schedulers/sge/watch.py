"""Follows a Grid Engine job, through a waiting qsub or through the accounting file."""

import contextlib
import re
import signal
import threading
import time
from collections.abc import Iterable, Sequence
from xml.etree import ElementTree

from gpuclaim.base import commands
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError
from gpuclaim.schedulers import watch
from gpuclaim.schedulers.client import Submission
from gpuclaim.schedulers.watch import OUT_OF_TIME, Ending, PolledWatch

_MOST_REASONS = 4
# qmaster writes the accounting file every 15 s by default.
_ACCOUNTING_TIME = 20.0
_DAY = 86_400
# Values of `failed` in the accounting file.
_REQUEUED, _OVER_LIMIT, _BY_SIGNAL = (24, 25), 37, 100

_OVER_QUEUES_LIMIT = "reached its time limit, or another such as h_vmem"
_DELETED = Ending(1, "was cancelled: it was deleted from the queue")
_KILLED = watch.killed_by(signal.SIGKILL)
_UNRECORDED = Ending(1, "left no record in qacct: it was cancelled, or the site keeps none here")


def listed(field: str, key: str, value: str) -> list[str]:
    """Returns `field` from each row of qstat's list in which `key` has this value."""
    try:
        rows = ElementTree.fromstring(commands.output("qstat", "-xml", "-u", "*")).iter("job_list")
    except ElementTree.ParseError as error:
        raise SchedulerError(f"qstat's list of jobs cannot be read: {error}") from None
    return [row.findtext(field, "") for row in rows if row.findtext(key) == value]


def states(job: str) -> list[str]:
    return listed("state", "JB_job_number", job)


def details(job: str, label: str) -> list[str]:
    """Returns the lines that `qstat -j` has under this label."""
    shown = commands.run(["qstat", "-j", job]).stdout
    found = re.findall(rf"(?m)^{label}[ \d]*:(.*(?:\n[ \t].*)*)", shown)
    return list(dict.fromkeys(line.strip() for text in found for line in text.splitlines()))


def parse_accounts(text: str, time_limit: int | None) -> dict[str, Ending]:
    """Returns each task's ending from what `qacct -j` prints. Its last run counts."""
    endings = {}
    for entry in re.split(r"(?m)^=+$", text)[1:]:
        numbers = dict(re.findall(r"(?m)^(\w+) +([0-9]+)", entry))
        failed, status = int(numbers["failed"]), int(numbers["exit_status"])
        if failed in _REQUEUED:
            continue
        # Without a limit of the job's own, it was most likely the queue's.
        ran_out = int(numbers["ru_wallclock"]) >= time_limit - 1 if time_limit else None
        if (failed == _BY_SIGNAL and ran_out) or (failed == _OVER_LIMIT and ran_out is not False):
            ending = OUT_OF_TIME if ran_out else OUT_OF_TIME._replace(reason=_OVER_QUEUES_LIMIT)
        elif failed == _OVER_LIMIT:
            ending = Ending(status, "went over a limit, such as h_vmem")
        elif failed == _BY_SIGNAL and status > 128:
            ending = watch.killed_by(status - 128)
        elif failed:
            words = re.findall(r"(?m)^failed +[0-9]+[ :]*(.*)", entry)[0].strip()
            ending = Ending(status or 1, f"failed: {words}")
        else:
            ending = Ending(status)
        endings[numbers.get("taskid", "")] = ending
    return endings


class SgeWatch(PolledWatch):
    """Waits until qstat no longer lists the job, and then reads its accounts."""

    def __init__(
        self,
        job: str,
        tasks: Sequence[int] = (),
        time_limit: int | None = None,
        is_new: bool = True,
    ) -> None:
        super().__init__(job)
        self._tasks, self._time_limit = tasks, time_limit
        # Job ids start again at ten million, so the accounts may have an older job with this one's.
        yesterday = time.strftime("%Y%m%d%H%M", time.localtime(time.time() - _DAY))
        self._since = ["-b", yesterday] if is_new else []
        self._patience: Deadline | None = None
        self._was_cancelled = False

    def cancel(self) -> None:
        if states(self.job):
            commands.output("qdel", self.job)
            self._was_cancelled = True

    def why_waiting(self) -> str | None:
        found = states(self.job)
        if not found or not all("q" in state for state in found):
            return None
        reasons = details(self.job, "scheduling info")
        if not reasons or "turned off" in reasons[0]:  # As schedd_job_info is by default.
            said = commands.run(["qalter", "-w", "p", self.job])
            reasons = re.findall(r"cannot run .*", said.stdout + said.stderr)
        held = ["it is held, or waits for another job"] if "h" in found[0] else []
        return "; ".join(reasons[:_MOST_REASONS] or held) or None

    def ask(self) -> Ending | None:
        if not self._patience and states(self.job):
            return None
        if self._was_cancelled:
            return _DELETED
        unrecorded = dict.fromkeys(map(str, self._tasks) if self._tasks else [""], _UNRECORDED)
        endings = self._accounts(unrecorded)
        if endings == {"": _KILLED}:
            return _KILLED._replace(reason="was cancelled, or killed by SIGKILL")
        return None if endings is None else watch.of_tasks(endings)

    def _accounts(self, expected: dict[str, Ending]) -> dict[str, Ending] | None:
        """Returns the expected endings as qacct corrects them, or None while it may yet do so."""
        self._patience = self._patience or Deadline(_ACCOUNTING_TIME)
        shown = ""
        with contextlib.suppress(SchedulerError):
            shown = commands.run(["qacct", "-j", self.job, *self._since]).stdout
        found = parse_accounts(shown, self._time_limit)
        if found and "" not in found:  # A directive may have made it an array.
            expected = {task: ending for task, ending in expected.items() if task}
        is_complete = found and expected.keys() <= found.keys()
        return {**expected, **found} if is_complete or not self._patience.left else None


class SyncWatch(SgeWatch):
    """Reads what `qsub -sync y` says of each task. qsub's own status is 0 for a deleted job."""

    def __init__(
        self, submission: Submission, tasks: Sequence[int], time_limit: int | None
    ) -> None:
        super().__init__(submission.job, tasks, time_limit)
        self._qsub, lines = submission.process, submission.lines
        self._said = dict.fromkeys(map(str, tasks), Ending(0))  # It says nothing of a success.
        # qsub would stop if nobody read it.
        self._reader = threading.Thread(target=self._read, args=(lines,), daemon=True)
        self._reader.start()

    def ending(self) -> Ending | None:
        return None if self._reader.is_alive() else super().ending()

    def ask(self) -> Ending | None:
        status = self._qsub.wait()
        if status < 0 or (status and not any(ending.status for ending in self._said.values())):
            return super().ask()  # It has lost track of the job.
        if not (killed := {task: end for task, end in self._said.items() if end == _KILLED}):
            return watch.of_tasks(self._said)
        # Only the accounts tell whether that was for a limit.
        if (endings := self._accounts(killed)) is None:
            return None
        return watch.of_tasks(
            {**self._said, **{task: endings.get(task, _KILLED) for task in killed}}
        )

    def _read(self, lines: Iterable[str]) -> None:
        for line in lines:
            if not (job := re.search(rf"(?i)job {self.job}(?:\.([0-9]+))?\b", line)):
                continue
            if code := re.search(r"exit code ([0-9]+)", line):
                ending = Ending(int(code[1]))
            elif (name := re.search(r"signal (SIG\w+)", line)) and hasattr(signal, name[1]):
                ending = watch.killed_by(getattr(signal, name[1]))
            elif "Unable to run" in line:
                ending = _DELETED
            else:
                ending = Ending(1, f"ended: {line.strip()}")
            self._said[job[1] or ""] = ending
