"""Follows a Slurm job. `sbatch --wait` would not do: it gives 0 for some cancelled jobs."""

import math
import os
import re
import time
from collections.abc import Collection, Iterable, Sequence
from typing import Any

from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError
from gpuclaim.config import Config
from gpuclaim.schedulers import watch
from gpuclaim.schedulers.client import ListedJob, parse_time
from gpuclaim.schedulers.slurm import gres, hostlist, programs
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


def state_of(job: str, states: Collection[str], reasons: Collection[str]) -> JobState:
    """Returns where a job stands, from the states of its tasks that have not ended."""
    if set(states) != {"PENDING"}:
        return RUNNING if states else ENDED
    if set(reasons) != {"DependencyNeverSatisfied"}:
        return QUEUED
    cause = f"job {job} will never start (DependencyNeverSatisfied)"
    return JobState("stuck", f"{cause}; `gpuclaim cancel {job}` removes it")


def _reasons_to_wait(tasks: Iterable[tuple[str, str]]) -> list[str]:
    """Returns them from each task's state and reason."""
    return sorted({why for state, why in tasks if state == "PENDING"} - {"None"})


def my_jobs(site: Config) -> list[ListedJob]:
    fields = "ArrayJobID State Reason SubmitTime NodeList tres-per-node Name".split()
    format = ":|,".join(fields) + ":"
    shown = programs.output("squeue", "-ah", f"--user={os.getuid()}", f"--Format={format}")
    rows: dict[str, list[list[str]]] = {}
    for row in (line.split("|", len(fields) - 1) for line in shown.splitlines()):
        if len(row) == len(fields) and row[0].isdecimal():
            rows.setdefault(row[0], []).append(row[1:])
    return [_listed_job(job, tasks, site) for job, tasks in rows.items()]


def _listed_job(job: str, tasks: list[list[str]], site: Config) -> ListedJob:
    states, whys, times, nodes, requests, names = zip(*tasks, strict=True)
    reasons = _reasons_to_wait(zip(states, whys, strict=True))
    state = state_of(job, states, reasons)
    gpus = [g.amount for g in gres.parse(requests[0]) if g.name in ("gpu", site.slurm_gres)]
    hosts = dict.fromkeys(host for listed in nodes if listed for host in hostlist.expand(listed))
    why = ", ".join(reasons) if state == QUEUED else ""
    return ListedJob(
        job, names[0], state, why, sum(gpus) or None, tuple(hosts), parse_time(times[0])
    )


class SlurmWatch(Watch):
    """Collects the endings of a job's tasks. Slurm forgets each after some minutes."""

    def __init__(
        self, job: str, tasks: Sequence[int] = (), cluster: str = "", submitted: float = 0
    ) -> None:
        super().__init__(job, tasks)
        self._tasks = set(map(str, tasks))
        self._sent_to = cluster
        self._cluster = [f"--clusters={cluster}"] if cluster else []
        self._endings: dict[str, JobResult] = {}
        self._reasons: list[str] = []
        self._is_listed = False
        self._last_look, self._longest_gap = submitted, 0.0
        # The seconds from the submission until we knew which tasks the job has.
        self._blind_time = 0.0 if tasks else None
        self._timeout: Deadline | None = None

    def _cancel(self) -> None:
        programs.output("scancel", *self._cluster, self.job)

    def details(self) -> dict[str, Any]:
        return {"sent_to": self._sent_to}

    def _why_waiting(self) -> str | None:
        return ", ".join(self._reasons) or None

    def _ask_state(self) -> JobState:
        rows = self._listed()
        self._is_listed = bool(rows)
        now = time.time()
        self._last_look, self._longest_gap = now, max(self._longest_gap, now - self._last_look)
        if self._blind_time is None:
            self._blind_time = self._longest_gap
        self._reasons = _reasons_to_wait((state, why) for _, state, _, why in rows)
        found = {_task(name): ending_of(state, code) for name, state, code, _ in rows}
        self._endings.update({task: ending for task, ending in found.items() if ending})
        self._tasks.update(filter(None, found))  # A directive may have made it an array.
        states = {state for _, state, code, _ in rows if not ending_of(state, code)}
        return state_of(self.job, states, self._reasons)

    def _ask_result(self, known: dict[str, JobResult]) -> JobResult | None:
        for task, own in known.items():
            # Only Slurm knows of a lack of memory or a failed node, and only the job of its clock.
            slurms = self._endings.get(task, own)
            if slurms in (own, own._replace(reason="")) or watch.is_about_gpus(own):
                self._endings[task] = own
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
        found = re.match("([0-9]+)", programs.setting("MinJobAge", *self._cluster))
        return (int(found[1]) or math.inf) if found else 0

    def _from_accounting(self, unlisted: set[str]) -> JobResult | None:
        """Returns the job's ending, or None while slurmdbd may yet hear of these tasks."""
        recorded = self._accounts()
        if recorded:
            unlisted = (unlisted - {""}) | (recorded.keys() - self._endings.keys())
        endings = {task: (recorded or {}).get(task) or _FORGOTTEN for task in unlisted}
        if recorded is not None and _FORGOTTEN in endings.values():
            self._timeout = self._timeout or Deadline(_ACCOUNTING_TIME)
            if self._timeout.left and self.waits_for_accounts:
                return None
        return watch.of_tasks({**endings, **self._endings})

    def _accounts(self) -> dict[str, JobResult | None] | None:
        """Returns sacct's tasks with their endings, or None if the site keeps no accounts."""
        fields = "--format=JobID,State,ExitCode"
        try:
            listed = programs.output("sacct", *self._cluster, "-nPX", f"--jobs={self.job}", fields)
        except SchedulerError as error:
            if programs.has_no_accounts(error):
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
