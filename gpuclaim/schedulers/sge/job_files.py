"""A file for each running job or task, named by its group id, so that its processes can find it.

The first line has the shepherd's pid and the job's id, and the others the job's variables.
hooks/gpuclaim-profile.sh and .csh read it too, for logins that start without those variables.
hooks/gpuclaim-shepherd writes those of tasks.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gpuclaim.base import files
from gpuclaim.base.errors import GpuClaimError
from gpuclaim.base.processes import Process
from gpuclaim.claims.folder import JobFolder, make_protected
from gpuclaim.claims.paths import RUNTIME_FOLDER
from gpuclaim.claims.record import JobClaim

_FOLDER, _PREFIX = f"{RUNTIME_FOLDER}/jobs", "sge-group-"
# Grid Engine's own variable, as it is in a job that is no array.
_NO_ARRAY = "SGE_TASK_ID=undefined"


class Group(NamedTuple):
    """What one file says."""

    number: int
    shepherd_pid: int
    job: str
    claim_id: str | None
    shown_as: str | None


def write(job: JobClaim, variables: Mapping[str, str]) -> None:
    """Writes the job's file if it can. The job can run without it."""
    lines = [f"{job.owner.pid} {job.job}", *(f"{k}={v}" for k, v in variables.items())]
    lines += [_NO_ARRAY] if job.shown_as else []
    if number := job.details.group_id:
        with contextlib.suppress(GpuClaimError, OSError):
            make_protected(RUNTIME_FOLDER, "jobs")
            files.replace(_path(number), "\n".join(lines) + "\n")


def remove(job: JobClaim) -> None:
    files.remove(_path(job.details.group_id))


def remove_stale() -> None:
    """Removes the files that tasks have left, since they have no epilog. A claim's own stay."""
    with contextlib.suppress(GpuClaimError):
        claim_ids = {name.partition("@")[2] for name in JobFolder().names()}
        for group in read_all():
            if group.claim_id not in claim_ids and not Process.find(group.shepherd_pid):
                files.remove(_path(group.number))


def read(number: int) -> Group | None:
    with contextlib.suppress(OSError, ValueError):
        text = files.read_text(_path(number))
        shepherd, job = text.partition("\n")[0].split()
        claim = re.search(r"(?m)^GPUCLAIM_CLAIM=(.+)", text)
        shown_as = job.partition(".")[0] if _NO_ARRAY in text.splitlines() else None
        return Group(number, int(shepherd), job, claim[1] if claim else None, shown_as)
    return None


def read_all() -> Iterator[Group]:
    with contextlib.suppress(OSError):
        for name in files.list_folder(_FOLDER):
            if (match := re.fullmatch(f"{_PREFIX}([0-9]+)", name)) and (
                group := read(int(match[1]))
            ):
                yield group


def _path(number: int | None) -> str:
    return f"{_FOLDER}/{_PREFIX}{number}"
