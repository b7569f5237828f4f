"""A record of each job that has a cgroup, so that the cgroup is removed however the job ends.

Jobs without GPUs have one too, and so do logins, which is why the ledger cannot serve.
"""

import contextlib
import os
import time

from gpuclaim.base import files, processes
from gpuclaim.base.errors import StateError
from gpuclaim.base.paths import PERSISTENT_FOLDER
from gpuclaim.claims.folder import make_protected
from gpuclaim.claims.record import JobClaim, decode_job_claim

# Cgroups outlast a tidy-up of /run, so these records must too. Hosts may share the folder.
_NAME = f"cgroups.{os.uname().nodename}"


def add(job: JobClaim) -> None:
    """Stores the record if it can. The job's epilog needs none."""
    text = job._replace(created=time.time(), boot=processes.boot_id()).encode()
    with contextlib.suppress(StateError, OSError):
        files.replace(f"{make_protected(PERSISTENT_FOLDER, _NAME)}/{job.id}", text)


def exist() -> bool:
    """Whether this node has ever confined a job."""
    return os.path.isdir(_path(""))


def find(job_id: str) -> JobClaim | None:
    with contextlib.suppress(OSError):
        return decode_job_claim(job_id, (), files.read_bytes(_path(job_id)))
    return None


def without_owner() -> list[JobClaim]:
    """Returns the jobs whose owning process has gone. The others' files are not even read."""
    with contextlib.suppress(OSError):
        named = (decode_job_claim(name, (), b"") for name in os.listdir(_path("")))
        return list(filter(None, (find(job.id) for job in named if job and not job.owner.alive())))
    return []


def of_kind(scheduler: str) -> list[JobClaim]:
    names = (name for name in files.list_folder(_path("")) if name.startswith(f"{scheduler}-"))
    return list(filter(None, map(find, names)))


def remove(job: JobClaim) -> None:
    files.remove(_path(job.id))


def _path(job_id: str) -> str:
    return f"{PERSISTENT_FOLDER}/{_NAME}/{job_id}"
