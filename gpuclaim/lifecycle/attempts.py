"""Counts how often this node has requeued a job."""

import contextlib
import os
import time

from gpuclaim.base import files
from gpuclaim.claims.folder import make_protected
from gpuclaim.claims.record import JobClaim

# A job that was deleted, or that ran elsewhere, never comes back to clear its count.
_KEEP_FOR = 86400
_MOST_FAILURES_A_DAY = 3
_FAILED, _WAITS = ".failed", ".waits"


def count_one(root: str, job: JobClaim, only_waits: bool) -> int:
    """Adds an attempt, and returns the count. It is a sparse file's size, which needs no space.

    Those at which the job `only_waits` are counted apart, so that they use up no others.
    """
    folder = make_protected(root, "rounds")
    for name in files.list_folder(folder):
        with contextlib.suppress(FileNotFoundError):
            if os.stat(f"{folder}/{name}").st_mtime < time.time() - _KEEP_FOR:
                files.remove(f"{folder}/{name}")
    with open(_path(root, job) + (_WAITS if only_waits else ""), "ab") as counter:
        return counter.truncate(counter.tell() + 1)


def count_failure(root: str, job: JobClaim) -> bool:
    """Notes that the node fails this job. Returns False instead if it has failed too many today.

    An unhealthy node would otherwise work its way through the whole queue.
    """
    failed = [name for name in files.list_folder(f"{root}/rounds") if name.endswith(_FAILED)]
    if len(failed) >= _MOST_FAILURES_A_DAY:
        return False
    os.replace(_path(root, job), _path(root, job) + _FAILED)
    return True


def forget(root: str, job: JobClaim) -> None:
    for ending in ("", _WAITS):
        files.remove(_path(root, job) + ending)


def _path(root: str, job: JobClaim) -> str:
    return f"{root}/rounds/{job.scheduler}-{job.job}"
