"""Waits for a job to end, and stands in for an epilog that never ran, or was killed.

If this process is lost, the claim is still dropped by whoever next finds it dead.
"""

import os
import sys
from collections.abc import Mapping

from gpuclaim import config, schedulers
from gpuclaim.base import children
from gpuclaim.base.deadline import Deadline
from gpuclaim.claims import confined_jobs
from gpuclaim.claims.record import JobClaim
from gpuclaim.confinement.cgroups import Cgroup
from gpuclaim.lifecycle import epilog
from gpuclaim.node.probe import Probe
from gpuclaim.schedulers.job_end import wait_for_job


def start(claim: JobClaim, is_only_epilog: bool, variables: Mapping[str, str]) -> None:
    command = children.module_command(__name__, claim.id, "only" if is_only_epilog else "fallback")
    pid = children.spawn(command, {**os.environ, **variables}, (None, None, None))
    if claim.details.cgroup:
        # This keeps the cgroup in use between tasks. systemd may remove one that is empty.
        Cgroup(claim.details.cgroup).add(pid)


def main(claim_id: str, is_only_epilog: bool) -> None:
    children.close_other_descriptors()
    ledger = schedulers.job_ledger()
    claim = ledger.find(claim_id)
    if not (job := claim or confined_jobs.find(claim_id)):
        return
    wait_for_job(ledger, job)
    settings, _ = config.load_leniently()
    # The sensor or a prolog may have ended the claim, but only an epilog looks for leftovers.
    is_due = is_only_epilog or ledger.find(claim_id)
    claims = [claim] if claim and is_due else []
    with Probe() as probe:
        endings = epilog.end_job(job, claims, ledger, probe, settings, Deadline(settings.deadline))
    epilog.tell_of_faults(claims, endings)


if __name__ == "__main__":
    main(sys.argv[1], is_only_epilog=sys.argv[2] == "only")
