"""The doctor's checks of Slurm, for this node."""

import contextlib
from collections.abc import Iterator, Sequence

from gpuclaim.admin import node_setup
from gpuclaim.admin.findings import FAULT, OK, WARNING, Finding
from gpuclaim.admin.slurm import confinement_check
from gpuclaim.admin.slurm.install import HOOKS
from gpuclaim.admin.slurm.this_node import ThisNode
from gpuclaim.base.errors import GpuClaimError, SchedulerError
from gpuclaim.base.text import counted
from gpuclaim.claims import drains
from gpuclaim.config import PATH, Config
from gpuclaim.node.gpus import Gpu, cards
from gpuclaim.node.names import is_named
from gpuclaim.schedulers.hook_commands import runs_hook
from gpuclaim.schedulers.slurm import grant, numbering
from gpuclaim.schedulers.slurm.adapter import LINEAR_HIDES_GPUS
from gpuclaim.schedulers.slurm.devices import Device, unoffered

_INSTALL = "gpuclaim install slurm"
_CHECK = "gres.conf"


def needs_no_driver(settings: Config) -> bool:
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
        yield Finding("confinement", WARNING, message, "remove them")
    if not node:
        return
    if is_linear and not settings.slurm_gres:
        yield _linear(here)
    if gpuclaim_chooses:
        gres, real = settings.slurm_gres or "gpu", node_setup.schedulable(node, settings)
        yield capacity(here.name, gres, here.offered(gres), real)
    else:
        yield from _examine_devices(here, node, settings)
    yield from confinement_check.examine(here, gpuclaim_chooses)
    if settings.slurm_on_unhealthy == "refuse":
        message = "Slurm would go on granting an unhealthy GPU, and job after job would fail"
        yield Finding("unhealthy GPUs", WARNING, message, f"remove slurm_on_unhealthy from {PATH}")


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
    runs, script = _runs(here, "TaskProlog"), HOOKS["TaskProlog"]
    if needed and not runs:
        return Finding("hooks", FAULT, f"TaskProlog does not run {script}", _INSTALL)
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
        return Finding("hooks", OK, f"TaskProlog runs {script}")
    message = f"TaskProlog does not run {script}, so a job that should fail may start"
    if pyxis:
        return Finding("hooks", OK, f"{message}; Pyxis could not run it")
    return Finding("hooks", WARNING, message, _INSTALL)


def _examine_devices(here: ThisNode, node: Sequence[Gpu], settings: Config) -> Iterator[Finding]:
    """Checks that Slurm offers the right GPUs, and that jobs open the ones they are granted."""
    count, real = here.offered("gpu"), node_setup.schedulable(node, settings)
    try:
        ours = [device for device in here.devices if device.is_whole]
    except GpuClaimError as error:
        # Anybody may ask the controller for its count, but that includes MIG instances.
        if not any(gpu.mig for gpu in node):
            yield capacity(here.name, "gpu", count, real)
        yield _not_checked(error)
        return
    yield _whole_gpus(here, ours, real)
    try:
        faults = [*_unusable(here, ours, cards(node), settings), *_lost_instances(here, node)]
        yield from faults
        if ours and not faults:
            yield _order(here, node)
    except GpuClaimError as error:
        yield _not_checked(error)


def capacity(name: str, gres: str, stated: int, real: int) -> Finding:
    """Compares how many GPUs Slurm offers with how many the node has."""
    message = f"Slurm offers {stated} of {gres}, and the node has {real} to give"
    if stated == real:
        return Finding("capacity", OK, message)
    level = WARNING if 0 < stated < real else FAULT
    return Finding("capacity", level, message, f"set Gres={gres}:{real} for {name} in slurm.conf")


def _not_checked(error: GpuClaimError) -> Finding:
    remedy = "run the doctor as root, on a node whose slurmd is up"
    return Finding(_CHECK, WARNING, f"it was not checked: {error}", remedy)


def _whole_gpus(here: ThisNode, ours: Sequence[Device], real: int) -> Finding:
    """Checks the capacity of gres/gpu, leaving out MIG instances and other makers' devices."""
    finding = capacity(here.name, "gpu", sum(len(device.minors) for device in ours), real)
    if others := len(here.devices) - len(ours):
        aside = f"; besides those, Slurm offers {counted(others, 'other device')}"
        remedy = finding.remedy and "list each whole GPU in gres.conf and slurm.conf"
        finding = finding._replace(message=finding.message + aside, remedy=remedy)
    return finding


def _unusable(
    here: ThisNode, ours: Sequence[Device], node: Sequence[Gpu], settings: Config
) -> Iterator[Finding]:
    """Yields a fault for each GPU that Slurm would grant, and the Prolog then reject."""
    by_minor, drained = {gpu.minor: gpu for gpu in node}, drains.read()
    for minor in (minor for device in ours for minor in device.minors):
        offer, remedy = (
            f"Slurm offers /dev/nvidia{minor}",
            "take it out, while the node has no jobs",
        )
        if not (gpu := by_minor.get(minor)):
            yield Finding(_CHECK, FAULT, f"{offer}, which the driver does not show", remedy)
        elif gpu.mig:
            yield Finding(_CHECK, FAULT, f"{offer} whole, but it is in MIG mode", remedy)
        elif is_named(gpu, settings.exclude):
            yield Finding(_CHECK, FAULT, f"{offer}, which `exclude` names", remedy)
        elif gpu.uuid in drained and not here.out_of_service():
            remedy = f"run `gpuclaim drain {gpu.number} --reason TEXT` again, to drain the node"
            yield Finding(_CHECK, FAULT, f"{offer}, which is drained", remedy)


def _lost_instances(here: ThisNode, node: Sequence[Gpu]) -> Iterator[Finding]:
    for device in here.devices:
        if device.is_instance and not device.gpus(node):
            message = (
                f"Slurm offers a MIG instance, {device.own_file}, that the driver does not show"
            )
            yield Finding(
                _CHECK, FAULT, message, "make it again, or update gres.conf and restart slurmd"
            )


def _order(here: ThisNode, node: Sequence[Gpu]) -> Finding:
    """Checks that Slurm's numbers lead CUDA to the granted GPUs, or are translated."""
    conf, devices, confined = here.conf, here.devices, here.conf.constrains_devices
    if not conf.sets_cuda_variable:
        if confined and not unoffered(devices, node):
            return Finding(_CHECK, OK, "jobs can open only the granted GPUs")
        message = "Slurm does not set CUDA_VISIBLE_DEVICES, so jobs see GPUs that are not theirs"
        return Finding(_CHECK, FAULT, message, "give the GPUs Flags=nvidia_gpu_env in gres.conf")
    if grant.names_by_uuid(devices, conf):
        return Finding(_CHECK, OK, "Slurm names GPUs by UUID")
    translates = grant.can_translate(conf)
    order = node if translates else grant.cuda_order(node, conf, here.deadline())
    if not numbering.misleads(devices, order, confined):
        return Finding(_CHECK, OK, "Slurm's numbers lead CUDA to the granted GPUs")
    if not translates:
        message = "Slurm's numbers lead CUDA to other GPUs (and types) than those granted"
        remedy = "offer every GPU" if confined else "set ConstrainDevices=yes in cgroup.conf"
        if not conf.runs_task_prolog:
            remedy += ", or add gpuclaim's TaskProlog"
        return Finding(_CHECK, FAULT, message, _reordering(here, order) or remedy)
    if not confined and grant.has_untranslated_jobs():
        message = "jobs will open other GPUs than those granted, until this node is next idle"
        return Finding(_CHECK, WARNING, message, "let the running jobs end before others start")
    return Finding(_CHECK, OK, "Slurm's numbers are not CUDA's, so the TaskProlog translates them")


def _reordering(here: ThisNode, order: Sequence[Gpu]) -> str | None:
    """Returns how to reorder gres.conf so that Slurm counts as CUDA does, if that is enough."""
    devices = here.devices
    first = [[gpu.minor] for gpu in order[: len(devices)] if not gpu.cuda_may_skip]
    one_kind = len({(device.type, device.is_ours) for device in devices}) == 1
    same_gpus = len(first) == len(devices) and all(device.minors in first for device in devices)
    if here.conf.autodetects or not one_kind or not same_gpus:
        return None
    files = " ".join(f"/dev/nvidia{minor}" for [minor] in first)
    return f"while the node has no jobs, list the files in this order: {files}"
