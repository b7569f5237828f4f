"""Takes single GPUs out of service, and puts them back."""

import os
import re

from gpuclaim.base import processes
from gpuclaim.base.checks import checked
from gpuclaim.base.errors import DriverError, RequestError
from gpuclaim.claims import drains, log
from gpuclaim.config import Config
from gpuclaim.node.names import is_named, parse_name
from gpuclaim.node.probe import take_snapshot

_PATIENCE_WITH_A_UUID = 10


def drain(gpu: str, reason: str) -> str:
    """Takes the GPU out of service, and returns its UUID."""
    if not reason.strip() or len(reason) > drains.MAX_REASON:
        raise RequestError(f"reason: give from 1 to {drains.MAX_REASON} characters")
    uuid = _find(checked("GPU", parse_name, gpu))
    drains.add(uuid, reason, _admin())
    log.write_line(f"{_admin()} drained {uuid}: {reason}")
    return uuid


def resume(gpu: str) -> tuple[str, bool]:
    """Puts the GPU back in service. Returns its UUID, and whether it had been drained."""
    name, drained = checked("GPU", parse_name, gpu), drains.read()
    # A card that has been replaced can only be found among the drains.
    matches = [uuid for uuid in drained if uuid.startswith(name)]
    uuid = matches[0] if len(matches) == 1 else _find(name)
    if uuid in drained:
        drains.remove(uuid)
        log.write_line(f"{_admin()} resumed {uuid}")
    return uuid, uuid in drained


def _find(name: str) -> str:
    """Returns the UUID of the one GPU that has this name."""
    # A whole UUID also works for a GPU, or a driver, that is too sick to answer.
    whole = re.fullmatch(r"[A-Z]+-[0-9a-f-]{36}", name)
    # The default wait, so that a mistake in the configuration cannot stop a drain.
    seconds = _PATIENCE_WITH_A_UUID if whole else Config().driver_wait
    try:
        node = take_snapshot(seconds)
    except DriverError:
        if whole:
            return name
        raise
    if whole and not all(gpu.uuid for gpu in node):
        return name
    matches = [gpu for gpu in node if is_named(gpu, [name])]
    if len(matches) != 1:
        raise RequestError(f"{name} names {len(matches) or 'no'} GPUs here; see `gpuclaim status`")
    if not matches[0].uuid:
        raise RequestError(f"GPU {name} is too sick to tell its UUID; give that in full")
    return matches[0].uuid


def _admin() -> str:
    """Returns the name of whoever runs this, looking through sudo."""
    return os.environ.get("SUDO_USER") or processes.user_name(os.geteuid())
