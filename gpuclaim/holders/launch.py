"""Starts a claim's holder process."""

import contextlib
import json
import os
from collections.abc import Sequence
from typing import Any, NamedTuple

from gpuclaim.base import children, files
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.processes import Process
from gpuclaim.claims import shares
from gpuclaim.claims.ledger import HOLDER_MODULE, C, Ledger
from gpuclaim.claims.record import UserClaim
from gpuclaim.config import Config
from gpuclaim.monitor.launch import orders_for
from gpuclaim.node.gpus import Gpu

FAILURE_MESSAGE = "made no context"
"""It is in the holder's log if that has failed on a GPU."""


class HolderOrders(NamedTuple):
    """What a holder is to do."""

    claim_id: str
    backend: str
    steps_aside: bool
    opens_nvml: bool
    bus_ids: dict[str, str]
    """Each of the claim's GPUs, by UUID."""
    held: list[str]
    """The UUIDs of those that get a context."""
    ignore_processes: Sequence[str]
    monitor: Sequence[Any] | None
    """The monitor's orders, if the holder is to do that work too, as for a user's own claim."""


def start(
    ledger: Ledger[C],
    claim: C,
    gpus: Sequence[Gpu],
    config: Config,
    ready_by: Deadline | None = None,
) -> None:
    """Starts the holder, unless it would have nothing to do.

    With `ready_by`, it waits until then for the holder to have its contexts.
    """
    # A context would take its memory out of a share. In exclusive mode, it would lock the job out.
    backend = "none" if shares.of(claim) else config.holder
    held = [gpu.uuid for gpu in gpus if not gpu.exclusive and backend != "none"]
    monitor = orders_for(claim, gpus, config) if isinstance(claim, UserClaim) else None
    if not held and not monitor:
        return
    orders = HolderOrders(
        claim.id,
        backend,
        config.holder_steps_aside,
        bool(monitor or config.record_usage or config.holder_steps_aside),
        {gpu.uuid: gpu.bus_id for gpu in gpus},
        held,
        config.ignore_processes,
        monitor,
    )
    command = children.module_command(HOLDER_MODULE, claim.id)
    errors = files.create(ledger.folder.path("notes", claim.id))
    (holder_input, pipe), (ready, holder_output) = os.pipe(), os.pipe()
    with contextlib.ExitStack() as cleanup:
        cleanup.callback(os.close, ready)
        with contextlib.ExitStack() as handed_over:
            for fd in (errors, holder_input, pipe, holder_output):
                handed_over.callback(os.close, fd)
            pid = children.spawn(command, os.environ, (holder_input, holder_output, errors))
            # The holder does nothing before it has its orders, so none can run unrecorded.
            if holder := Process.find(pid):
                ledger.set_helper(claim, "holder", holder.id)
                files.write_all(pipe, json.dumps(orders._asdict()))
        if ready_by:
            children.wait_readable(ready, ready_by)
