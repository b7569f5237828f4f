"""Tells whether a job still exists on this node."""

import os
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from gpuclaim.base import processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.processes import Process, ProcessId
from gpuclaim.claims.record import JobClaim

ALIVE, IN_DOUBT, DEAD = "alive", "in doubt", "dead"

# The process that last proved each claim alive, by id. Remembering it saves searching again.
_last_orphans: dict[str, ProcessId] = {}


class Proof(Protocol):
    def alive(self) -> bool: ...


class SignOfLife(NamedTuple):
    """A process, or a file of the scheduler's, that exists only while the job does."""

    proof: Proof
    lasts_the_job: bool = False
    """Once this one has gone, the job is over unless it has left orphans."""


class JobLiveness:
    """Looks for jobs' signs of life. It lists the processes once, so make a new one each time.

    Each scheduler overrides what it knows better. As it stands, this class knows only a claim's
    owner, and keeps in doubt any claim whose owner has gone.
    """

    def judge(self, claim: JobClaim) -> str:
        """Returns ALIVE, DEAD, or IN_DOUBT if the answer cannot be seen from here."""
        if claim.predates_boot():
            return DEAD
        if self.find(claim):
            return ALIVE
        return DEAD if self.absence_is_proof(claim) else IN_DOUBT

    def is_dead(self, claim: JobClaim) -> bool:
        """Whether `judge` gives DEAD. It spares the search where that could prove nothing."""
        return claim.predates_boot() or (self.absence_is_proof(claim) and not self.find(claim))

    def find(self, claim: JobClaim) -> SignOfLife | None:
        """Returns the scheduler's own process for the job, or else any process of the job's."""
        if daemon := self.find_daemon(claim):
            return daemon
        if (last := _last_orphans.get(claim.id)) and last.alive():
            return SignOfLife(last)
        for process in self.suspects(claim):
            if self.belongs_to(claim, process):
                _last_orphans[claim.id] = process.id
                return SignOfLife(process.id)
        _last_orphans.pop(claim.id, None)
        return None

    def belongs_to(self, claim: JobClaim, process: Process) -> bool:
        """Whether the process is provably part of the claim's job."""
        return process.id.start >= claim.owner.start and self.has_jobs_identity(claim, process)

    def leftovers(self, claim: JobClaim) -> list[Process]:
        """Returns the processes of a job that is over, which the scheduler will never end."""
        own = (process for process in self.members(claim) if self.may_kill(claim, process))
        return list({p.id: p for p in own if not self.is_supervised(p)}.values())

    def may_kill(self, claim: JobClaim, process: Process) -> bool:
        """Whether it is the job's, and its user's too. A site's real group may have a job's id."""
        return self.belongs_to(claim, process) and processes.owner_name(process) == claim.user

    def members(self, claim: JobClaim) -> Iterable[Process]:
        """Returns the `suspects`, and any that may be the job's without keeping it alive."""
        return self.suspects(claim)

    def find_daemon(self, claim: JobClaim) -> SignOfLife | None:
        """Returns what the scheduler itself keeps for the job, which is usually a process."""
        return SignOfLife(claim.owner) if claim.owner.alive() else None

    def suspects(self, claim: JobClaim) -> Iterable[Process]:
        """Returns the processes that may be the job's. It must be quick among thousands."""
        return ()

    def has_jobs_identity(self, claim: JobClaim, process: Process) -> bool:
        """Whether the process has the job's cgroup, group or variables."""
        return False

    def is_supervised(self, process: Process) -> bool:
        """Whether the process is the scheduler's own, or one that the scheduler will still end."""
        return False

    def absence_is_proof(self, claim: JobClaim) -> bool:
        """Whether the job must be over if it has no sign of life."""
        return False

    def gets_lasting_sign(self, claim: JobClaim) -> bool:
        """Whether a sign of life that lasts the job is sure to appear soon after the prolog."""
        return False

    def ask_scheduler(self, claims: Sequence[JobClaim], deadline: Deadline) -> list[JobClaim]:
        """Returns those of the claims in doubt whose jobs, as any user can learn, are over."""
        return []

    def names(self, claims: Sequence[JobClaim], deadline: Deadline) -> dict[str, str]:
        """Returns what users call the claims' jobs, by id, where that differs from the id."""
        return {}

    def job_daemons(self) -> list[Process]:
        """Returns the scheduler's own processes for the jobs that it runs on this node."""
        return []

    def was_given_no_gpu(self, job: str) -> bool:
        """For a job without a claim: whether that is because a prolog has given it no GPU."""
        return True

    def job_of(self, process: Process) -> str | None:
        """Returns the id of the job that the process runs in."""
        return None

    def job_shown_as(self, process: Process) -> str | None:
        """Returns what users call that job, if it is known to differ from the id."""
        return None

    def has_limited_gpus(self, environment: Mapping[str, str]) -> bool:
        """Whether this is the environment of a job whose GPUs the scheduler itself has set."""
        return False


def is_daemon(process: Process, name: str) -> bool:
    """Whether the process is the daemon of this name. Any user could give a process that name."""
    return process.name == name and process.uid in (0, os.geteuid())


def daemons(name: str) -> list[Process]:
    """Returns the running daemons of this name."""
    return [process for process in processes.mentioning("comm", name) if is_daemon(process, name)]
