"""The doctor's checks of Slurm, for this node."""

import contextlib
from collections.abc import Iterator

from gpuclaim.admin import node_setup
from gpuclaim.admin.findings import FAULT, OK, WARNING, Finding
from gpuclaim.admin.slurm import gres_check
from gpuclaim.admin.slurm.install import DRAIN_SETTING, HOOKS
from gpuclaim.admin.slurm.this_node import ThisNode
from gpuclaim.base.errors import GpuClaimError, SchedulerError
from gpuclaim.config import Config
from gpuclaim.node.gpus import Gpu
from gpuclaim.schedulers.launchers import runs_hook
from gpuclaim.schedulers.slurm.adapter import LINEAR_HIDES_GPUS

_INSTALL = "gpuclaim install slurm"


def stands_aside(settings: Config) -> bool:
    """Whether this is a Slurm node that offers no NVIDIA GPU, and so needs no driver."""
    with contextlib.suppress(GpuClaimError):
        here = ThisNode(settings)
        here.controller.slurmd_pid(here.deadline())
        counted = settings.slurm_gres and here.offered(settings.slurm_gres)
        return not counted and not any(device.minors for device in here.devices)
    return False


def examine(node: tuple[Gpu, ...], settings: Config) -> Iterator[Finding]:
    """Checks the hooks, and what Slurm offers of the node's GPUs."""
    here = ThisNode(settings)
    yield from _hooks(here)
    is_linear = bool(node) and "select/linear" in here.values("SelectType")
    gpuclaim_chooses = bool(settings.slurm_gres) or is_linear
    yield _task_prolog(here, needed=gpuclaim_chooses)
    yield from _prolog_flags(here)
    if settings.confine or settings.bind_cpus:
        message = "`confine` and `bind_cpus` do nothing here, since Slurm makes its own cgroups"
        remedy = "remove them, and set ConstrainDevices=yes in cgroup.conf"
        yield Finding("confinement", WARNING, message, remedy)
    if not node:
        return
    if is_linear and not settings.slurm_gres:
        yield _linear(here)
    if gpuclaim_chooses:
        gres, real = settings.slurm_gres or "gpu", node_setup.schedulable(node, settings)
        yield gres_check.capacity(here.name, gres, here.offered(gres), real)
    else:
        yield from gres_check.examine(here, node, settings)
    if settings.slurm_on_unhealthy == "refuse":
        message = "Slurm would go on granting a sick GPU, and job after job would be refused"
        yield Finding("sick GPUs", WARNING, message, DRAIN_SETTING)


def _linear(here: ThisNode) -> Finding:
    """Under select/linear, Slurm gives a job whole nodes and names none of their GPUs."""
    remedy = "set SelectType=select/cons_tres"
    if here.conf.constrains_devices:
        return Finding("select type", FAULT, LINEAR_HIDES_GPUS, remedy)
    message = "under select/linear gpuclaim chooses the GPUs, and Slurm refuses `srun --gres`"
    return Finding("select type", WARNING, message, remedy)


def _runs(here: ThisNode, key: str) -> bool:
    return any(runs_hook(command, HOOKS[key]) for command in here.values(key))


def _hooks(here: ThisNode) -> Iterator[Finding]:
    """Checks the Prolog and the Epilog."""
    for key in ("Prolog", "Epilog"):
        if _runs(here, key):
            yield Finding("hooks", OK, f"{key} runs {HOOKS[key]}")
        else:
            yield Finding("hooks", FAULT, f"{key} does not run {HOOKS[key]}", _INSTALL)


def _prolog_flags(here: ThisNode) -> Iterator[Finding]:
    """Checks that the Prolog runs, and a slurmstepd stays, for the whole allocation."""
    if "Contain" not in (flags := "".join(here.values("PrologFlags"))):
        message = "without Contain, an allocation with no step cannot be seen from the node"
        level = WARNING if "Alloc" in flags else FAULT
        yield Finding("hooks", level, message, "set PrologFlags=Contain")


def _task_prolog(here: ThisNode, needed: bool) -> Finding:
    """Checks the TaskProlog, which is needed where gpuclaim chooses. Pyxis cannot run it."""
    runs, launcher = _runs(here, "TaskProlog"), HOOKS["TaskProlog"]
    if needed and not runs:
        return Finding("hooks", FAULT, f"TaskProlog does not run {launcher}", _INSTALL)
    try:
        pyxis = here.conf.has_pyxis
    except SchedulerError as error:
        message = f"the plug-ins were not checked: {error}"
        return Finding("hooks", WARNING, message, "set SLURM_CONF to this node's slurm.conf")
    if runs and pyxis:
        message = "Pyxis runs the TaskProlog inside each container, and fails tasks that lack it"
        remedy = "remove TaskProlog from slurm.conf; docs/slurm.md says what is lost"
        if needed:
            remedy = "use gres/gpu under select/cons_tres, which works without a TaskProlog"
        return Finding("hooks", WARNING, message, remedy)
    if runs:
        return Finding("hooks", OK, f"TaskProlog runs {launcher}")
    message = f"TaskProlog does not run {launcher}, so a refusal may not stop a job"
    if pyxis:
        return Finding("hooks", OK, f"{message}; Pyxis could not run it")
    return Finding("hooks", WARNING, message, _INSTALL)
