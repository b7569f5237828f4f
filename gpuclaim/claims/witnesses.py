"""Tells whether a job still exists on this node, from its processes alone."""

import functools
import os
from typing import NamedTuple

from gpuclaim.base import processes
from gpuclaim.base.processes import Process, ProcessId
from gpuclaim.claims.record import Record


class Witness(NamedTuple):
    process: ProcessId
    lasts_the_job: bool = False
    """Once this one has gone, the job is over unless it has left orphans."""


class Witnesses:
    """Judges any number of claims from at most one pass over /proc."""

    @functools.cached_property
    def _running(self) -> list[Process]:
        return list(processes.running())

    @functools.cached_property
    def _boot(self) -> str:
        return processes.boot_id()

    def find(self, claim: Record) -> Witness | None:
        if claim.owner.alive():
            return Witness(claim.owner, lasts_the_job=claim.scheduler == "sge")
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
    if process.id.start < claim.owner.start or claim.group_id not in process.groups:
        return False
    # Grid Engine reuses group ids, so the mark means nothing under another job's shepherd.
    return not any(_is_shepherd(p) and p.id != claim.owner for p in (process, *process.ancestors()))


def _is_shepherd(process: Process) -> bool:
    return process.name == "sge_shepherd" and _is_daemon(process)


def _is_daemon(process: Process) -> bool:
    """Anyone can give a process a daemon's name."""
    return process.uid in (0, os.geteuid())


def _is_mine(claim: Record) -> bool:
    return claim.user == processes.user_name(os.geteuid())
