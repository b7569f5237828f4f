"""The variables and limits that all of a parallel job's tasks get on this host.

They lie in the job's spool folder, from where hooks/gpuclaim-shepherd applies them to each task.
execd removes that folder when the job ends, so the files also show that the job is still there.
"""

import os
from collections.abc import Mapping
from typing import NamedTuple

from gpuclaim.base import files, processes
from gpuclaim.base.text import comma_list
from gpuclaim.claims.record import JobClaim
from gpuclaim.schedulers.adapter import Limits


def path_in(job_folder: str) -> str:
    # A job can outlast the reboot of one of its hosts, and its claim there cannot.
    return f"{job_folder}/gpuclaim.{processes.boot_id()}"


def write(job: JobClaim, job_folder: str, variables: Mapping[str, str], limits: Limits) -> None:
    """Writes both files. The variables come last, since they tell the shepherd hook to go ahead.

    The file of limits has a line each for the run's id, its cgroup, its denied files and its CPUs.
    """
    path = path_in(job_folder)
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
            limits = files.read_text(f"{path_in(self.job_folder)}.limits")
            return limits.startswith(f"{self.claim_id}\n")
        except FileNotFoundError:
            return False
        except OSError:  # Users may be kept out of the spool.
            return True
