"""gpuclaim-sensor: a Grid Engine load sensor that keeps jobs from GPUs which they cannot have.

The scheduler takes the lower of its own count and the sensor's. Its own is exact and prompt, while
the sensor's is a load interval or two old. So the sensor reports all the GPUs unless the
scheduler's count is wrong, and only then those that are really free.
"""

import os
import sys
import threading
from collections.abc import Callable, Sequence

from gpuclaim import config, schedulers
from gpuclaim.base import processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import ConfigError, DriverError
from gpuclaim.claims import log
from gpuclaim.claims.availability import BUSY, FREE, GpuStatus, Rules, assess
from gpuclaim.claims.record import JobClaim
from gpuclaim.lifecycle import confining, rounds
from gpuclaim.node.probe import Probe
from gpuclaim.schedulers.sge.cell import host_name

# Each look at a GPU that hangs inside the kernel leaves a process that nothing can kill.
_MOST_STUCK_PROBES = 64
# How long an answer waits for the driver. The first has no earlier look to fall back on.
_FIRST_PATIENCE, _PATIENCE = 1.0, 0.3
_TIME_FOR_OWN_WORK = 5.0


def gpus_to_report(statuses: Sequence[GpuStatus], count_is_wrong: bool) -> int:
    """Returns the GPUs in service or, if the scheduler cannot know that number, the free ones."""
    if count_is_wrong or any(s.state == BUSY or s.is_sick_or_drained for s in statuses):
        return sum(status.state == FREE for status in statuses)
    return sum(not status.unavailable_reason for status in statuses)


def _look(probe: Probe, settings: config.Config, on_asking_driver: Callable[[], None]) -> int:
    if probe.stuck >= _MOST_STUCK_PROBES:
        raise DriverError("too many probes are stuck in the driver; reboot")
    ledger, deadline = schedulers.job_ledger(), Deadline(settings.driver_wait)
    # A node that reports no free GPU gets no prolog, so nobody else would drop a dead claim.
    before = ledger.drop_dead(deadline)
    confining.remove_abandoned()
    probe.wait_until_ready(deadline)
    on_asking_driver()
    node = probe.snapshot(deadline)
    if settings.confine and rounds.has_failed_to_confine(ledger.folder.root):
        confining.try_out(processes.current(), node)
        rounds.forget_failure_to_confine(ledger.folder.root)
    after = ledger.drop_dead(Deadline(settings.driver_wait))
    # The snapshot may show the work of a job that has begun or ended meanwhile.
    statuses = assess(node, [*before, *after], Rules.of_site(settings))
    orphaned = any(_is_uncounted(claim) for claim in after if claim in before)
    return gpus_to_report(statuses, orphaned or rounds.was_overbooked(ledger.folder.root))


def _is_uncounted(claim: JobClaim) -> bool:
    """Whether a claim's job has outlived its shepherd, so that Grid Engine has forgotten it."""
    if claim.scheduler == "sge" and schedulers.witnesses_for("sge").find_daemon(claim):
        return False
    return claim in schedulers.job_ledger().live()  # It may have ended just now.


class _Watcher(threading.Thread):
    """Looks at the node in the background, so that no answer waits for a slow driver."""

    def __init__(self, probe: Probe) -> None:
        super().__init__(daemon=True)
        self._probe = probe
        self._asked, self._at_driver, self._done = (threading.Event() for _ in range(3))
        self._done.set()
        self._complex, self._count = config.Config().complex, 0

    def load_value(self, patience: float) -> str:
        """Returns NAME:COUNT, from a new look if that ends in time, and else from the last one."""
        if self._done.is_set():  # Otherwise a look is under way.
            self._done.clear()
            self._at_driver.clear()
            self._asked.set()
        self._at_driver.wait(_TIME_FOR_OWN_WORK)
        self._done.wait(patience)
        return f"{self._complex}:{self._count}"

    def run(self) -> None:
        complaint = ""
        while self._asked.wait():
            self._asked.clear()
            try:
                settings = config.load()
                self._complex = settings.complex
                self._count, complaint = _look(self._probe, settings, self._at_driver.set), ""
            except Exception as error:
                if isinstance(error, ConfigError):
                    self._complex = config.salvage().complex
                if str(error) != complaint:
                    complaint = str(error)
                    log.write_line(f"sensor: reports no free GPU: {complaint}")
                self._count = 0
            self._at_driver.set()
            self._done.set()


def main() -> None:
    """Answers each line that execd sends with one load report."""
    probe = Probe()
    watcher, host, patience = _Watcher(probe), host_name(), _FIRST_PATIENCE
    watcher.start()
    for request in sys.stdin:
        if request.strip() == "quit":
            break
        print(f"begin\n{host}:{watcher.load_value(patience)}\nend", flush=True)
        patience = _PATIENCE
    probe.kill()
    os._exit(0)  # The watcher may be waiting for the driver.
