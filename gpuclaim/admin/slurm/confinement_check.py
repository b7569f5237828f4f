"""Checks that Slurm keeps jobs and ssh logins to their own GPUs."""

import os
import shutil
from collections.abc import Iterator

from gpuclaim.admin import pam
from gpuclaim.admin.findings import OK, WARNING, Finding
from gpuclaim.admin.slurm.install import PAM_LINE
from gpuclaim.admin.slurm.this_node import ThisNode
from gpuclaim.base import files
from gpuclaim.base.errors import SchedulerError


def examine(here: ThisNode, gpuclaim_chooses: bool) -> Iterator[Finding]:
    yield _jobs(here, gpuclaim_chooses)
    if shutil.which("sshd", path=f"{files.SYSTEM_PATH}:{os.environ.get('PATH', '')}"):
        yield _logins()


def _jobs(here: ThisNode, gpuclaim_chooses: bool) -> Finding:
    check, unconfined = "confinement", "a job can open other jobs' GPUs"
    if gpuclaim_chooses:
        message = f"Slurm does not know which GPUs a job has, so {unconfined}"
        return Finding(check, WARNING, message, "use gres/gpu under select/cons_tres")
    try:
        constrains = here.conf.sets_constrain_devices
    except SchedulerError as error:
        remedy = "set SLURM_CONF to this node's slurm.conf"
        return Finding(check, WARNING, f"it was not checked: {error}", remedy)
    tracks = "proctrack/cgroup" in here.values("ProctrackType")
    has_plugin = "cgroup" in "".join(here.values("TaskPlugin"))
    settings = {
        "ProctrackType=proctrack/cgroup in slurm.conf": tracks,
        "TaskPlugin=task/cgroup in slurm.conf": has_plugin,
        "ConstrainDevices=yes in cgroup.conf": constrains,
    }
    if not (missing := [line for line, is_set in settings.items() if not is_set]):
        return Finding(check, OK, "Slurm keeps each job to its GPUs")
    message = "a job's processes can outlive it" if has_plugin and constrains else unconfined
    return Finding(check, WARNING, message, f"set {', and '.join(missing)}")


def _logins() -> Finding:
    rules = pam.rules()
    if not any(rule.kind == "account" and "pam_slurm_adopt.so" in rule.module for rule in rules):
        remedy = f"end the account lines of /etc/pam.d/sshd with `{PAM_LINE}`"
        return Finding("logins", WARNING, "an ssh login can open every GPU", remedy)
    if any("pam_systemd.so" in rule.module for rule in rules):
        message = "pam_systemd can take an ssh login out of its job, and it then opens every GPU"
        remedy = "take it out of /etc/pam.d/sshd, and of the files that this includes"
        return Finding("logins", WARNING, message, remedy)
    return Finding("logins", OK, "pam_slurm_adopt puts an ssh login into its user's job")
