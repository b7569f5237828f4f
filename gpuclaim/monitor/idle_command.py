"""Runs the site's `idle_command`, by which it can send mail at each step."""

import os
from collections.abc import Sequence

from gpuclaim import config
from gpuclaim.base import commands, files
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import ConfigError
from gpuclaim.base.text import comma_list
from gpuclaim.claims import log
from gpuclaim.claims.record import JobClaim

_TIME_LIMIT = 30
_MOST_LOGGED = 300


def check(command: Sequence[str]) -> None:
    """Raises ConfigError unless root can safely run the command."""
    if not os.access(command[0], os.X_OK) or os.path.isdir(command[0]):
        raise ConfigError(f"{command[0]} is missing, or is no program")
    for path in (config.PATH, command[0], os.path.dirname(command[0])):
        if not files.resolve_protected(path):
            raise ConfigError(f"an ordinary user could replace {path}, so root does not run it")


def run(
    command: Sequence[str],
    job: JobClaim,
    event: str,
    message: str,
    gpus: Sequence[str],
    seconds: float,
) -> None:
    """Runs the command, if there is one, with the details in variables. A failure is logged."""
    if not command:
        return
    details = {
        "EVENT": event,
        "MESSAGE": message,
        "JOB": job.name,
        "USER": job.user or "",
        "HOST": os.uname().nodename,
        "GPUS": comma_list(gpus),
        "IDLE_SECONDS": str(round(seconds)),
    }
    variables = {**os.environ, **{f"GPUCLAIM_{name}": value for name, value in details.items()}}
    try:
        check(command)
        done = commands.run(command, variables, Deadline(_TIME_LIMIT), failure=ConfigError)
        if done.returncode:
            raise ConfigError(f"status {done.returncode}: {done.stderr.strip()[-_MOST_LOGGED:]}")
    except ConfigError as error:
        log.write(job, f"idle_command failed: {error}")
