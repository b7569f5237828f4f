"""Ends a job: its cgroup, its claim, and what it left on its GPUs."""

import contextlib
import os
import sys
from collections.abc import Sequence

from gpuclaim import schedulers
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import DriverError
from gpuclaim.base.processes import Process, kill_all, kill_and_describe
from gpuclaim.claims import log, shares, usage
from gpuclaim.claims.availability import describe_processes
from gpuclaim.claims.ledger import ClaimEnd, Ledger
from gpuclaim.claims.record import JobClaim
from gpuclaim.config import Config
from gpuclaim.lifecycle import confining
from gpuclaim.node.gpus import ignored_processes, with_uuids
from gpuclaim.node.probe import Probe
from gpuclaim.schedulers.adapter import Adapter

# A scheduler may start nothing on a node while an epilog runs there.
_PROBE_TIME = 5.0
_EXIT_TIME = 2.0


def run(
    adapter: Adapter, ledger: Ledger[JobClaim], probe: Probe, config: Config, deadline: Deadline
) -> None:
    """Runs the scheduler's epilog."""
    adapter.clean_up()
    claims = list(filter(adapter.owns, ledger.read()))
    endings = end_job(adapter.job, claims, ledger, probe, config, deadline)
    if adapter.output_reaches_owner:
        with contextlib.suppress(OSError):
            for claim, ending in zip(claims, endings, strict=True):
                _tell_owner(claim, ending, config)


def end_job(
    job: JobClaim,
    claims: Sequence[JobClaim],
    ledger: Ledger[JobClaim],
    probe: Probe,
    config: Config,
    deadline: Deadline,
) -> list[ClaimEnd]:
    """Ends the job's cgroup and its claims, and logs or kills the processes that it has left."""
    if (cgroup := confining.leave(job)) and os.path.isdir(cgroup.path):
        confining.finish(job, cgroup, config.kill_leftovers, deadline)
    elif config.kill_leftovers:
        for claim in claims:
            _kill_unconfined(claim, deadline.within(_EXIT_TIME))
    endings = [ledger.end(claim, deadline) for claim in claims]
    for claim in claims:
        try:
            _handle_leftovers(claim, ledger.drop_dead(deadline), probe, config, deadline)
        except DriverError as error:
            log.write(claim, f"could not look for leftover processes: {error}")
    confining.remove_abandoned(config.kill_leftovers)
    return endings


def _kill_unconfined(claim: JobClaim, deadline: Deadline) -> None:
    """Kills what a job without a cgroup of ours has left, and what that starts meanwhile."""
    while deadline.left and (left := schedulers.liveness_for(claim.scheduler).leftovers(claim)):
        log.write(claim, f"killed what it left: {describe_processes([p.id.pid for p in left])}")
        kill_all([process.id for process in left], deadline)


def _tell_owner(claim: JobClaim, ending: ClaimEnd, config: Config) -> None:
    job = f"job {claim.name}"
    for overrun in shares.overruns(claim, ending.usage):
        print(f"gpuclaim: {job} used up to {overrun}", file=sys.stderr)
    if others := dict.fromkeys(each.describe() for each in ending.intruders):
        print(f"gpuclaim: {job} was disturbed by {', '.join(others)}", file=sys.stderr)
    if config.print_summary:
        held = ending.time - (claim.created or ending.time)
        print(usage.summary(job, ending.usage.values(), held), flush=True)


def _handle_leftovers(
    claim: JobClaim, others: list[JobClaim], probe: Probe, config: Config, deadline: Deadline
) -> None:
    """Logs what is left on the claim's GPUs. If the site wishes, kills what is the job's."""
    liveness = schedulers.liveness_for(claim.scheduler)
    node = probe.snapshot(deadline.within(min(_PROBE_TIME, deadline.left / 2)), only=claim.uuids)
    claimed = {uuid for other in others for uuid in other.uuids}
    for gpu in with_uuids(node, claim.uuids):
        listed = gpu.processes or ()
        # NVML's pids may be another namespace's, so being listed proves nothing.
        found = filter(None, (Process.find(process.pid) for process in listed))
        own = [process.id for process in found if liveness.may_kill(claim, process)]
        pids = [process.pid for process in own]
        if gpu.uuid not in claimed:
            harmless = ignored_processes(listed, config.ignore_processes)
            pids += [p.pid for p in listed if p not in harmless and p.pid not in pids]
        if config.kill_leftovers:
            killed = kill_and_describe(own, deadline.within(min(_EXIT_TIME, deadline.left / 2)))
            pids = [pid for pid in pids if pid not in killed]
            if killed:
                log.write(claim, f"killed on {gpu.uuid}: {', '.join(killed.values())}")
        if pids:
            log.write(claim, f"left on {gpu.uuid}: {describe_processes(pids)}")
