"""Runs Slurm's client programs so that the user's variables do not change what a call means."""

import re
import subprocess

from gpuclaim.base import commands
from gpuclaim.base.deadline import Deadline
from gpuclaim.schedulers import environment

# These filter or reshape what is printed. SLURM_CONF and SLURM_CLUSTERS say whom to ask, and stay.
_DEFAULTS_OF_QUERIES = (
    "SQUEUE_*",
    "SINFO_*",
    "SCANCEL_*",
    "SACCT_*",
    "SCONTROL_*",
    "SLURM_TIME_FORMAT",
)


def run(*command: str, deadline: Deadline | None = None) -> subprocess.CompletedProcess[str]:
    return commands.run(command, _variables_for(command[0]), deadline)


def output(*command: str, deadline: Deadline | None = None) -> str:
    """Returns what the program prints. Raises SchedulerError if it fails."""
    return commands.output(*command, environment=_variables_for(command[0]), deadline=deadline)


def configuration(*options: str) -> dict[str, list[str]]:
    """Returns the controller's values of each of slurm.conf's settings."""
    settings: dict[str, list[str]] = {}
    shown = output("scontrol", *options, "show", "config")
    for key, value in re.findall(r"(?m)^(\w+)(?:\[[0-9]+\])?\s*= (.*)", shown):
        settings.setdefault(key, []).append(value)
    return settings


def setting(key: str, *options: str) -> str:
    """Returns one of those that has a single value, or "" if there is no such setting."""
    return configuration(*options).get(key, [""])[0]


def has_no_accounts(error: Exception) -> bool:
    """Whether sacct has failed only because the cluster keeps none."""
    return bool(re.search("storage is disabled|^cannot run", str(error)))


def _variables_for(program: str) -> dict[str, str]:
    variables = environment.without(environment.matching(_DEFAULTS_OF_QUERIES))
    # Ask where sbatch submits. That may be several clusters, and scontrol takes only one.
    if (clusters := variables.get("SBATCH_CLUSTERS")) and program != "scontrol":
        variables.setdefault("SLURM_CLUSTERS", clusters)
    return variables
