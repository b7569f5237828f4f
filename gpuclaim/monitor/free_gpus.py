"""Looks for jobs on GPUs that nobody has claimed, while a node runs jobs that are not confined.

Each job's own monitor sees those on its GPUs. This one keeps no GPU open between looks.

usage: free_gpus SCHEDULER
"""

import signal
import sys

from gpuclaim import config, schedulers
from gpuclaim.claims import log
from gpuclaim.monitor import launch, lifetime
from gpuclaim.monitor.intruders import IntrudingJobs
from gpuclaim.schedulers import intruders

# A job may start this long after its prolog has asked for the monitor.
_TIME_TO_START = 60.0
_LONGEST_LOOK = 180


class _FreeGpus:
    def __init__(self, scheduler: str) -> None:
        self._scheduler, self._jobs = scheduler, IntrudingJobs(scheduler)
        self._seen: set[tuple[str, int]] = set()

    def look(self) -> bool:
        """Reports each new intruder. Returns whether a job that asked for this may still run."""
        ages = [each.age for each in schedulers.liveness_for(self._scheduler).job_daemons()]
        if not ages or max(ages) < lifetime.seconds_since_wanted() - _TIME_TO_START:
            return False
        signal.alarm(_LONGEST_LOOK)  # If the driver hangs, the next prolog starts another.
        try:
            self._report_new()
        finally:
            signal.alarm(0)
        return True

    def _report_new(self) -> None:
        from gpuclaim.node.nvml.monitor import processes_of_node

        ledger, ignored = schedulers.job_ledger(), config.load_leniently()[0].ignore_processes
        # A claim may begin or end during the look.
        claims, listed, present = ledger.read(), processes_of_node(), set()
        claims += ledger.read()
        jobs, liveness = {claim.job for claim in claims}, schedulers.liveness_for(self._scheduler)
        for uuid in listed.keys() - {uuid for claim in claims for uuid in claim.uuids}:
            for each in intruders.among(listed[uuid], [], ignored, claims):
                if not each.job or not (each.job in jobs or liveness.was_given_no_gpu(each.job)):
                    continue
                present.add((uuid, each.pid))
                if (uuid, each.pid) not in self._seen:
                    log.write_line(f"intruder on {uuid}, which is free: {each.on(uuid).describe()}")
                    self._jobs.tell(each, uuid)
        self._seen = present


if __name__ == "__main__":
    lifetime.keep_looking(launch.FREE_GPUS, _FreeGpus(sys.argv[1]).look)
