"""Keeps Slurm from granting a drained GPU. It cannot withhold one GPU, so the node is drained."""

import contextlib
import re
from collections.abc import Mapping, Sequence

from gpuclaim import config
from gpuclaim.admin.slurm.this_node import ThisNode
from gpuclaim.base import processes
from gpuclaim.base.errors import ConfigError, GpuClaimError, SchedulerError
from gpuclaim.node.gpus import Gpu
from gpuclaim.node.names import is_named
from gpuclaim.schedulers.slurm.client import SlurmClient, configured_name
from gpuclaim.schedulers.slurm.controller import REASON_PREFIX
from gpuclaim.schedulers.witness import is_daemon

# The Prolog words it in the same way, should it meet a drained GPU on a node that is in service.
_OUR_REASON = re.compile(rf"{REASON_PREFIX}GPU \S+: drained\b")


def follow(drained: Mapping[str, str], node: Sequence[Gpu]) -> str | None:
    """Drains or resumes this Slurm node to suit the `drained` GPUs, and says what it did.

    `drained` has the reasons by UUID. Nothing happens on a machine that is no Slurm node.
    """
    if any(is_daemon(process, "slurmd") for process in processes.running()):
        return _follow(drained, node)
    # slurmd may be stopped for maintenance, or the machine may have left its cluster long ago.
    with contextlib.suppress(SchedulerError):
        if SlurmClient().is_set_up() and configured_name():
            return _follow(drained, node)
    return None


def _follow(drained: Mapping[str, str], node: Sequence[Gpu]) -> str | None:
    settings = config.Config()
    with contextlib.suppress(ConfigError):  # A mistake in the file must not stop a drain.
        settings = config.load()
    here, by_uuid = ThisNode(settings), {gpu.uuid: gpu for gpu in node}
    reasons = [
        f"GPU {by_uuid[uuid].number if uuid in by_uuid else uuid}: {reason}"
        for uuid, reason in drained.items()
        if _may_be_offered(by_uuid.get(uuid), here, settings)
    ]
    before = here.out_of_service()
    if before and not _OUR_REASON.match(before):
        return f"Slurm's node {here.name} stays out of service, for another reason: {before}"
    if reasons:
        here.controller.drain(here.name, ". ".join(sorted(reasons)), here.deadline())
        return (
            f"Slurm cannot withhold one GPU, so its node {here.name} is drained until these are "
            f"resumed. Running jobs continue. {'. '.join(sorted(reasons))}"
        )
    if before:
        here.controller.undrain(here.name, here.deadline())
        return f"Slurm's node {here.name} is back in service"
    return None


def _may_be_offered(gpu: Gpu | None, here: ThisNode, settings: config.Config) -> bool:
    """Whether Slurm counts on the GPU. None stands for one that the driver does not show."""
    if settings.slurm_gres and here.offered(settings.slurm_gres):
        return not gpu or not is_named(gpu, settings.exclude)
    if not here.offered("gpu"):
        return False
    with contextlib.suppress(GpuClaimError):
        if gpu and gpu.minor is not None:
            return any(gpu.minor in device.minors for device in here.devices)
    return True
