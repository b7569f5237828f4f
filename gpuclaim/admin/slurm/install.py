"""gpuclaim install slurm: the lines for slurm.conf."""

from gpuclaim import config
from gpuclaim.admin.node_setup import BIN

HOOKS = {
    "Prolog": "gpuclaim-prolog",
    "Epilog": "gpuclaim-epilog",
    "TaskProlog": "gpuclaim-task-prolog",
}
DRAIN_SETTING = f'set slurm_on_unhealthy = "drain" in {config.PATH}'


def conf_lines() -> list[str]:
    return [
        "# Add these to slurm.conf, run `gpuclaim install node` on each GPU node, and restart",
        "# slurmctld and slurmd. Every node needs gpuclaim at this path.",
        *(f"{key}={BIN}/{name}" for key, name in HOOKS.items()),
        "PrologFlags=Contain",
        "# With Pyxis, leave the TaskProlog out: it would run inside each container.",
        "# Slurm goes on granting a sick GPU. So that one cannot fail job after job,",
        f"# {DRAIN_SETTING}.",
    ]
