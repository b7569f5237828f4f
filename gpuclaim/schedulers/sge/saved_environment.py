"""Takes a user's variables to their job in a private file. `qsub -V` would show them to everyone.

The file has a header and then each NAME=VALUE, all ended by NUL. templates/sge.sh.j2 reads it. A
job may run again, so the file stays until qmaster no longer has a job whose context names it.
"""

import contextlib
import logging
import os
import re
import time
from collections.abc import Iterator, Mapping

from gpuclaim.base import files
from gpuclaim.base.errors import RequestError, SchedulerError
from gpuclaim.claims import shares
from gpuclaim.node import containers
from gpuclaim.schedulers import environment
from gpuclaim.schedulers.sge import cell, job_states

HEADER = "gpuclaim environment 1"
PUBLIC = ("PATH", "LD_LIBRARY_PATH", *containers.FILE_VARIABLES, *shares.FRAMEWORK_VARIABLES)
"""Grid Engine or the prolog adds to these or fills them in, and so has to see the user's own."""
_FOR_QSUB = "HOME KRB5CCNAME LANG LC_* LOGNAME MAIL SGE_* SHELL TMPDIR TZ USER"

_PREFIX = ".gpuclaim-environment"
# For how long a file stays although no job names it. A rendered script may be submitted later.
_SECONDS_KEPT = {"submitted": 3600, "rendered": 90 * 86_400}


def hidden_from_qsub() -> set[str]:
    """Returns the names of the variables that qsub can do without. sge_request may have -V."""
    return set(os.environ) - environment.matching([*_FOR_QSUB.split(), *PUBLIC])


def save(variables: Mapping[str, str], log_folder: str, is_rendered: bool) -> str:
    """Returns the path of a file that has the variables, and that only this user can read."""
    if odd := [name for name in variables if not re.fullmatch(r"(?a)(?!\d)\w+|BASH_FUNC_.+", name)]:
        message = "gpuclaim: bash cannot set these variables, so the job does not get them: %s"
        logging.getLogger("gpuclaim").warning(message, ", ".join(map(repr, odd)))
    entries = [HEADER, *(f"{name}={value}" for name, value in sorted(variables.items()))]
    content, failures = os.fsencode("".join(f"{entry}\0" for entry in entries)), []
    own_folder = files.state_folder("environments")
    # A home may be missing or full. The job needs the folder of its log in any case.
    for folder in (own_folder, log_folder):
        try:
            if folder == own_folder:
                files.make_private_folder(folder)
            _remove_unused(folder)
            if is_rendered:
                return _find_rendered(folder, content) or _write(folder, "rendered", content)
            return _write(folder, "submitted", content)
        except OSError as error:
            failures.append(f"{folder} ({error.strerror})")
    raise RequestError(
        f"cannot save your environment in {' or '.join(failures)}",
        files.SHARE_STATE,
    )


def _write(folder: str, kind: str, content: bytes) -> str:
    path = f"{folder}/{_start_of_name(kind)}{os.urandom(8).hex()}"
    with open(files.create(path, 0o600), "wb") as file:
        try:
            if os.fstat(file.fileno()).st_mode & 0o077:
                raise PermissionError(0, "its file system cannot keep a file private")
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        except BaseException:
            files.remove(path)
            raise
    return path


def _find_rendered(folder: str, content: bytes) -> str | None:
    """Returns an earlier script's file with the same content. Its time starts again."""
    for path, _ in _own_files(folder, "rendered"):
        with contextlib.suppress(OSError):
            if files.read_bytes(path) == content:
                os.utime(path)
                return path
    return None


def _remove_unused(folder: str) -> None:
    """Removes the old files that no job names. This asks qmaster about once an hour at most."""
    found = [
        (path, age > seconds, kind)
        for kind, seconds in _SECONDS_KEPT.items()
        for path, age in _own_files(folder, kind)
    ]
    if not any(is_old for _, is_old, _ in found):
        return
    try:
        jobs = job_states.all_records() if cell.master_name() else ""
    except SchedulerError:
        return
    for path, is_old, kind in found:
        # A job's own files have names that begin with that of the one it was given.
        if is_old and os.path.basename(path).partition("+")[0] not in jobs:
            files.remove(path)
        elif is_old or kind == "submitted":
            with contextlib.suppress(OSError):
                os.utime(path)


def _own_files(folder: str, kind: str) -> Iterator[tuple[str, float]]:
    """Yields each file's path, and the seconds since it was last used."""
    start = _start_of_name(kind)
    for path in (f"{folder}/{name}" for name in os.listdir(folder) if name.startswith(start)):
        with contextlib.suppress(OSError):
            if (status := os.lstat(path)).st_uid == os.geteuid():
                yield path, time.time() - status.st_mtime


def _start_of_name(kind: str) -> str:
    """Cells may share a home, and each knows only of its own jobs."""
    master = re.sub(r"(?a)\W", "_", cell.identity())
    return f"{_PREFIX}.{master}.{kind}."
