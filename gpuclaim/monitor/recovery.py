"""Puts GPUs back in service once they are sound, and a node that a hook has drained for one.

usage: recovery SCHEDULER NODE [UUID...]    with any GPUs that have to be there again
"""

import sys
from collections.abc import Collection, Sequence

from gpuclaim import config, schedulers
from gpuclaim.base import processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.claims import drains, log
from gpuclaim.claims.record import JobClaim, SchedulerDetails
from gpuclaim.monitor import launch, lifetime
from gpuclaim.node import hardware_faults
from gpuclaim.node.gpus import Gpu
from gpuclaim.node.names import is_named
from gpuclaim.node.probe import take_snapshot
from gpuclaim.node.withheld import Withheld
from gpuclaim.schedulers.control import JobControl

# Each look opens the GPU that an admin may be trying to reset.
_USUAL_PAUSE = 60.0


def retry_withheld(node: Sequence[Gpu], deadline: Deadline, at_once: bool = False) -> bool:
    """Tries the GPUs that have given no context. Returns whether any is back in service."""
    sound = Withheld.by_root().retry(node, deadline, at_once)
    for gpu in sound:
        log.write_line(f"GPU {gpu.label} is back in service: CUDA makes a context on {gpu.uuid}")
    return bool(sound)


def _is_sound(awaited: Collection[str]) -> bool:
    settings = config.load()
    node = take_snapshot(settings.driver_wait)
    if retry_withheld(node, Deadline(settings.driver_wait)):
        node = take_snapshot(settings.driver_wait)
    offered, drained = [g for g in node if not is_named(g, settings.exclude)], drains.read()
    return not (
        any(
            hardware_faults.is_broken(gpu) or hardware_faults.may_be_transient(gpu)
            for gpu in offered
        )
        or any(gpu.card_uuid in drained for gpu in offered)
        or hardware_faults.lost_files(node)
        or set(awaited) - {gpu.uuid for gpu in node}
    )


def _look(control: JobControl, awaited: Collection[str]) -> bool:
    """Returns whether there is still something to wait for."""
    if not (reason := control.drain_reason()):
        return False
    # An admin may have drained the node meanwhile.
    if not _is_sound(awaited) or control.drain_reason() != reason:
        return True
    control.undrain()
    log.write_line(f"put the node back in service, since its GPUs are sound. It had {reason}")
    return False


def main(scheduler: str, node: str, *awaited: str) -> None:
    nobody = JobClaim(scheduler, "", processes.current().id, details=SchedulerDetails(node=node))
    lifetime.keep_looking(
        launch.RECOVERY, lambda: _look(schedulers.control_for(nobody), awaited), _USUAL_PAUSE
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
