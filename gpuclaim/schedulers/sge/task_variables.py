"""The variables that all of a parallel job's tasks get on this host.

They lie in the job's spool folder, from where hooks/gpuclaim-shepherd copies them for each task.
execd removes that folder when the job ends, so the file also shows that the job is still there.
"""

import os
from collections.abc import Mapping
from typing import NamedTuple

from gpuclaim.base import files, processes


def path_in(job_folder: str) -> str:
    # A job can outlast the reboot of one of its hosts, and its claim there cannot.
    return f"{job_folder}/gpuclaim.{processes.boot_id()}"


def write(job_folder: str, variables: Mapping[str, str]) -> None:
    path = path_in(job_folder)
    with files.explained("write", path, "check that the spool has free space"):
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
            return f"={self.claim_id}\n" in files.read_text(path_in(self.job_folder))
        except FileNotFoundError:
            return False
        except OSError:  # Users may be kept out of the spool.
            return True
