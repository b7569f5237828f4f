"""gpuclaim-sensor: a Grid Engine load sensor that reports how many GPUs are really free."""

import sys

from gpuclaim import config, schedulers
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import DriverError
from gpuclaim.claims import history, log
from gpuclaim.claims.availability import FREE, Rules, assess
from gpuclaim.node.probe import Probe
from gpuclaim.schedulers.sge.cell import host_name

# Each look at a GPU that hangs inside the kernel leaves a process that nothing can kill.
_MOST_STUCK_PROBES = 64


def _count_free(probe: Probe, settings: config.Config) -> int:
    if probe.stuck >= _MOST_STUCK_PROBES:
        raise DriverError("too many probes are stuck in the driver; reboot")
    deadline = Deadline(settings.driver_wait)
    # A node that reports no free GPU gets no prolog, so nobody else would drop a dead claim.
    claims = schedulers.job_ledger().drop_dead(deadline)
    history.catch_up()
    statuses = assess(probe.snapshot(deadline), claims, Rules.of_site(settings))
    return [status.state for status in statuses].count(FREE)


def main() -> None:
    """Answers each line that execd sends with one load report."""
    host, settings, complaint = host_name(), config.Config(), ""
    with Probe() as probe:
        for request in sys.stdin:
            if request.strip() == "quit":
                break
            try:
                settings = config.load()
                free, complaint = _count_free(probe, settings), ""
            except Exception as error:  # execd would wait for an answer, and then do without.
                free = 0
                if str(error) != complaint:
                    complaint = str(error)
                    log.write_line(f"sensor: reports no free GPU: {complaint}")
            print(f"begin\n{host}:{settings.complex}:{free}\nend", flush=True)
