"""The holder: it keeps a context on each of a claim's GPUs, and samples their use, until the end.

Its orders arrive on standard input, and it closes standard output once it has its contexts.
What it writes to standard error reaches the admin's log.
"""

import contextlib
import json
import os
import pwd
import resource
import sys
import threading
import time

from gpuclaim.base import commands, files
from gpuclaim.base.text import comma_list
from gpuclaim.claims.lasting_ledger import LastingLedger
from gpuclaim.claims.ledger import MAX_PART_SIZE, Ledger
from gpuclaim.claims.record import Record
from gpuclaim.claims.shared_ledger import SharedLedger
from gpuclaim.holders.backends import BACKENDS, Context
from gpuclaim.holders.launch import Orders
from gpuclaim.holders.watch import wait_until_over
from gpuclaim.node import cuda

_MPS_SOCKET = "/tmp/nvidia-mps/control"
_STEP_ASIDE_INTERVAL = 1.0


def _note(text: str) -> None:
    with contextlib.suppress(OSError):
        print(text, file=sys.stderr, flush=True)


def _become_owner(claim: Record) -> None:
    if os.geteuid() != 0 or claim.scheduler == "local":
        return
    owner = pwd.getpwnam(claim.user or "")
    os.initgroups(owner.pw_name, owner.pw_gid)
    os.setgid(owner.pw_gid)
    os.setuid(owner.pw_uid)


def _make_contexts(orders: Orders) -> dict[int, Context]:
    if orders.bus_ids and os.path.exists(_MPS_SOCKET):
        _note("took no context, because MPS is running")
        return {}
    os.environ["CUDA_VISIBLE_DEVICES"] = comma_list(orders.bus_ids)
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy would start a thread for each core.
    contexts = {}
    for ordinal, bus_id in enumerate(orders.bus_ids.values()):
        try:
            cuda.check_bus_id(ordinal, bus_id)
            contexts[ordinal] = BACKENDS[orders.backend](ordinal)
        except Exception as error:  # Each back end has errors of its own.
            _note(f"{orders.backend} made no context on {bus_id}: {error}")
    return contexts


def _step_aside(uuids: dict[int, str]) -> None:
    """Drops each context once its GPU has a second process."""
    from gpuclaim.node import nvml

    with nvml.started() as count:
        held = {ordinal: nvml.find_index(uuid, count) for ordinal, uuid in uuids.items()}
        while held:
            for ordinal, index in list(held.items()):
                if index is not None and len(nvml.read_processes(index)) > 1:
                    cuda.reset(ordinal)
                    del held[ordinal]
            time.sleep(_STEP_ASIDE_INTERVAL)


def _hold(orders: Orders) -> None:
    contexts = _make_contexts(orders)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    if orders.steps_aside:
        try:
            _step_aside({n: uuid for n, uuid in enumerate(orders.bus_ids) if n in contexts})
        except Exception as error:
            _note(f"cannot step aside: {error}")
    threading.Event().wait()


def _open_usage_files(ledger: Ledger, claim: Record) -> list[int]:
    outputs = [files.create(ledger.path("usage", claim))]
    if claim.scheduler != "local":
        with contextlib.suppress(OSError):
            outputs.append(files.create(LastingLedger().path("usage", claim)))
    return outputs


def _sample(claim: Record, outputs: list[int]) -> None:
    try:
        from gpuclaim.holders.sampling import sample_for_ever

        sample_for_ever(claim.uuids, outputs)
    except Exception as error:
        _note(f"stopped sampling: {error}")


def main() -> None:
    commands.close_other_descriptors()
    os.chdir("/")
    if not (text := sys.stdin.read()):
        return
    orders = Orders(**json.loads(text))
    ledger = SharedLedger() if orders.claim_id.startswith("local-") else Ledger()
    claim = next((claim for claim in ledger.read() if claim.id == orders.claim_id), None)
    if not claim:
        return
    with contextlib.suppress(ValueError):  # The limit is lower already.
        resource.setrlimit(resource.RLIMIT_FSIZE, (MAX_PART_SIZE, MAX_PART_SIZE))
    usage = _open_usage_files(ledger, claim) if orders.samples else []
    _become_owner(claim)
    # The driver may hang, and the holder must still leave with its job.
    threading.stack_size(8 << 20)
    threading.Thread(target=_hold, args=(orders,), daemon=True).start()
    if usage:
        threading.Thread(target=_sample, args=(claim, usage), daemon=True).start()
    wait_until_over(ledger, claim)


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        _note(f"failed: {error!r}")
    os._exit(0)
