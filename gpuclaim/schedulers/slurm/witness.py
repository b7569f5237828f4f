"""The witnesses of a Slurm job: its slurmstepd, or any process in its cgroup or with its id."""

import contextlib
import functools
import os
import re
from collections.abc import Mapping, Sequence

from gpuclaim.base import processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError
from gpuclaim.base.processes import Process
from gpuclaim.claims.record import JobClaim
from gpuclaim.schedulers.slurm.conf import DEFAULT_PATH, SlurmConf
from gpuclaim.schedulers.slurm.controller import Controller
from gpuclaim.schedulers.witness import Witness, Witnesses, is_daemon

HAS_EXTERN_STEP = "contained"
"""The stored name of the mark which says that a slurmstepd runs for the whole allocation."""


class SlurmWitnesses(Witnesses):
    """Never proves a job over by itself: an allocation with no step may have no process here."""

    @functools.cached_property
    def _steps(self) -> dict[str, list[Witness]]:
        """Each job's slurmstepd processes."""
        steps: dict[str, list[Witness]] = {}
        for process in self.running:
            if is_daemon(process, "slurmstepd") and (title := _step_title(process)):
                witness = Witness(process.id, lasts_the_job=title["step"] in ("batch", "extern"))
                steps.setdefault(title["job"], []).append(witness)
        return steps

    def find_daemon(self, claim: JobClaim) -> Witness | None:
        if prolog := super().find_daemon(claim):
            return prolog
        return max(self._steps.get(claim.job, []), key=lambda w: w.lasts_the_job, default=None)

    def is_marked(self, claim: JobClaim, process: Process) -> bool:
        if _job_by_cgroup(process) == claim.job:
            return True
        # Only the job's owner could have forged this, and only against their own process.
        marked = process.environment().get("SLURM_JOB_ID") == claim.job
        return marked and processes.owner_name(process) == claim.user

    def gets_lasting_witness(self, claim: JobClaim) -> bool:
        return claim.marks.get(HAS_EXTERN_STEP) is True and not processes.others_are_hidden()

    def ask_scheduler(self, claims: Sequence[JobClaim], deadline: Deadline) -> list[JobClaim]:
        conf_path = os.environ.get("SLURM_CONF", DEFAULT_PATH)
        with contextlib.suppress(SchedulerError):
            if os.geteuid() == 0 or not SlurmConf(conf_path, "").hides_jobs:
                controller = Controller(conf_path, os.environ.get("PATH", os.defpath))
                return controller.ended(claims, deadline)
        return []

    def job_of(self, process: Process) -> str | None:
        titles = filter(None, map(_step_title, process.ancestors()))
        return _job_by_cgroup(process) or next((title["job"] for title in titles), None)

    def has_limited_gpus(self, environment: Mapping[str, str]) -> bool:
        return "SLURM_JOB_ID" in environment and bool(environment.get("CUDA_VISIBLE_DEVICES"))


def _step_title(stepd: Process) -> re.Match[str] | None:
    return re.match(r"slurmstepd: \[(?P<job>[0-9]+)\.(?P<step>\w+)", stepd.read("cmdline"))


def _job_by_cgroup(process: Process) -> str | None:
    match = re.search(r"(?m)/slurm.*?/job_([0-9]+)(/|$)", process.read("cgroup"))
    return match[1] if match else None
