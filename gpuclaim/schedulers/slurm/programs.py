"""Runs Slurm's client programs so that the user's variables do not change what a call means."""

import re
import subprocess

from gpuclaim.base import commands
from gpuclaim.schedulers import environment

# These filter or reshape what is printed. SLURM_CONF and SLURM_CLUSTERS say whom to ask, and stay.
_DEFAULTS_OF_QUERIES = ("SQUEUE_*", "SINFO_*", "SCANCEL_*", "SACCT_*", "SCONTROL_*")
# gpuclaim decides a job's GPUs, tasks, variables and log even where the script has no line for it.
_NEVER_FOR_SBATCH = """
    ARRAY_INX ERROR EXPORT GET_USER_ENV GPUS GPUS_PER_NODE GPUS_PER_SOCKET GPUS_PER_TASK GRES
    OPEN_MODE OUTPUT TRES_PER_TASK WAIT
"""
_MEMORY = "MEM_PER_NODE MEM_PER_CPU MEM_PER_GPU"
# For most options the variable is SBATCH_ and the option's name. These are the others.
_VARIABLES_OF_OPTION = {
    **dict.fromkeys(["--mem", "--mem-per-cpu", "--mem-per-gpu"], _MEMORY),
    **dict.fromkeys(["--requeue", "--no-requeue"], "REQUEUE NO_REQUEUE"),
    **dict.fromkeys(["--time", "-t"], "TIMELIMIT"),
    "--bb": "BURST_BUFFER",
    "--cpu-freq": "CPU_FREQ_REQ",
    "--cpus-per-task": "CPUS_PER_GPU",
    "--oversubscribe": "EXCLUSIVE",
    "--switches": "REQ_SWITCH",
    "-A": "ACCOUNT",
    "-C": "CONSTRAINT",
    "-J": "JOB_NAME",
    "-M": "CLUSTERS",
    "-S": "CORE_SPEC",
    "-i": "INPUT",
    "-m": "DISTRIBUTION",
    "-p": "PARTITION",
    "-q": "QOS",
}


def run(*command: str) -> subprocess.CompletedProcess[str]:
    return commands.run(command, _variables_for(command[0]))


def output(*command: str) -> str:
    """Returns what the program prints. Raises SchedulerError if it fails."""
    return commands.output(*command, environment=_variables_for(command[0]))


def _variables_for(program: str) -> dict[str, str]:
    variables = environment.without(environment.matching(_DEFAULTS_OF_QUERIES))
    # Ask where sbatch submits. That may be several clusters, and scontrol takes only one.
    if (clusters := variables.get("SBATCH_CLUSTERS")) and program != "scontrol":
        variables.setdefault("SLURM_CLUSTERS", clusters)
    return variables


def variables_against(script: str) -> set[str]:
    """Returns the SBATCH_ variables that would overrule the script. Any others stay as defaults."""
    directives = " ".join(re.findall(r"(?m)^#SBATCH(.*)", script))
    names = _NEVER_FOR_SBATCH.split()
    for option in re.findall(r"\s(--[\w-]+|-\w)", directives):
        names += _VARIABLES_OF_OPTION.get(option, option[2:].upper().replace("-", "_")).split()
    return {f"SBATCH_{name}" for name in names}
