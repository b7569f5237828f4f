"""Tells whether a job still exists on this node, from its processes alone."""

import functools
import os
import re
from typing import NamedTuple

from gpuclaim.base import processes
from gpuclaim.base.processes import Process, ProcessId
from gpuclaim.claims.record import Record


class Witness(NamedTuple):
    process: ProcessId
    lasts_the_job: bool = False
    """Once this one has gone, the job is over unless it has left orphans."""


class SlurmStep(NamedTuple):
    job: str
    name: str


class Witnesses:
    """Judges any number of claims from at most one pass over /proc."""

    @functools.cached_property
    def _running(self) -> list[Process]:
        return list(processes.running())

    @functools.cached_property
    def _boot(self) -> str:
        return processes.boot_id()

    @functools.cached_property
    def _slurm_steps(self) -> dict[str, list[Witness]]:
        steps: dict[str, list[Witness]] = {}
        for process in (p for p in self._running if p.name == "slurmstepd" and _is_daemon(p)):
            if step := slurm_step_of(process):
                witness = Witness(process.id, lasts_the_job=step.name in ("batch", "extern"))
                steps.setdefault(step.job, []).append(witness)
        return steps

    def find(self, claim: Record) -> Witness | None:
        if claim.owner.alive():
            return Witness(claim.owner, lasts_the_job=claim.scheduler == "sge")
        if claim.scheduler == "slurm" and (steps := self._slurm_steps.get(claim.job)):
            return max(steps, key=lambda step: step.lasts_the_job)
        return next((Witness(p.id) for p in self._running if belongs_to(claim, p)), None)

    def judge(self, claim: Record) -> bool | None:
        """True if the claim lives, False if it is dead, None if that cannot be seen from here."""
        if claim.boot not in (None, self._boot):
            return False
        if self.find(claim):
            return True
        sees_orphans = not processes.others_are_hidden() or _is_mine(claim)
        return False if claim.scheduler == "sge" and sees_orphans else None


def belongs_to(claim: Record, process: Process) -> bool:
    """Whether the process is provably part of the claim's job."""
    if process.id.start < claim.owner.start:
        return False
    if claim.scheduler == "slurm":
        return _in_slurm_job(claim, process)
    if claim.group_id not in process.groups:
        return False
    # Grid Engine reuses group ids, so the mark means nothing under another job's shepherd.
    return not any(_is_shepherd(p) and p.id != claim.owner for p in (process, *process.ancestors()))


def slurm_step_of(stepd: Process) -> SlurmStep | None:
    title = re.match(r"slurmstepd: \[([0-9]+)\.(\w+)", stepd.read("cmdline"))
    return SlurmStep(title[1], title[2]) if title else None


def slurm_job_by_cgroup(process: Process) -> str | None:
    match = re.search(r"(?m)/slurm.*?/job_([0-9]+)(/|$)", process.read("cgroup"))
    return match[1] if match else None


def _in_slurm_job(claim: Record, process: Process) -> bool:
    if slurm_job_by_cgroup(process) == claim.job:
        return True
    # Only the job's owner could have forged this, and only against their own process.
    marked = process.environment().get("SLURM_JOB_ID") == claim.job
    return marked and processes.owner_name(process) == claim.user


def _is_shepherd(process: Process) -> bool:
    return process.name == "sge_shepherd" and _is_daemon(process)


def _is_daemon(process: Process) -> bool:
    """Anyone can give a process a daemon's name."""
    return process.uid in (0, os.geteuid())


def _is_mine(claim: Record) -> bool:
    return claim.user == processes.user_name(os.geteuid())
