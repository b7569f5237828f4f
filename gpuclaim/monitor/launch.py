"""Starts the monitors. Hooks load this module, so it imports none of them."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuclaim.base import children, file_locks, files
from gpuclaim.base.paths import RUNTIME_FOLDER
from gpuclaim.base.processes import Process
from gpuclaim.claims import shares
from gpuclaim.claims.folder import make_protected
from gpuclaim.claims.ledger import MONITOR_MODULE, Ledger
from gpuclaim.claims.record import AnyClaim, JobClaim
from gpuclaim.config import Config
from gpuclaim.node.gpus import Gpu

FREE_GPUS, RECOVERY = "free_gpus", "recovery"
"""The modules of the monitors that serve the whole node."""


class MonitorOrders(NamedTuple):
    """What a monitor is to watch. Each mapping goes by UUID."""

    bus_ids: dict[str, str]
    labels: dict[str, str]
    ecc_errors: dict[str, int]
    """Those that each GPU had before the claim."""
    shared_memory: list[str]
    """The GPUs whose memory others use too, so that only the claim's processes count."""
    output: str | None
    """The file or terminal in which the owner is told of things, if that is known."""


def orders_for(claim: AnyClaim, gpus: Sequence[Gpu], config: Config) -> MonitorOrders | None:
    """Returns None if a monitor would have nothing to do."""
    shared = [share.uuid for share in shares.of(claim)]
    may_end = isinstance(claim, JobClaim) and (config.idle_limit or claim.gives_way_on_other_hosts)
    if not (config.record_usage or shared or may_end):
        return None
    return MonitorOrders(
        {gpu.uuid: gpu.bus_id for gpu in gpus},
        {gpu.uuid: gpu.label for gpu in gpus},
        {gpu.uuid: gpu.ecc_errors or 0 for gpu in gpus},
        [*shared, *(gpu.uuid for gpu in gpus if gpu.instance and gpu.instance.shares_memory)],
        claim.details.output if isinstance(claim, JobClaim) else files.path_of_errors(),
    )


def start(
    ledger: Ledger[JobClaim], claim: JobClaim, orders: MonitorOrders, variables: Mapping[str, str]
) -> None:
    """Starts a job's monitor. `variables` let it run the scheduler's programs."""
    command = children.module_command(MONITOR_MODULE, claim.id)
    monitor_input, pipe = os.pipe()
    with open(monitor_input), open(pipe, "w") as writer:
        pid = children.spawn(command, {**os.environ, **variables}, (monitor_input, None, None))
        # It does nothing before it has its orders, so none can run unrecorded.
        if monitor := Process.find(pid):
            ledger.set_helper(claim, "monitor", monitor.id)
            json.dump(orders._asdict(), writer)


def start_for_node(name: str, arguments: Sequence[str], variables: Mapping[str, str]) -> None:
    """Starts that monitor unless it is running.

    Its standard input is a file that it keeps locked, and that is touched whenever it is wanted.
    """
    make_protected(RUNTIME_FOLDER, "monitors")
    with open(os.open(lock_path(name), os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)) as lock:
        os.utime(lock.fileno())
        with contextlib.suppress(BlockingIOError):
            file_locks.take(lock.fileno(), exclusive=True)
            command = children.module_command(f"{MONITOR_MODULE}.{name}", *arguments)
            children.spawn(command, {**os.environ, **variables}, (lock.fileno(), None, None))


def lock_path(name: str) -> str:
    return f"{RUNTIME_FOLDER}/monitors/{name}"
