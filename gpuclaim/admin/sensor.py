"""gpuclaim-sensor: a Grid Engine load sensor that reports how many GPUs are really free."""

import contextlib
import glob
import os
import sys

from gpuclaim import config
from gpuclaim.base import commands
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import DriverError, SchedulerError
from gpuclaim.claims import allocation
from gpuclaim.claims.availability import Rules, assess
from gpuclaim.claims.ledger import Ledger
from gpuclaim.lifecycle import history, log
from gpuclaim.node.probe import Probe

# Each look at a GPU that hangs inside the kernel leaves a process that nothing can kill.
_MOST_STUCK_PROBES = 64


def host_name() -> str:
    """This host, as Grid Engine knows it."""
    root = glob.escape(os.environ.get("SGE_ROOT", "/var/lib/gridengine"))
    for program in glob.glob(f"{root}/utilbin/*/gethostname"):
        with contextlib.suppress(SchedulerError):
            return commands.output(program, "-aname").strip()
    return os.uname().nodename


def _count_free(probe: Probe, settings: config.Config) -> int:
    if probe.stuck >= _MOST_STUCK_PROBES:
        raise DriverError("too many probes are stuck in the driver; reboot")
    deadline = Deadline(settings.driver_wait)
    # A node that reports no free GPU gets no prolog, so nobody else would drop a dead claim.
    claims = Ledger(on_end=history.record).sweep(deadline)
    history.catch_up()
    return len(allocation.free(assess(probe.snapshot(deadline), claims, Rules.of_site(settings))))


def main() -> None:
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
                    log.write_line(f"sensor: reports no free GPU: {(complaint := str(error))}")
            print(f"begin\n{host}:{settings.complex}:{free}\nend", flush=True)
