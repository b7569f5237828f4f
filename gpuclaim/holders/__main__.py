"""The holder: it keeps a context on each of a claim's GPUs until the end.

Its orders arrive on standard input, and it closes standard output once it has its contexts.
What it writes to standard error reaches the admin's log. For a user's own claim it is the monitor
too.
"""

import json
import os
import pwd
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gpuclaim import schedulers
from gpuclaim.base import children
from gpuclaim.base.text import describe_exception
from gpuclaim.claims import record
from gpuclaim.claims.ledger import Ledger
from gpuclaim.claims.record import AnyClaim, JobClaim
from gpuclaim.claims.user_ledger import UserLedger
from gpuclaim.holders import holder_log
from gpuclaim.holders.contexts import Contexts
from gpuclaim.holders.launch import HolderOrders
from gpuclaim.node import withheld
from gpuclaim.schedulers.job_end import wait_for_job

if TYPE_CHECKING:
    from gpuclaim.node.nvml.monitor import WatchedGpu


_LAST_LOOK_TIME = 1.0


def _become_owner(claim: JobClaim) -> None:
    """Gives up root's rights for those of the job's user."""
    if os.geteuid() == 0:
        owner = pwd.getpwnam(claim.user or "")
        os.initgroups(owner.pw_name, owner.pw_gid)
        os.setgid(owner.pw_gid)
        os.setuid(owner.pw_uid)


def _in_background(activity: str, task: Callable[[], None]) -> threading.Thread:
    """Runs the task in a thread, so that a hung driver cannot keep the holder from leaving."""

    def run() -> None:
        try:
            task()
        except Exception as error:
            holder_log.write(f"stopped {activity}: {describe_exception(error)}")

    (thread := threading.Thread(target=run, daemon=True)).start()
    return thread


def _hold(contexts: Contexts, claim: AnyClaim, is_done: threading.Event) -> None:
    """Makes the contexts, says so by closing standard output, and keeps them."""
    contexts.make()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    if contexts.refused and not isinstance(claim, JobClaim):  # For a job, the epilog checks.
        withheld.Withheld.by_user().add_if_broken(contexts.refused)
    is_done.set()
    threading.Event().wait()  # A back end may tie its contexts to this thread.


def _watch(
    ledger: Ledger[Any],
    claim: AnyClaim,
    orders: HolderOrders,
    gpus: dict[str, "WatchedGpu"],
    is_over: threading.Event,
) -> None:
    """Puts NVML's view of the GPUs into `gpus`, and is the claim's monitor if it is to be."""
    from gpuclaim.node.nvml.monitor import watching

    with watching(orders.bus_ids) as watched:
        gpus.update(watched)
        if orders.monitor:
            from gpuclaim.monitor import launch, loop

            outputs = loop.create_files(ledger.folder, claim)
            loop.Monitor(claim, launch.MonitorOrders(*orders.monitor), watched, outputs).run(
                is_over
            )
        else:
            threading.Event().wait()


def main() -> None:
    """Reads the orders, becomes the job's user, and holds the GPUs until the claim ends."""
    children.close_other_descriptors()
    os.chdir("/")
    # The job's own limit on file size may apply here, and Python would install a cut .pyc file.
    sys.dont_write_bytecode = True
    if not (text := sys.stdin.read()):
        return
    orders = HolderOrders(**json.loads(text))
    ledger: Ledger[Any] = (
        UserLedger() if record.is_users(orders.claim_id) else schedulers.job_ledger()
    )
    claim = ledger.find(orders.claim_id)
    if not claim:
        return
    if isinstance(claim, JobClaim):
        _become_owner(claim)
    threading.stack_size(8 << 20)
    contexts = Contexts(orders)
    gpus: dict[str, WatchedGpu] = {}
    has_tried = threading.Event()
    _in_background("making contexts", lambda: _hold(contexts, claim, has_tried))
    _in_background("guarding its contexts", lambda: contexts.guard(gpus))
    _in_background("limiting its log", holder_log.keep_short)
    is_over, watcher = threading.Event(), None
    if orders.opens_nvml:
        watcher = _in_background(
            "watching its GPUs", lambda: _watch(ledger, claim, orders, gpus, is_over)
        )
    if isinstance(ledger, UserLedger):
        ledger.wait_for_end(claim)
    else:
        wait_for_job(ledger, claim)
    is_over.set()
    if watcher and orders.monitor and gpus:
        watcher.join(_LAST_LOOK_TIME)
    if contexts.refused:
        has_tried.wait(withheld.CHECK_TIME)


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        holder_log.write(f"failed: {error!r}")
    os._exit(0)
