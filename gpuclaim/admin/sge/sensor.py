"""gpuclaim-sensor: a Grid Engine load sensor that keeps jobs from GPUs which they cannot have.

The scheduler takes the lower of its own count and the sensor's. Its own is exact and prompt, while
the sensor's is a load interval or two old. So the sensor reports all the GPUs unless the
scheduler's count is wrong, and only then those that are really free.

Where quotas count the host's GPUs, it reports each pool's limit instead.
It also publishes the node's status, for `gpuclaim status` on other hosts.
"""

import contextlib
import os
import sys
import threading
from collections.abc import Callable, Collection, Sequence

from gpuclaim import config, schedulers
from gpuclaim.admin import hook_scripts
from gpuclaim.base import processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import DriverError, StateError
from gpuclaim.base.text import describe_exception
from gpuclaim.claims import history, log, whole_node
from gpuclaim.claims.availability import BUSY, CLAIMED, WHOLE, GpuStatus, Rules, assess
from gpuclaim.claims.record import JobClaim
from gpuclaim.lifecycle import confining, node_faults, shell_settings
from gpuclaim.monitor import recovery
from gpuclaim.node.gpus import Gpu
from gpuclaim.node.probe import Probe
from gpuclaim.schedulers.sge import earlier_jobs, host_resources, preemption, published, resources
from gpuclaim.schedulers.sge.cell import host_name
from gpuclaim.schedulers.sge.host_resources import HostResources, Pool
from gpuclaim.schedulers.sge.resources import Consumable
from gpuclaim.status import collect, publishing

# Each look at a GPU that hangs inside the kernel leaves a process that nothing can kill.
_MOST_STUCK_PROBES = 64
# How long an answer waits for the driver. The first has no earlier look to fall back on.
_FIRST_TIMEOUT, _TIMEOUT = 1.0, 0.3
_TIME_FOR_OWN_WORK = 5.0
_OVERBOOKED_FOR = 300


def amount_to_report(
    resource: Consumable, statuses: Sequence[GpuStatus], count_is_wrong: bool
) -> int:
    """Returns what is in service or, if the scheduler cannot know that number, what is free."""
    own = [status for status in statuses if resource.counts(status)]
    # A GPU that is lost no longer tells its model or its instances, so any fault counts for all.
    if count_is_wrong or any(s.state == BUSY or s.is_unhealthy_or_drained for s in statuses):
        return sum(status.free_capacity for status in own)
    return sum(status.capacity for status in own if not status.unavailable_reason)


def limit_of(
    pool: Pool,
    statuses: Sequence[GpuStatus],
    uncounted: Collection[str],
    installed: HostResources,
    settings: config.Config,
) -> int:
    """Returns what the pool's jobs have, what is free, and what they can take from others."""
    resource, below = resources.of_pool(pool, settings), installed.below(pool.queues[0])
    limit = sum(status.free_capacity for status in statuses if resource.counts(status))
    for status in filter(resource._replace(model=None).counts, statuses):
        for claim in status.claims:
            if not isinstance(claim, JobClaim) or claim.id in uncounted:
                continue
            # A parallel job may be in the queue of each model that it has.
            queues = preemption.queues_of(claim)
            of_model = (q for q in queues if installed.queue_models.get(q) == status.model)
            if next(of_model, queues[0]) in pool.queues:
                limit += 1
            elif queues[0] in below and status.state == CLAIMED and resource.counts(status):
                limit += preemption.can_be_displaced(claim, installed.requeuer)
    return limit


def _consumables(settings: config.Config) -> list[Consumable]:
    """Returns what to report. Without a capacity, a load value would let in any number of jobs."""
    installed = host_resources.read()
    if installed.pools:
        return [Consumable(pool.load_value) for pool in installed.all_pools]
    named = (resources.consumable(name, settings) for name in installed.resources.split())
    return [
        resources.for_allocation_type(WHOLE, settings),
        *filter(None, named),
        *map(resources.for_model, installed.queue_models.values()),
    ]


def _tidy_up(settings: config.Config) -> None:
    """A node that reports no free GPU gets no prolog, so nobody else would do this."""
    confining.remove_abandoned(settings.kill_leftovers)
    schedulers.job_ledger().drop_dead(Deadline(settings.driver_wait))
    history.save_unsaved()


def _look(
    probe: Probe, settings: config.Config, on_asking_driver: Callable[[], None]
) -> tuple[dict[str, int], Sequence[Gpu]]:
    """Returns each load value by name, and the snapshot that it is from."""
    if probe.stuck >= _MOST_STUCK_PROBES:
        raise DriverError("too many probes are stuck in the driver; reboot")
    ledger, deadline = schedulers.job_ledger(), Deadline(settings.driver_wait)
    before = ledger.read()
    probe.wait_until_ready(deadline)
    on_asking_driver()
    if hook_scripts.has_lost_shepherd_hook():
        raise StateError("this host has lost gpuclaim's shepherd_cmd", "run `gpuclaim install sge`")
    node = probe.snapshot(deadline)
    if recovery.retry_withheld(node, deadline):
        node = probe.snapshot(Deadline(settings.driver_wait))
    whole_node.store(node)
    root = ledger.folder.root
    if settings.confine and node_faults.was_noted(root, node_faults.CANNOT_CONFINE):
        confining.try_out(processes.current(), node)
        node_faults.forget(root, node_faults.CANNOT_CONFINE)
    if node_faults.was_noted(root, node_faults.HAS_EARLIER_JOBS):
        earlier_jobs.adopt(ledger, node, settings, Deadline(settings.driver_wait))
    after = ledger.drop_dead(Deadline(settings.driver_wait))
    # The snapshot may show the work of a job that has begun or ended meanwhile.
    claims = {claim.id: claim for claim in (*before, *after)}
    statuses = assess(node, list(claims.values()), Rules.of_site(settings))
    uncounted = {claim.id for claim in after if claim in before and _is_uncounted(claim)}
    uncounted.update(claim.id for claim in after if claim.details.is_uncounted)
    if (installed := host_resources.read()).pools:
        return {
            pool.load_value: limit_of(pool, statuses, uncounted, installed, settings)
            for pool in installed.all_pools
        }, node
    is_wrong = bool(uncounted) or node_faults.was_noted(
        root, node_faults.OVERBOOKED, _OVERBOOKED_FOR
    )
    return {
        each.name: amount_to_report(each, statuses, is_wrong) for each in _consumables(settings)
    }, node


def _nothing_free() -> dict[str, int]:
    """Returns the load values of a node that cannot be looked at, even if its files are faulty."""
    settings = config.load_leniently()[0]
    with contextlib.suppress(StateError):
        return {resource.name: 0 for resource in _consumables(settings)}
    return {settings.complex: 0}


def _is_uncounted(claim: JobClaim) -> bool:
    """Whether a claim's job has outlived its shepherd, so that Grid Engine has forgotten it."""
    if claim.scheduler == "sge" and schedulers.liveness_for("sge").find_daemon(claim):
        return False
    return claim in schedulers.job_ledger().live()  # It may have ended just now.


class _Watcher(threading.Thread):
    """Looks at the node in the background, so that no answer waits for a slow driver."""

    def __init__(self, probe: Probe) -> None:
        super().__init__(daemon=True)
        self._probe = probe
        self._asked, self._at_driver, self._done = (threading.Event() for _ in range(3))
        self._done.set()
        self._values = _nothing_free()
        self._status: dict[str, str] = {}

    def load_values(self, timeout: float) -> dict[str, object]:
        """Returns the values, from a new look if that ends in time, and else from the last one."""
        if self._done.is_set():  # Otherwise a look is under way.
            self._done.clear()
            self._at_driver.clear()
            self._asked.set()
        self._at_driver.wait(_TIME_FOR_OWN_WORK)
        self._done.wait(timeout)
        return {**self._values, **self._status}

    def run(self) -> None:
        complaint = ""
        while self._asked.wait():
            self._asked.clear()
            try:
                settings, mistake = shell_settings.load_and_store()
                _tidy_up(settings)
                if mistake:
                    raise mistake
                self._values, node = _look(self._probe, settings, self._at_driver.set)
                self._publish(node)
                complaint = ""
            except Exception as error:
                if str(error) != complaint:
                    complaint = str(error)
                    log.write_line(f"sensor: reports no free GPU: {complaint}")
                self._values = _nothing_free()
                self._publish(error)
            self._at_driver.set()
            self._done.set()

    def _publish(self, found: Sequence[Gpu] | Exception) -> None:
        """Makes the status for the login hosts. No failure of that may close the node to jobs."""
        try:
            if published.NAME not in host_resources.read().resources.split():
                self._status = {}
            elif isinstance(found, Exception):
                self._status = {published.NAME: publishing.pack_error(str(found))}
            else:
                self._status = {published.NAME: publishing.pack(collect(False, found))}
        except Exception as error:
            if self._status:
                self._status = {published.NAME: publishing.pack_error(describe_exception(error))}


def main() -> None:
    """Answers each line that execd sends with one load report."""
    probe = Probe()
    watcher, host, timeout = _Watcher(probe), host_name(), _FIRST_TIMEOUT
    watcher.start()
    for request in sys.stdin:
        if request.strip() == "quit":
            break
        lines = (f"{host}:{name}:{n}" for name, n in watcher.load_values(timeout).items())
        print("\n".join(["begin", *lines, "end"]), flush=True)
        timeout = _TIMEOUT
    probe.kill()
    os._exit(0)  # The watcher may be waiting for the driver.
