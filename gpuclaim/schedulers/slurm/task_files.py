"""The files that hooks/gpuclaim-task-prolog reads: a job's status file, and the node's numbering.

A running job's later steps need them too. So each has a copy on disk, in case someone deletes the
hooks' folder. A copy's name begins with the boot's id, which makes it void after a reboot.
"""

import contextlib
import os

from gpuclaim.base import files, processes
from gpuclaim.base.errors import StateError
from gpuclaim.base.paths import PERSISTENT_FOLDER, RUNTIME_FOLDER
from gpuclaim.claims.folder import explained, make_protected


def of_job(job: str) -> str:
    """Returns the name of the job's status file."""
    return f"jobs/slurm-{job}"


def read(name: str) -> str | None:
    """Returns the text of the file or its copy. `name` is its path within the hooks' folder."""
    for path in _paths(name):
        with contextlib.suppress(OSError):
            return files.read_text(path)
    return None


def write(name: str, text: str) -> None:
    """Writes the file and its copy, unless both have this text already."""
    path, copy = _paths(name)
    if os.path.exists(path) and os.path.exists(copy) and read(name) == text:
        return
    with contextlib.suppress(StateError, OSError):
        files.remove(copy)  # No copy is better than an outdated one.
        folder = make_protected(PERSISTENT_FOLDER, _copies())
        files.replace(copy, text)
        boot = processes.boot_id()
        for stale in (other for other in files.list_folder(folder) if boot not in other):
            files.remove(f"{folder}/{stale}")
    make_protected(RUNTIME_FOLDER, "jobs")
    with explained(RUNTIME_FOLDER):
        files.replace(path, text)


def remove(name: str) -> None:
    for path in _paths(name):
        files.remove(path)


def _paths(name: str) -> tuple[str, str]:
    copy = f"{PERSISTENT_FOLDER}/{_copies()}/{processes.boot_id()}.{os.path.basename(name)}"
    return f"{RUNTIME_FOLDER}/{name}", copy


def _copies() -> str:
    return f"slurm.{os.uname().nodename}"
