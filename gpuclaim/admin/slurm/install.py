"""gpuclaim install slurm: the lines for slurm.conf."""

from gpuclaim.base.paths import SCRIPTS_FOLDER

HOOKS = {
    "Prolog": "gpuclaim-prolog",
    "Epilog": "gpuclaim-epilog",
    "TaskProlog": "gpuclaim-task-prolog",
}
PAM_LINE = "-account required pam_slurm_adopt.so"


def conf_lines() -> list[str]:
    """Returns what can be added to slurm.conf as it is. All else is in comments."""
    return [
        "# First run `gpuclaim install node` on every node, with GPUs or not: Slurm drains a",
        "# node that lacks these files. Then add this to slurm.conf, and restart the daemons.",
        *(f"{key}={SCRIPTS_FOLDER}/{name}" for key, name in HOOKS.items()),
        "PrologFlags=Contain",
        "# With Pyxis, leave the TaskProlog out: it would run inside each container.",
        "#",
        "# Slurm keeps jobs and ssh logins to their own GPUs only with the lines below.",
        "# In slurm.conf, keeping any other TaskPlugin in the list:",
        "#   ProctrackType=proctrack/cgroup",
        "#   TaskPlugin=task/cgroup",
        "# In cgroup.conf:",
        "#   ConstrainDevices=yes",
        "# In each node's /etc/pam.d/sshd, as the last account line, with no pam_systemd.",
        "# It turns away users who have no job there, but never root:",
        f"#   {PAM_LINE}",
    ]
