"""gpuclaim install slurm: the lines for slurm.conf."""

from gpuclaim.admin.node_setup import BIN

HOOKS = {
    "Prolog": "gpuclaim-prolog",
    "Epilog": "gpuclaim-epilog",
    "TaskProlog": "gpuclaim-task-prolog",
}


def conf_lines() -> list[str]:
    return [
        "# Add these to slurm.conf, run `gpuclaim install node` on each GPU node, and restart",
        "# slurmctld and slurmd. Every node needs gpuclaim at this path.",
        *(f"{key}={BIN}/{name}" for key, name in HOOKS.items()),
        "PrologFlags=Contain",
    ]
