"""The witnesses of a Grid Engine job: its shepherd, or any process with its group id."""

import functools
import os
from collections.abc import Iterable

from gpuclaim.base import processes
from gpuclaim.base.processes import Process
from gpuclaim.claims.record import JobClaim
from gpuclaim.schedulers.sge import job_files
from gpuclaim.schedulers.witness import Witness, Witnesses, is_daemon


class SgeWitnesses(Witnesses):
    """Goes by processes alone: qmaster forgets a job whose orphans live on."""

    def find_daemon(self, claim: JobClaim) -> Witness | None:
        return Witness(claim.owner, lasts_the_job=True) if claim.owner.alive() else None

    def suspects(self, claim: JobClaim) -> Iterable[Process]:
        group = str(claim.marks.get("group_id"))
        return processes.among(pid for pid, groups in self._groups if group in groups)

    @functools.cached_property
    def _groups(self) -> list[tuple[int, str]]:
        """Each pid, with the line that lists its groups."""
        return [
            (pid, status.partition("\nGroups:")[2].partition("\n")[0])
            for pid, status in processes.read_each("status")
        ]

    def is_marked(self, claim: JobClaim, process: Process) -> bool:
        if claim.marks.get("group_id") not in process.groups:
            return False
        # Grid Engine reuses group ids, so the mark means nothing under another job's shepherd.
        family = (process, *process.ancestors())
        return not any(is_daemon(p, "sge_shepherd") and p.id != claim.owner for p in family)

    def absence_is_proof(self, claim: JobClaim) -> bool:
        # Under hidepid, a user cannot see the orphans of another's job.
        return not processes.others_are_hidden() or claim.user == processes.user_name(os.geteuid())

    def job_of(self, process: Process) -> str | None:
        return next(filter(None, map(job_files.job_with_group, process.groups)), None)
