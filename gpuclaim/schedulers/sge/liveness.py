"""The signs of life of a Grid Engine job: its shepherd, or any process in its cgroup or group.

On a parallel job's other hosts they are execd's files of the job, or any task that still runs.
"""

import functools
import os
from collections.abc import Iterator

from gpuclaim.base import processes
from gpuclaim.base.processes import Process
from gpuclaim.claims.record import JobClaim
from gpuclaim.confinement import cgroups
from gpuclaim.confinement.cgroups import Cgroup
from gpuclaim.schedulers.liveness import JobLiveness, SignOfLife, daemons, is_daemon
from gpuclaim.schedulers.sge import job_files


class SgeLiveness(JobLiveness):
    """Goes by this host alone: qmaster forgets a job whose orphans live on."""

    def find_daemon(self, claim: JobClaim) -> SignOfLife | None:
        if claim.owner.alive():
            return SignOfLife(claim.owner, lasts_the_job=not claim.details.job_folder)
        if claim.details.job_folder:
            run = job_files.SpooledRun(claim.id, claim.details.job_folder, claim.details.job_file)
            return SignOfLife(run, lasts_the_job=True) if run.alive() else None
        return None

    def suspects(self, claim: JobClaim) -> Iterator[Process]:
        confined = Cgroup(claim.details.cgroup).members() if claim.details.cgroup else []
        if not claim.details.job_folder:
            yield from confined
        group = str(claim.details.group_id)
        yield from processes.among(pid for pid, groups in self._groups if group in groups.split())
        # A task has no epilog, so only its starter counts. That ends with the task's command,
        # and what the task has left behind then keeps no claim.
        tasks = (*confined, *self.members(claim))
        yield from (process for process in tasks if process.name == "qrsh_starter")

    def members(self, claim: JobClaim) -> Iterator[Process]:
        numbers = {str(number) for number in self._shepherds(claim)}
        return processes.among(
            pid for pid, groups in self._groups if not numbers.isdisjoint(groups.split())
        )

    def _shepherds(self, claim: JobClaim) -> dict[int | None, int]:
        """Returns the pid of the job's shepherd and of each task's, by their group ids."""
        tasks = [(g.number, g.shepherd_pid) for g in self._group_files if g.claim_id == claim.id]
        return dict([*tasks, (claim.details.group_id, claim.owner.pid)])

    @functools.cached_property
    def _group_files(self) -> list[job_files.Group]:
        return list(job_files.read_all())

    @functools.cached_property
    def _groups(self) -> list[tuple[int, str]]:
        """Each pid, with the line that lists its groups."""
        return [
            (pid, status.partition("\nGroups:")[2].partition("\n")[0])
            for pid, status in processes.read_each("status")
        ]

    def has_jobs_identity(self, claim: JobClaim, process: Process) -> bool:
        if claim.details.cgroup and (confined_as := cgroups.claim_id_of(process)):
            return confined_as == claim.id
        shepherds = self._shepherds(claim)
        if not (own := {shepherds[group] for group in process.groups if group in shepherds}):
            return False
        # Grid Engine reuses group ids, so the group means nothing under another job's shepherd.
        family = (process, *process.ancestors())
        return not any(is_daemon(p, "sge_shepherd") and p.id.pid not in own for p in family)

    def is_supervised(self, process: Process) -> bool:
        return any(is_daemon(p, "sge_shepherd") for p in (process, *process.ancestors()))

    def absence_is_proof(self, claim: JobClaim) -> bool:
        # Under hidepid, a user cannot see the orphans of another's job.
        return not processes.others_are_hidden() or claim.user == processes.user_name(os.geteuid())

    def job_daemons(self) -> list[Process]:
        return daemons("sge_shepherd")

    def job_of(self, process: Process) -> str | None:
        return next((group.job for group in map(job_files.read, process.groups) if group), None)

    def job_shown_as(self, process: Process) -> str | None:
        groups = map(job_files.read, process.groups)
        return next((group.shown_as for group in groups if group), None)
