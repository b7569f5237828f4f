"""A file for each running job, named by its group id, so that its processes can find it.

The first line has the shepherd's pid and the job's id, and the others the job's variables.
hooks/gpuclaim-profile.sh and .csh read it too, for logins that start without those variables.
"""

import contextlib
from collections.abc import Mapping

from gpuclaim.base import files
from gpuclaim.base.errors import GpuClaimError
from gpuclaim.claims.folder import make_protected
from gpuclaim.claims.paths import HOOKS_FOLDER
from gpuclaim.claims.record import JobClaim


def write(job: JobClaim, variables: Mapping[str, str]) -> None:
    """Writes the job's file if it can. The job can run without it."""
    lines = [f"{job.owner.pid} {job.job}", *(f"{k}={v}" for k, v in variables.items())]
    with contextlib.suppress(GpuClaimError, OSError):
        make_protected(HOOKS_FOLDER, "jobs")
        files.replace(_path(job.marks.get("group_id")), "\n".join(lines) + "\n")


def remove(job: JobClaim) -> None:
    files.remove(_path(job.marks.get("group_id")))


def job_with_group(group_id: int) -> str | None:
    with contextlib.suppress(OSError, ValueError):
        _shepherd, job = files.read_text(_path(group_id)).partition("\n")[0].split()
        return job
    return None


def _path(group_id: int | None) -> str:
    return f"{HOOKS_FOLDER}/jobs/sge-group-{group_id}"
