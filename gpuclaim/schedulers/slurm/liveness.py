"""The signs of life of a Slurm job: its slurmstepd, or any process in its cgroup or with its id."""

import contextlib
import functools
import os
import re
from collections.abc import Iterable, Mapping, Sequence

from gpuclaim.base import processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError
from gpuclaim.base.processes import Process
from gpuclaim.claims.record import JobClaim
from gpuclaim.schedulers.liveness import JobLiveness, SignOfLife, daemons, is_daemon
from gpuclaim.schedulers.slurm import task_files
from gpuclaim.schedulers.slurm.conf import SlurmConf, usual_path
from gpuclaim.schedulers.slurm.controller import Controller

# Users can make cgroups of any name under user.slice.
_JOBS_CGROUP = re.compile(
    r"(?m)^[0-9]+:[^:]*:(?!.*/user\.slice/).*?"
    r"(?:/slurm[^/]*/uid_[0-9]+|slurmstepd[^/]*\.scope)/(?:job_([0-9]+)|(s[0-9A-Z]{13}))(?:/|$)"
)


class SlurmLiveness(JobLiveness):
    """Never proves a job over by itself: an allocation with no step may have no process here."""

    @functools.cached_property
    def _steps(self) -> dict[str, list[SignOfLife]]:
        """Each job's slurmstepd processes."""
        steps: dict[str, list[SignOfLife]] = {}
        for process in daemons("slurmstepd"):
            if title := _step_title(process):
                sign = SignOfLife(process.id, lasts_the_job=title["step"] in ("batch", "extern"))
                steps.setdefault(title["job"], []).append(sign)
        return steps

    def jobs_with_tasks(self) -> set[str]:
        """Returns the jobs that have a script or a step running here, and so are past a Prolog."""
        titles = filter(None, map(_step_title, daemons("slurmstepd")))
        return {title["job"] for title in titles if title["step"] != "extern"}

    def find_daemon(self, claim: JobClaim) -> SignOfLife | None:
        if prolog := super().find_daemon(claim):
            return prolog
        return max(self._steps.get(claim.job, []), key=lambda w: w.lasts_the_job, default=None)

    def suspects(self, claim: JobClaim) -> Iterable[Process]:
        names = [f"job_{claim.job}", *filter(None, [claim.details.sluid])]
        yield from processes.among(
            pid for pid, cgroups in self._cgroups if any(name in cgroups for name in names)
        )
        yield from processes.mentioning("environ", f"SLURM_JOB_ID={claim.job}\0")

    @functools.cached_property
    def _cgroups(self) -> list[tuple[int, str]]:
        return [(pid, text) for pid, text in processes.read_each("cgroup") if "slurm" in text]

    def has_jobs_identity(self, claim: JobClaim, process: Process) -> bool:
        if (owner := _cgroups_owner(process)) and owner in (claim.job, claim.details.sluid):
            return True
        # Only the job's owner could have forged this, and only against their own process.
        marked = process.environment().get("SLURM_JOB_ID") == claim.job
        return marked and processes.owner_name(process) == claim.user

    def is_supervised(self, process: Process) -> bool:
        # salloc's shell has the job's id too, and is the user's own to leave.
        family = (process, *process.ancestors())
        return any(
            p.name == "salloc" or is_daemon(p, "slurmd") or is_daemon(p, "slurmstepd")
            for p in family
        )

    def gets_lasting_sign(self, claim: JobClaim) -> bool:
        return claim.details.contained and not processes.others_are_hidden()

    def ask_scheduler(self, claims: Sequence[JobClaim], deadline: Deadline) -> list[JobClaim]:
        conf_path = usual_path()
        with contextlib.suppress(SchedulerError):
            if os.geteuid() == 0 or not SlurmConf(conf_path, "").hides_jobs:
                return Controller.on_path(conf_path).ended(claims, deadline)
        return []

    def names(self, claims: Sequence[JobClaim], deadline: Deadline) -> dict[str, str]:
        with contextlib.suppress(SchedulerError):
            names = Controller.on_path(usual_path()).names((c.job for c in claims), deadline)
            return {job: name for job, name in names.items() if name != job}
        return {}

    def job_daemons(self) -> list[Process]:
        return list(filter(_step_title, daemons("slurmstepd")))

    def was_given_no_gpu(self, job: str) -> bool:
        """It may instead be older than the hooks, or have been started despite a fault."""
        return "\nexport CUDA_VISIBLE_DEVICES=\n" in (task_files.read(task_files.of_job(job)) or "")

    def job_of(self, process: Process) -> str | None:
        owner = _cgroups_owner(process)
        if owner and owner.isdigit():
            return owner
        # A SLUID does not tell the job's id, but a slurmstepd under the same one does.
        stepds = daemons("slurmstepd") if owner else ()
        relatives = [*process.ancestors(), *(p for p in stepds if _cgroups_owner(p) == owner)]
        return next((title["job"] for title in map(_step_title, relatives) if title), None)

    def has_limited_gpus(self, environment: Mapping[str, str]) -> bool:
        return "SLURM_JOB_ID" in environment and bool(environment.get("CUDA_VISIBLE_DEVICES"))


def _step_title(stepd: Process) -> re.Match[str] | None:
    return re.match(r"slurmstepd: \[(?P<job>[0-9]+)\.(?P<step>\w+)", stepd.read("cmdline"))


def _cgroups_owner(process: Process) -> str | None:
    """Returns the id or the SLUID of the job in whose cgroup the process is."""
    match = _JOBS_CGROUP.search(process.read("cgroup"))
    return match[1] or match[2] if match else None
