"""Takes single GPUs out of service, and puts them back.

Slurm cannot withhold one GPU, so there the whole node is drained.
"""

import contextlib
import os
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from gpuclaim import config, schedulers
from gpuclaim.admin import node_setup
from gpuclaim.admin.slurm.this_node import ThisNode
from gpuclaim.base import processes
from gpuclaim.base.checks import checked
from gpuclaim.base.errors import (
    DriverError,
    GpuClaimError,
    RequestError,
    SchedulerError,
    StateError,
)
from gpuclaim.claims import drains, log, whole_node
from gpuclaim.node.gpus import Gpu, cards
from gpuclaim.node.names import is_named, is_own_name, parse_name
from gpuclaim.node.probe import take_snapshot
from gpuclaim.schedulers.slurm.client import SlurmClient, configured_name, running_slurmds
from gpuclaim.schedulers.slurm.controller import REASON_PREFIX

_TIMEOUT_WITH_A_UUID = 10
_WHOLE_UUID = re.compile(r"[A-Z]+-[0-9a-f-]{36}")
# The Prolog words it in the same way, should it meet a drained GPU on a node that is in service.
_OUR_REASON = re.compile(rf"{REASON_PREFIX}GPU \S+: drained\b")


def drain(gpu: str, reason: str) -> Iterator[str]:
    """Takes the GPU out of service, and yields a line for each thing that was done."""
    if not reason.strip() or len(reason) > drains.MAX_REASON:
        raise RequestError(f"reason: give from 1 to {drains.MAX_REASON} characters")
    name = checked("GPU", parse_name, gpu)
    node = _look(name)
    uuid = _find(name, node)
    drains.prepare()
    # The scheduler goes first, so that no job is sent to the GPU in between.
    before = drains.read()
    try:
        after = {**before, uuid: drains.describe(_admin(), reason)}
        also = _tell_slurm(after, node, may_drain=True)
    except SchedulerError as error:
        raise SchedulerError(f"nothing was drained, as Slurm has to be told: {error}") from None
    try:
        drains.add(uuid, reason, _admin())
    except StateError:
        _tell_slurm(before, node, may_drain=False)
        raise
    log.write_line(f"{_admin()} drained {uuid}: {reason}")
    yield f"Drained {uuid}"
    if also:
        yield also


def resume(gpu: str) -> Iterator[str]:
    """Puts the GPU back in service, and yields a line for each thing that was done."""
    name, drained = checked("GPU", parse_name, gpu), drains.read()
    # A card that has been replaced can only be found among the drains.
    matches = [uuid for uuid in drained if uuid.startswith(name)]
    name = matches[0] if len(matches) == 1 else name
    node = _look(name)
    uuid = name if name in drained else _find(name, node)
    if uuid in drained:
        drains.remove(uuid)
        log.write_line(f"{_admin()} resumed {uuid}")
    yield f"Resumed {uuid}" if uuid in drained else f"{uuid} was not drained; see `gpuclaim status`"
    try:
        if also := _tell_slurm(drains.read(), node, may_drain=False):
            yield also
    except SchedulerError as error:
        raise SchedulerError(f"Slurm has not been told, so run this again: {error}") from None


def _look(name: str) -> Sequence[Gpu]:
    """Returns the node's GPUs. For a whole UUID, a driver that is too broken to answer will do."""
    if schedulers.is_confined():  # The driver would show only some GPUs, under other numbers.
        return whole_node.current().gpus
    if not _WHOLE_UUID.fullmatch(name):
        # A mistake in the configuration must not stop a drain.
        return take_snapshot(config.load_leniently()[0].driver_wait)
    with contextlib.suppress(DriverError):
        return take_snapshot(_TIMEOUT_WITH_A_UUID)
    return []


def _find(name: str, node: Sequence[Gpu]) -> str:
    """Returns the UUID of the one GPU that has this name."""
    if _WHOLE_UUID.fullmatch(name) and not (node and all(gpu.uuid for gpu in node)):
        return name
    matches = [gpu for gpu in node if is_own_name(gpu, name)]
    if len(matches) != 1:
        raise RequestError(f"{name} names {len(matches) or 'no'} GPUs here; see `gpuclaim status`")
    if matches[0].instance:
        raise RequestError(
            f"{name} is a MIG instance, whose UUID may not last; name its GPU, {matches[0].number}"
        )
    if not matches[0].uuid:
        raise RequestError(f"GPU {name} is too broken to tell its UUID; give that in full")
    return matches[0].uuid


def _admin() -> str:
    """Returns the name of whoever runs this, looking through sudo."""
    return os.environ.get("SUDO_USER") or processes.user_name(os.geteuid())


def _tell_slurm(drained: Mapping[str, str], node: Sequence[Gpu], may_drain: bool) -> str | None:
    """Drains or resumes this Slurm node to suit the `drained` GPUs, and says what it did.

    `drained` has the reasons by UUID. Without `may_drain`, a node that is in service stays so.
    Nothing happens on a machine that is no Slurm node.
    """
    if running_slurmds():
        return _drain_or_resume_node(drained, cards(node), may_drain)
    # slurmd may be stopped for maintenance, or the machine may have left its cluster long ago.
    with contextlib.suppress(SchedulerError):
        if SlurmClient().is_set_up() and configured_name():
            return _drain_or_resume_node(drained, cards(node), may_drain)
    return None


def _drain_or_resume_node(
    drained: Mapping[str, str], node: Sequence[Gpu], may_drain: bool
) -> str | None:
    settings, _ = config.load_leniently()  # A mistake in the file must not stop a drain.
    here, numbers = ThisNode(settings), {gpu.uuid: gpu.number for gpu in node}
    missed = sorted(_counted_on(drained, node, here, settings))
    reason = ". ".join(sorted(f"GPU {numbers.get(uuid, uuid)}: {drained[uuid]}" for uuid in missed))
    before = here.out_of_service()
    if before and not _OUR_REASON.match(before):
        said = f"Slurm's node {here.name} stays out of service, for another reason: {before}"
        if not missed:
            return said
        ours = f"{REASON_PREFIX}GPU {numbers.get(missed[0], missed[0])}: drained"
        return (
            f"{said}. Resuming it with a GPU drained would cost a job. Hand it over instead, with "
            f"`scontrol update NodeName={here.name} State=DRAIN Reason='{ours}'`"
        )
    if missed and (before or may_drain):
        here.controller.drain(here.name, reason, here.deadline())
        return (
            f"Slurm cannot withhold one GPU, so its node {here.name} is drained until these are "
            f"resumed. Running jobs continue. {reason}"
        )
    if before:
        here.controller.undrain(here.name, here.deadline())
        return f"Slurm's node {here.name} is back in service"
    return None


def _counted_on(
    drained: Collection[str], node: Sequence[Gpu], here: ThisNode, settings: config.Config
) -> set[str]:
    """Returns those of the drained GPUs that Slurm may send a job to."""
    others = [gpu for gpu in node if gpu.uuid and gpu.uuid not in drained]
    if settings.slurm_gres and (count := here.offered(settings.slurm_gres)):
        excluded = {gpu.uuid for gpu in node if is_named(gpu, settings.exclude)}
        return (
            set(drained) - excluded if node_setup.schedulable(others, settings) < count else set()
        )
    if not here.offered("gpu"):
        return set()
    try:
        offered = {minor for device in here.devices for minor in device.minors}
    except GpuClaimError:
        return set(drained)
    # A GPU that the driver does not show may have been replaced, or may only be too broken.
    minors = {gpu.uuid: gpu.minor for gpu in node if gpu.uuid and gpu.minor is not None}
    some_unknown = not offered.issubset(minors.values())
    return {
        uuid for uuid in drained if (minors[uuid] in offered if uuid in minors else some_unknown)
    }
