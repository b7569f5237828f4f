"""Follows a Slurm job. `sbatch --wait` would not do: it gives 0 for some cancelled jobs."""

import math
import os
import re
import time
from collections.abc import Sequence

from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError
from gpuclaim.schedulers import watch
from gpuclaim.schedulers.slurm import programs
from gpuclaim.schedulers.slurm.controller import read_version
from gpuclaim.schedulers.watch import (
    CANCELLED,
    ENDED,
    OUT_OF_TIME,
    QUEUED,
    RUNNING,
    JobResult,
    JobState,
    Watch,
)

# The states in which a job has ended without a status of its own.
_CUT_SHORT = {
    "CANCELLED": CANCELLED,
    "TIMEOUT": OUT_OF_TIME,
    "DEADLINE": JobResult(OUT_OF_TIME.status, "reached its deadline"),
    "OUT_OF_MEMORY": JobResult(1, "ran out of host memory"),
    "NODE_FAIL": JobResult(1, "ended because its node failed"),
    "BOOT_FAIL": JobResult(1, "did not start, because its node failed to boot"),
    "PREEMPTED": JobResult(1, "was preempted"),
}
_FORGOTTEN = JobResult(
    None, "is no longer known to Slurm or its accounts, so its status is unknown"
)
# After a restart of slurmdbd, slurmctld takes some seconds to send what it has kept back.
_ACCOUNTING_TIME = 20.0


def ending_of(state: str, code: str) -> JobResult | None:
    """Returns the ending of a job in this state, or None if that is not a final one.

    `code` is STATUS:SIGNAL, except that older versions of squeue print a raw wait status.
    """
    if state not in ("COMPLETED", "FAILED"):
        return _CUT_SHORT.get(state)
    if ":" in code:
        status, signal = map(int, code.split(":"))
    else:
        status, signal = os.WEXITSTATUS(int(code)), os.WTERMSIG(int(code))
    if signal:
        return watch.killed_by(signal)
    return JobResult(status) if status or state == "COMPLETED" else JobResult(1, "failed to start")


def from_old_sacct(ending: JobResult) -> JobResult:
    """Says what a status may have been. Before 25.11, sacct takes 128 off any from 128 up."""
    if ending.reason or not ending.status:
        return ending
    either = f"{ending.status} or {ending.status + 128}"
    return ending._replace(reason=f"exited with status {either}, which sacct does not tell apart")


class SlurmWatch(Watch):
    """Collects the endings of a job's tasks. Slurm forgets each after some minutes."""

    def __init__(
        self, job: str, tasks: Sequence[int] = (), cluster: str = "", is_new: bool = True
    ) -> None:
        super().__init__(job)
        self._tasks = set(map(str, tasks))
        self._cluster = [f"--clusters={cluster}"] if cluster else []
        self._endings: dict[str, JobResult] = {}
        self._reasons: list[str] = []
        self._is_listed = False
        self._last_look, self._longest_gap = time.time() if is_new else 0.0, 0.0
        # The seconds from the submission until we knew which tasks the job has.
        self._blind_time = 0.0 if tasks else None
        self._timeout: Deadline | None = None

    def cancel(self) -> None:
        if not all(ending_of(state, code) for _, state, code, _ in self._listed()):
            programs.output("scancel", *self._cluster, self.job)

    def why_waiting(self) -> str | None:
        return ", ".join(self._reasons) or None

    def ask_state(self) -> JobState:
        rows = self._listed()
        self._is_listed = bool(rows)
        now = time.time()
        self._last_look, self._longest_gap = now, max(self._longest_gap, now - self._last_look)
        if self._blind_time is None:
            self._blind_time = self._longest_gap
        self._reasons = sorted({why for _, state, _, why in rows if state == "PENDING"} - {"None"})
        found = {_task(name): ending_of(state, code) for name, state, code, _ in rows}
        self._endings.update({task: ending for task, ending in found.items() if ending})
        self._tasks.update(filter(None, found))  # A directive may have made it an array.
        states = {state for _, state, code, _ in rows if not ending_of(state, code)}
        if states != {"PENDING"}:
            return RUNNING if states else ENDED
        if self._reasons != ["DependencyNeverSatisfied"]:
            return QUEUED
        cause = f"job {self.job} will never start (DependencyNeverSatisfied)"
        return JobState("stuck", f"{cause}; `scancel {self.job}` removes it")

    def ask_result(self) -> JobResult | None:
        unlisted = (self._tasks or {""}) - self._endings.keys()
        if self._tasks and self._blind_time and self._blind_time >= self._min_job_age():
            unlisted.add("")  # It stands for any tasks that were forgotten by then.
        if not unlisted:
            return watch.of_tasks(self._endings)
        # A queued task that is cancelled by itself is the only one to leave the list at once.
        if self._is_listed and self._longest_gap < self._min_job_age():
            return watch.of_tasks({**dict.fromkeys(unlisted, CANCELLED), **self._endings})
        return self._from_accounting(unlisted)

    def _listed(self) -> list[list[str]]:
        """Returns the id, state, exit code and reason for waiting of each of the job's tasks."""
        fields = "--Format=JobArrayID:|,State:|,exit_code:|,Reason:"
        try:
            listed = programs.output(
                "squeue", *self._cluster, "-ahr", "--states=all", f"--jobs={self.job}", fields
            )
        except SchedulerError as error:
            if "Invalid job id" not in str(error):
                raise
            return []
        return [line.strip().split("|", 3) for line in listed.splitlines() if "|" in line]

    def _min_job_age(self) -> float:
        """Returns the seconds for which a task that has ended stays in the list."""
        settings = programs.output("scontrol", *self._cluster, "show", "config")
        found = re.search(r"(?m)^MinJobAge\s*= ([0-9]+)", settings)
        return (int(found[1]) or math.inf) if found else 0

    def _from_accounting(self, unlisted: set[str]) -> JobResult | None:
        """Returns the job's ending, or None while slurmdbd may yet hear of these tasks."""
        recorded = self._accounts()
        if recorded:
            unlisted = (unlisted - {""}) | (recorded.keys() - self._endings.keys())
        endings = {task: (recorded or {}).get(task) or _FORGOTTEN for task in unlisted}
        if recorded is not None and _FORGOTTEN in endings.values():
            self._timeout = self._timeout or Deadline(_ACCOUNTING_TIME)
            if self._timeout.left:
                return None
        return watch.of_tasks({**endings, **self._endings})

    def _accounts(self) -> dict[str, JobResult | None] | None:
        """Returns sacct's tasks with their endings, or None if the site keeps no accounts."""
        fields = "--format=JobID,State,ExitCode"
        try:
            listed = programs.output("sacct", *self._cluster, "-nPX", f"--jobs={self.job}", fields)
        except SchedulerError as error:
            if re.search("storage is disabled|^cannot run", str(error)):
                return None
            raise
        is_old = read_version(programs.output("sacct", "--version")) < (25, 11)
        endings = {}
        for name, state, code in (line.split("|") for line in listed.splitlines()):
            ending = ending_of(state.split()[0], code)
            endings[_task(name)] = from_old_sacct(ending) if ending and is_old else ending
        return endings


def _task(name: str) -> str:
    return name.partition("_")[2]
