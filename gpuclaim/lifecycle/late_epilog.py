"""Waits for a job to end, and stands in for an epilog that never ran, or was killed.

The holder cannot do this, since it runs as the job's user. If this process is lost, the claim is
still dropped by whoever next finds it dead.
"""

import contextlib
import os
import sys

from gpuclaim import schedulers
from gpuclaim.base import children
from gpuclaim.base.deadline import Deadline
from gpuclaim.claims import confined_jobs
from gpuclaim.claims.confined_jobs import CGROUP
from gpuclaim.claims.record import JobClaim
from gpuclaim.confinement.cgroups import Cgroup
from gpuclaim.holders.watch import wait_for_job
from gpuclaim.lifecycle import confining, epilog, hook
from gpuclaim.node.probe import Probe


def start(claim: JobClaim, is_only_epilog: bool) -> None:
    command = children.module_command(__name__, claim.id, "only" if is_only_epilog else "spare")
    pid = children.spawn(command, os.environ, (None, None, None))
    if CGROUP in claim.marks:
        # This keeps the cgroup in use between tasks. systemd may remove one that is empty.
        Cgroup(claim.marks[CGROUP]).add(pid)


def main(claim_id: str, is_only_epilog: bool) -> None:
    children.close_other_descriptors()
    ledger = schedulers.job_ledger()
    claim = next((claim for claim in ledger.read() if claim.id == claim_id), None)
    if not (job := claim or confined_jobs.find(claim_id)):
        return
    wait_for_job(ledger, job)
    settings, _ = hook.load_settings()
    deadline = Deadline(settings.deadline)
    if CGROUP in job.marks:
        cgroup = Cgroup(job.marks[CGROUP])
        with contextlib.suppress(OSError):
            cgroup.parent.add(os.getpid())
        confining.finish(job, cgroup, settings.kill_leftovers, deadline)
    # The sensor or a prolog may have ended the claim, but only an epilog looks for leftovers.
    if claim and (is_only_epilog or any(each.id == claim_id for each in ledger.read())):
        ledger.end(claim, deadline)
        with Probe() as probe:
            epilog.look_for_leftovers(claim, ledger, probe, settings, deadline)


if __name__ == "__main__":
    main(sys.argv[1], is_only_epilog=sys.argv[2] == "only")
