"""Counts how often this node has put a job off. The epilog runs between rounds, and keeps it."""

import contextlib
import os
import time

from gpuclaim.base import files
from gpuclaim.claims.ledger import Ledger
from gpuclaim.claims.record import Record

# A job that was deleted, or that ran elsewhere, never comes back to clear its count.
_KEEP_FOR = 86400


def count_one(ledger: Ledger, job: Record) -> int:
    """The count is a sparse file's size, which needs no space on a full file system."""
    folder = ledger.prepare("rounds")
    for name in files.list_folder(folder):
        with contextlib.suppress(FileNotFoundError):
            if os.stat(f"{folder}/{name}").st_mtime < time.time() - _KEEP_FOR:
                files.remove(f"{folder}/{name}")
    with open(_path(ledger, job), "ab") as counter:
        return counter.truncate(counter.tell() + 1)


def forget(ledger: Ledger, job: Record) -> None:
    files.remove(_path(ledger, job))


def _path(ledger: Ledger, job: Record) -> str:
    return f"{ledger.folder}/rounds/{job.scheduler}-{job.job}"
