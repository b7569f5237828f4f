"""Starts a claim's holder process."""

import json
import os
from collections.abc import Sequence
from typing import NamedTuple

from gpuclaim.base import commands, files
from gpuclaim.base.processes import Process
from gpuclaim.claims.ledger import Ledger
from gpuclaim.claims.record import Record
from gpuclaim.node.gpus import Gpu


class Orders(NamedTuple):
    folder: str
    claim_id: str
    backend: str
    steps_aside: bool
    bus_ids: dict[str, str]
    """The GPUs that get a context, by UUID."""


def start(
    ledger: Ledger, claim: Record, gpus: Sequence[Gpu], backend: str, steps_aside: bool
) -> None:
    """Returns without waiting for the contexts."""
    # In exclusive-process mode, a context would lock the job itself out.
    bus_ids = {gpu.uuid: gpu.bus_id for gpu in gpus if not gpu.exclusive}
    if backend == "none" or claim.shared or not bus_ids:
        return
    orders = Orders(ledger.folder, claim.id, backend, steps_aside, bus_ids)
    notes = files.create(ledger.path("notes", claim))
    holder_input, pipe = os.pipe()
    try:
        pid = commands.spawn_module("gpuclaim.holders", (holder_input, None, notes), claim.id)
        # The holder does nothing before it has its orders, so none can run unrecorded.
        if holder := Process.find(pid):
            ledger.set_holder(claim, holder.id)
            files.write_all(pipe, json.dumps(orders._asdict()))
    finally:
        for fd in (notes, holder_input, pipe):
            os.close(fd)
