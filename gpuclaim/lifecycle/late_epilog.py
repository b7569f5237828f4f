"""Stands in for the epilog on a host where the scheduler runs none. It waits for the job to end.

The holder cannot do this, since it runs as the job's user. If this process is lost, the claim is
still dropped by whoever next finds it dead.
"""

import os
import sys

from gpuclaim import schedulers
from gpuclaim.base import children
from gpuclaim.base.deadline import Deadline
from gpuclaim.claims.record import JobClaim
from gpuclaim.holders.watch import wait_for_job
from gpuclaim.lifecycle import epilog, hook
from gpuclaim.node.probe import Probe


def start(claim: JobClaim) -> None:
    children.spawn(children.module_command(__name__, claim.id), os.environ, (None, None, None))


def main(claim_id: str) -> None:
    children.close_other_descriptors()
    ledger = schedulers.job_ledger()
    for claim in (claim for claim in ledger.read() if claim.id == claim_id):
        wait_for_job(ledger, claim)
        settings, _ = hook.load_settings()
        deadline = Deadline(settings.deadline)
        ledger.end(claim, deadline)
        with Probe() as probe:
            epilog.look_for_leftovers(claim, ledger, probe, settings, deadline)


if __name__ == "__main__":
    main(sys.argv[1])
