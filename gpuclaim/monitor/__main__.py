"""A job's monitor. Its argument is the claim's id, and its orders arrive on standard input.

It leaves when the job has gone, or on SIGTERM. Either way it first takes a last look at the GPUs.
"""

import json
import os
import signal
import sys
import threading

from gpuclaim import schedulers
from gpuclaim.base import children
from gpuclaim.base.text import describe_exception
from gpuclaim.claims import log
from gpuclaim.claims.ledger import Ledger
from gpuclaim.claims.record import JobClaim
from gpuclaim.monitor import loop
from gpuclaim.monitor.launch import MonitorOrders
from gpuclaim.node.nvml.monitor import watching
from gpuclaim.schedulers.job_end import wait_for_job

_LAST_LOOK_TIME = 5.0


def _watch(
    claim: JobClaim,
    orders: MonitorOrders,
    outputs: list[int],
    has_begun: threading.Event,
    is_over: threading.Event,
) -> None:
    try:
        with watching(orders.bus_ids) as gpus:
            monitor = loop.Monitor(claim, orders, gpus, outputs)
            has_begun.set()
            monitor.run(is_over)
            os._exit(0)  # Shutting NVML down would keep the epilog waiting.
    except Exception as error:
        log.write(claim, f"monitor: stopped: {describe_exception(error)}")
        os._exit(0)


def _await_end(ledger: Ledger[JobClaim], claim: JobClaim) -> None:
    try:
        wait_for_job(ledger, claim)
    finally:
        os.kill(os.getpid(), signal.SIGTERM)


def main(claim_id: str) -> None:
    children.close_other_descriptors()
    os.chdir("/")
    text, ledger = sys.stdin.read(), schedulers.job_ledger()
    claim = ledger.find(claim_id)
    if not (text and claim):
        return
    orders, outputs = MonitorOrders(**json.loads(text)), loop.create_files(ledger.folder, claim)
    # Whichever thread gets the signal, this wakes the first. A mask would pass to its programs.
    awoken, alarm = os.pipe()
    os.set_blocking(alarm, False)
    signal.set_wakeup_fd(alarm)
    signal.signal(signal.SIGTERM, lambda *_: None)
    is_over, has_begun = threading.Event(), threading.Event()
    # In threads, so that a driver that hangs cannot keep the monitor from leaving.
    watcher = children.start_thread(lambda: _watch(claim, orders, outputs, has_begun, is_over))
    children.start_thread(lambda: _await_end(ledger, claim))
    os.read(awoken, 1)
    is_over.set()
    if has_begun.is_set():
        watcher.join(_LAST_LOOK_TIME)


if __name__ == "__main__":
    main(sys.argv[1])
    os._exit(0)
