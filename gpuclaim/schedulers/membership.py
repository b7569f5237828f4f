"""Names the job that a process runs in, as far as an ordinary user can tell."""

import contextlib

from gpuclaim.base import files
from gpuclaim.base.processes import Process
from gpuclaim.claims.ledger import HOOKS_FOLDER
from gpuclaim.claims.witnesses import slurm_job_by_cgroup, slurm_step_of


def job_of(process: Process) -> str | None:
    for group in process.groups:
        with contextlib.suppress(OSError, ValueError):
            profile = files.read_text(f"{HOOKS_FOLDER}/jobs/sge-group-{group}")
            _shepherd, job = profile.partition("\n")[0].split()
            return job
    steps = filter(None, map(slurm_step_of, process.ancestors()))
    return slurm_job_by_cgroup(process) or next((step.job for step in steps), None)
