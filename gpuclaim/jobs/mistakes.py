"""Refuses a command that would fail only after its wait, or would not get what it says."""

import contextlib
import os
import re
import shutil

from gpuclaim import config
from gpuclaim.base import files
from gpuclaim.base.checks import how_to_run
from gpuclaim.base.errors import RequestError
from gpuclaim.base.text import printable
from gpuclaim.schedulers.client import BatchClient, Client
from gpuclaim.schedulers.job_spec import JobSpec

_RESOURCES = {"gpus", "nodes", "cpus", "memory", "time", "array"}
_HEAD = 1 << 16
# An option or a path, and not a line of code with braces of its own.
_WITH_TASK = re.compile(r"[\w./=+-]*\{task\}[\w./-]*")


def refuse(job: JobSpec, client: Client) -> None:
    """A program that is only missing passes, since the nodes may have it."""
    program = job.command[0]
    if not (job.launcher or job.setup) and (remedy := how_to_run(program)):
        raise RequestError(f"command: there is no program {program!r}", printable(remedy))
    if job.array and (word := next(filter(_WITH_TASK.fullmatch, job.command), None)):
        raise RequestError(
            f"command: every task would get {word} as it is, since only the log's is filled in",
            "use the variable, as in sh -c 'python train.py --seed $GPUCLAIM_TASK'",
        )
    if isinstance(client, BatchClient) and not job.directives:
        is_shell = os.path.basename(program) in ("sh", "bash") and job.command[1:]
        _check_directives(job.command[1] if is_shell else shutil.which(program) or "", job, client)


def _check_directives(path: str, job: JobSpec, client: BatchClient) -> None:
    """A job script's own directives are not read when it is only the command of another."""
    script = ""
    with contextlib.suppress(OSError):
        script = files.read_bytes(path, _HEAD, follow=True).decode(errors="replace")
    if not script.startswith("#"):
        return
    for directive in client.read_directives(script, config.load()):
        if directive.topic in _RESOURCES - job.asked:
            raise RequestError(
                printable(f"command: `{directive.text}` in {path} would be ignored"),
                f"give it as --{directive.topic}, or submit that script with "
                f"{client.submit_command(wait=False)[0]}",
            )
