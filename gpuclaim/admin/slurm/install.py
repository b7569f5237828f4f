"""gpuclaim install slurm: the lines for slurm.conf."""

from gpuclaim import config
from gpuclaim.claims.paths import SCRIPTS_FOLDER

HOOKS = {
    "Prolog": "gpuclaim-prolog",
    "Epilog": "gpuclaim-epilog",
    "TaskProlog": "gpuclaim-task-prolog",
}
DRAIN_SETTING = f'set slurm_on_unhealthy = "drain" in {config.PATH}'


def conf_lines() -> list[str]:
    return [
        "# First run `gpuclaim install node` on every node, with GPUs or not: Slurm drains a",
        "# node that lacks these files. Then add this to slurm.conf, and restart the daemons.",
        *(f"{key}={SCRIPTS_FOLDER}/{name}" for key, name in HOOKS.items()),
        "PrologFlags=Contain",
        "# With Pyxis, leave the TaskProlog out: it would run inside each container.",
        "# Slurm goes on granting an unhealthy GPU. So that one cannot fail job after job,",
        f"# {DRAIN_SETTING}.",
    ]
