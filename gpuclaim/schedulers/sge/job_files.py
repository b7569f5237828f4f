"""The files by which a job's logins and tasks get its variables.

Each running job or task has one that is named by its group id, so that its processes can find it.
The first line has the shepherd's pid and the job's id, and the others the job's variables.
hooks/gpuclaim-profile.sh and .csh read it too, for logins that start without those variables.
hooks/gpuclaim-shepherd writes those of tasks.

A parallel job also has its variables and limits in its spool folder, from where that script applies
them to each task. execd removes the folder with the job, so they also show that it is still there.
"""

import contextlib
import os
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from gpuclaim.base import files, processes
from gpuclaim.base.errors import GpuClaimError
from gpuclaim.base.paths import RUNTIME_FOLDER
from gpuclaim.base.processes import Process
from gpuclaim.base.text import comma_list
from gpuclaim.claims.folder import JobFolder, make_protected
from gpuclaim.claims.record import JobClaim
from gpuclaim.schedulers.adapter import Limits

_FOLDER, _PREFIX = f"{RUNTIME_FOLDER}/jobs", "sge-group-"
# Grid Engine's own variable, as it is in a job that is no array.
_NO_ARRAY = "SGE_TASK_ID=undefined"
OUTPUT_VARIABLE = "GPUCLAIM_OUTPUT"
RERUNS, DISPLACED = "gpuclaim.reruns", "gpuclaim.displaced"
"""In a spool folder: the job is requeued if it is displaced, and why that has happened."""
STAYS = "gpuclaim.stays"
"""There too: the site's own set-up has failed to requeue it, so its GPUs are not to be offered."""


class Group(NamedTuple):
    """What one file says."""

    number: int
    shepherd_pid: int
    job: str
    claim_id: str | None
    shown_as: str | None
    output: str | None


def output_variable(path: str) -> str:
    """Returns the setting that names the job's error file. In hex, any path is one plain word."""
    return f"{OUTPUT_VARIABLE}={os.fsencode(path).hex()}"


def output_in(value: str | None) -> str | None:
    with contextlib.suppress(ValueError):
        return os.fsdecode(bytes.fromhex(value or "")) or None
    return None


def write(job: JobClaim, variables: Mapping[str, str]) -> None:
    """Writes the job's file if it can. The job can run without it."""
    lines = [f"{job.owner.pid} {job.job}", *(f"{k}={v}" for k, v in variables.items())]
    lines += [_NO_ARRAY] if job.shown_as else []
    lines += [output_variable(output)] if (output := files.path_of_errors()) else []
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
        variables = dict(line.partition("=")[::2] for line in text.splitlines())
        claim, output = variables.get("GPUCLAIM_CLAIM"), output_in(variables.get(OUTPUT_VARIABLE))
        shown_as = job.partition(".")[0] if _NO_ARRAY in text.splitlines() else None
        return Group(number, int(shepherd), job, claim or None, shown_as, output)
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


def _variables_of_tasks(job_folder: str) -> str:
    # A job can outlast the reboot of one of its hosts, and its claim there cannot.
    return f"{job_folder}/gpuclaim.{processes.boot_id()}"


def write_for_tasks(
    job: JobClaim, job_folder: str, variables: Mapping[str, str], limits: Limits
) -> None:
    """Writes both files. The variables come last, since they tell the shepherd hook to go ahead.

    The file of limits has a line each for the run's id, its cgroup, its denied files and its CPUs.
    """
    path = _variables_of_tasks(job_folder)
    lines = [job.id, limits.cgroup, " ".join(limits.denied_files), comma_list(limits.cpus)]
    with files.explained("write", path, "check that the spool has free space"):
        files.replace(f"{path}.limits", "".join(f"{line}\n" for line in lines))
        files.replace(path, "".join(f"{name}={value}\n" for name, value in variables.items()))


class SpooledRun(NamedTuple):
    """One run of a job, on a host where it has no shepherd between its tasks."""

    claim_id: str
    job_folder: str
    job_file: str | None
    """execd removes this even where KEEP_ACTIVE keeps the folder."""

    def alive(self) -> bool:
        """Whether execd still has this run. A later one has the same folder, but another claim."""
        try:
            if self.job_file:
                os.stat(self.job_file)
            limits = files.read_text(f"{_variables_of_tasks(self.job_folder)}.limits")
            return limits.startswith(f"{self.claim_id}\n")
        except FileNotFoundError:
            return False
        except OSError:  # Users may be kept out of the spool.
            return True
