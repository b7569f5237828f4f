"""Faults of the node that only a prolog can meet. It notes them here for the load sensor."""

import contextlib
import os
import time

from gpuclaim.base import files
from gpuclaim.base.errors import StateError
from gpuclaim.claims.folder import make_protected

OVERBOOKED = "overbooked"
"""The scheduler has sent a job for more GPUs than this sound node has left."""
CANNOT_CONFINE = "unconfined"
HAS_EARLIER_JOBS = "earlier-jobs"
"""The installer notes this one: jobs may have started without the hooks since it last looked."""
_FOLDER = "node-faults"


def note(root: str, fault: str) -> None:
    with contextlib.suppress(StateError, OSError):
        files.replace(f"{make_protected(root, _FOLDER)}/{fault}", "")


def was_noted(root: str, fault: str, within_seconds: float = float("inf")) -> bool:
    with contextlib.suppress(OSError):
        return abs(time.time() - os.stat(f"{root}/{_FOLDER}/{fault}").st_mtime) < within_seconds
    return False


def forget(root: str, fault: str) -> None:
    files.remove(f"{root}/{_FOLDER}/{fault}")
