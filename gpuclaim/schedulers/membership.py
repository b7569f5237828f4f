"""Names the job that a process runs in, as far as an ordinary user can tell."""

import contextlib
import re

from gpuclaim.base import files
from gpuclaim.base.processes import Process
from gpuclaim.claims.ledger import HOOKS_FOLDER


def job_of(process: Process) -> str | None:
    for group in process.groups:
        with contextlib.suppress(OSError, ValueError):
            first_line = files.read_text(f"{HOOKS_FOLDER}/jobs/sge-group-{group}").partition("\n")[
                0
            ]
            _, job = first_line.split()
            return job
    if match := re.search(r"(?m)/slurm.*/job_([0-9]+)(/|$)", process.read("cgroup")):
        return match[1]
    for ancestor in process.ancestors():
        if match := re.match(r"slurmstepd: \[([0-9]+)\.", ancestor.read("cmdline")):
            return match[1]
    return None
