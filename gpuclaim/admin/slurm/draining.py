"""Keeps Slurm from granting a drained GPU. It cannot withhold one GPU, so the node is drained."""

import contextlib
import re
from collections.abc import Collection, Mapping, Sequence

from gpuclaim import config
from gpuclaim.admin import node_setup
from gpuclaim.admin.slurm.this_node import ThisNode
from gpuclaim.base.errors import GpuClaimError, SchedulerError
from gpuclaim.node.gpus import Gpu, cards
from gpuclaim.node.names import is_named
from gpuclaim.schedulers.slurm.client import SlurmClient, configured_name, running_slurmds
from gpuclaim.schedulers.slurm.controller import REASON_PREFIX

# The Prolog words it in the same way, should it meet a drained GPU on a node that is in service.
_OUR_REASON = re.compile(rf"{REASON_PREFIX}GPU \S+: drained\b")


def follow(drained: Mapping[str, str], node: Sequence[Gpu], may_drain: bool) -> str | None:
    """Drains or resumes this Slurm node to suit the `drained` GPUs, and says what it did.

    `drained` has the reasons by UUID. Without `may_drain`, a node that is in service stays so.
    Nothing happens on a machine that is no Slurm node.
    """
    if running_slurmds():
        return _follow(drained, cards(node), may_drain)
    # slurmd may be stopped for maintenance, or the machine may have left its cluster long ago.
    with contextlib.suppress(SchedulerError):
        if SlurmClient().is_set_up() and configured_name():
            return _follow(drained, cards(node), may_drain)
    return None


def _follow(drained: Mapping[str, str], node: Sequence[Gpu], may_drain: bool) -> str | None:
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
