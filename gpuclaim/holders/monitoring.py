"""The holder's one loop: it samples a claim's GPUs, and acts on what it sees."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence

from gpuclaim.claims import usage
from gpuclaim.claims.record import AnyClaim
from gpuclaim.holders.intruder_watch import IntruderWatch
from gpuclaim.holders.launch import Orders
from gpuclaim.holders.sampling import samples
from gpuclaim.holders.shared_use import SharedUse
from gpuclaim.node.nvml.monitor import WatchedGpu

_LONGEST_INTERVAL, _LONGEST_WHEN_SHARED = 5.0, 1.0


def run(
    claim: AnyClaim, orders: Orders, gpus: Mapping[str, WatchedGpu], outputs: Sequence[int]
) -> None:
    """Keeps writing the totals, by UUID, to each descriptor in `outputs`. It never returns."""
    shared = {
        uuid: SharedUse(claim, uuid, gpu, orders.kills_over_share)
        for uuid, gpu in gpus.items()
        if uuid in orders.shared_memory
    }
    readers = {uuid: (shared.get(uuid) or gpu).load for uuid, gpu in gpus.items()}
    intruders, text = IntruderWatch(claim, gpus, orders.ignore_processes), ""
    for sample in samples(readers, _LONGEST_WHEN_SHARED if shared else _LONGEST_INTERVAL):
        totals = {uuid: each._asdict() for uuid, each in sample.items()}
        # One write that covers the last, since the holder may be killed at any moment.
        text = json.dumps({**totals, usage.INTRUDERS: intruders.look()}).ljust(len(text))
        for output in outputs:
            with contextlib.suppress(OSError):  # A full disk may have room next time.
                os.pwrite(output, text.encode(), 0)
        intruders.tell_owner()
        for use in shared.values():  # Only now, since the holder ends with a job that it kills.
            use.act_on_overrun()
