"""Follows a Slurm job. `sbatch --wait` would not do: it gives 0 for some cancelled jobs."""

import contextlib
import os
from collections.abc import Sequence

from gpuclaim.base import commands
from gpuclaim.base.errors import SchedulerError
from gpuclaim.schedulers import watch
from gpuclaim.schedulers.watch import CANCELLED, OUT_OF_TIME, Ending, PolledWatch

# The states in which a job has ended without a status of its own.
_CUT_SHORT = {
    "CANCELLED": CANCELLED,
    "TIMEOUT": OUT_OF_TIME,
    "DEADLINE": Ending(OUT_OF_TIME.status, "reached its deadline"),
    "OUT_OF_MEMORY": Ending(1, "ran out of host memory"),
    "NODE_FAIL": Ending(1, "ended because its node failed"),
    "BOOT_FAIL": Ending(1, "did not start, because its node failed to boot"),
    "PREEMPTED": Ending(1, "was preempted"),
}
_FORGOTTEN = Ending(1, "has ended, but Slurm no longer knows how")
_UNLISTED_TASK = Ending(1, "was cancelled, or ended too long ago for Slurm to know how")


def ending_of(state: str, code: str) -> Ending | None:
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
    return Ending(status) if status or state == "COMPLETED" else Ending(1, "failed to start")


class SlurmWatch(PolledWatch):
    """Collects the endings of a job's tasks. Slurm forgets each after some minutes."""

    def __init__(self, job: str, tasks: Sequence[int] = (), cluster: str = "") -> None:
        super().__init__(job)
        self._tasks = set(map(str, tasks))
        self._cluster = [f"--clusters={cluster}"] if cluster else []
        self._endings: dict[str, Ending] = {}
        self._reasons: list[str] = []

    def cancel(self) -> None:
        if not self.ask():  # A job that has ended needs no scancel.
            commands.output("scancel", *self._cluster, self.job)

    def why_waiting(self) -> str | None:
        return ", ".join(self._reasons) or None

    def ask(self) -> Ending | None:
        rows = self._listed()
        self._reasons = sorted({why for _, state, _, why in rows if state == "PENDING"} - {"None"})
        found = {_task(name): ending_of(state, code) for name, state, code, _ in rows}
        self._endings.update({task: ending for task, ending in found.items() if ending})
        self._tasks.update(filter(None, found))  # A directive may have made it an array.
        if None in found.values():
            return None
        # A queued task that is cancelled by itself leaves no trace in the list.
        unlisted = dict.fromkeys(self._tasks, _UNLISTED_TASK)
        if not rows or unlisted.keys() - self._endings.keys():
            self._endings.update(self._from_accounting())
        return watch.of_tasks({**unlisted, **self._endings}) if self._endings else _FORGOTTEN

    def _listed(self) -> list[list[str]]:
        """Returns the id, state, exit code and reason for waiting of each of the job's tasks."""
        fields = "--Format=JobArrayID:|,State:|,exit_code:|,Reason:"
        try:
            listed = commands.output(
                "squeue", *self._cluster, "-ahr", "--states=all", f"--jobs={self.job}", fields
            )
        except SchedulerError as error:
            if "Invalid job id" not in str(error):
                raise
            return []
        return [line.strip().split("|", 3) for line in listed.splitlines() if "|" in line]

    def _from_accounting(self) -> dict[str, Ending]:
        endings, fields = {}, "--format=JobID,State,ExitCode"
        with contextlib.suppress(SchedulerError):  # A site need not keep accounts.
            listed = commands.output("sacct", *self._cluster, "-nPX", f"--jobs={self.job}", fields)
            for name, state, code in (line.split("|") for line in listed.splitlines()):
                if ending := ending_of(state.split()[0], code):
                    endings[_task(name)] = ending
        return endings


def _task(name: str) -> str:
    return name.partition("_")[2]
