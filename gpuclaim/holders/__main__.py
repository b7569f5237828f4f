"""The holder: it keeps a context on each of a claim's GPUs, and samples their use, until the end.

Its orders arrive on standard input, and it closes standard output once it has its contexts.
What it writes to standard error reaches the admin's log.
"""

import contextlib
import json
import os
import pwd
import sys
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gpuclaim import schedulers
from gpuclaim.base import children, files
from gpuclaim.base.text import describe_exception
from gpuclaim.claims import record
from gpuclaim.claims.ledger import Ledger
from gpuclaim.claims.record import AnyClaim, JobClaim
from gpuclaim.claims.user_ledger import UserLedger
from gpuclaim.holders import holder_log
from gpuclaim.holders.contexts import Contexts
from gpuclaim.holders.launch import Orders
from gpuclaim.holders.watch import wait_for_job

if TYPE_CHECKING:
    from gpuclaim.node.nvml.monitor import WatchedGpu


def _become_owner(claim: JobClaim) -> None:
    """Gives up root's rights for those of the job's user."""
    if os.geteuid() == 0:
        owner = pwd.getpwnam(claim.user or "")
        os.initgroups(owner.pw_name, owner.pw_gid)
        os.setgid(owner.pw_gid)
        os.setuid(owner.pw_uid)


def _in_background(activity: str, task: Callable[[], None]) -> None:
    """Runs the task in a thread, so that a hung driver cannot keep the holder from leaving."""

    def run() -> None:
        try:
            task()
        except Exception as error:
            holder_log.write(f"stopped {activity}: {describe_exception(error)}")

    threading.Thread(target=run, daemon=True).start()


def _hold(contexts: Contexts) -> None:
    """Makes the contexts, says so by closing standard output, and keeps them."""
    contexts.make()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    threading.Event().wait()  # A back end may tie its contexts to this thread.


def _monitor(
    claim: AnyClaim, orders: Orders, gpus: dict[str, "WatchedGpu"], usage_files: list[int]
) -> None:
    """Puts NVML's view of the GPUs into `gpus`, and samples them into the `usage_files`."""
    from gpuclaim.holders import monitoring
    from gpuclaim.node.nvml.monitor import watching

    with watching(orders.bus_ids) as watched:
        gpus.update(watched)
        if orders.samples:
            monitoring.run(claim, orders, watched, usage_files)
        threading.Event().wait()


def main() -> None:
    """Reads the orders, becomes the job's user, and holds the GPUs until the claim ends."""
    children.close_other_descriptors()
    os.chdir("/")
    # The job's own limit on file size may apply here, and Python would install a cut .pyc file.
    sys.dont_write_bytecode = True
    if not (text := sys.stdin.read()):
        return
    orders = Orders(**json.loads(text))
    ledger: Ledger[Any] = (
        UserLedger() if record.is_users(orders.claim_id) else schedulers.job_ledger()
    )
    claim = next((claim for claim in ledger.read() if claim.id == orders.claim_id), None)
    if not claim:
        return
    usage_files = []
    for path in ledger.folder.paths("usage", claim.id) if orders.samples else ():
        with contextlib.suppress(OSError):
            usage_files.append(files.create(path))
    if isinstance(claim, JobClaim):
        _become_owner(claim)
    threading.stack_size(8 << 20)
    contexts = Contexts(orders)
    gpus: dict[str, WatchedGpu] = {}
    _in_background("making contexts", lambda: _hold(contexts))
    _in_background("guarding its contexts", lambda: contexts.guard(gpus))
    _in_background("limiting its log", holder_log.keep_short)
    if orders.samples or orders.steps_aside:
        _in_background("watching its GPUs", lambda: _monitor(claim, orders, gpus, usage_files))
    if isinstance(ledger, UserLedger):
        ledger.wait_for_end(claim)
    else:
        wait_for_job(ledger, claim)


if __name__ == "__main__":
    try:
        main()
    except Exception as error:
        holder_log.write(f"failed: {error!r}")
    os._exit(0)
