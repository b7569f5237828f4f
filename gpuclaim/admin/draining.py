"""Takes single GPUs out of service, and puts them back."""

import contextlib
import os
import re
from collections.abc import Iterator, Sequence

from gpuclaim import config
from gpuclaim.admin.slurm import draining as slurm
from gpuclaim.base import processes
from gpuclaim.base.checks import checked
from gpuclaim.base.errors import DriverError, RequestError, SchedulerError, StateError
from gpuclaim.claims import drains, log
from gpuclaim.node.gpus import Gpu
from gpuclaim.node.names import is_own_name, parse_name
from gpuclaim.node.probe import take_snapshot

_TIMEOUT_WITH_A_UUID = 10
_WHOLE_UUID = re.compile(r"[A-Z]+-[0-9a-f-]{36}")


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
        also = slurm.follow(after, node, may_drain=True)
    except SchedulerError as error:
        raise SchedulerError(f"nothing was drained, as Slurm has to be told: {error}") from None
    try:
        drains.add(uuid, reason, _admin())
    except StateError:
        slurm.follow(before, node, may_drain=False)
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
    yield f"Resumed {uuid}" if uuid in drained else f"{uuid} was not drained"
    try:
        if also := slurm.follow(drains.read(), node, may_drain=False):
            yield also
    except SchedulerError as error:
        raise SchedulerError(f"Slurm has not been told, so run this again: {error}") from None


def _look(name: str) -> Sequence[Gpu]:
    """Returns the node's GPUs. For a whole UUID, a driver that is too broken to answer will do."""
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
