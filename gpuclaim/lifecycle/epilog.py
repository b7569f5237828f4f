"""Ends a job: its cgroup, its claim, and what it left on its GPUs, which it also checks."""

import contextlib
import os
import sys
from collections.abc import Sequence

from gpuclaim import schedulers
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import DriverError
from gpuclaim.base.processes import Process, kill_and_describe
from gpuclaim.claims import log, shares, usage
from gpuclaim.claims.availability import describe_processes
from gpuclaim.claims.ledger import ClaimEnd, Ledger
from gpuclaim.claims.record import JobClaim, is_shared
from gpuclaim.config import Config
from gpuclaim.lifecycle import confining, health
from gpuclaim.node.gpus import Gpu, ignored_processes, with_uuids
from gpuclaim.node.probe import Probe
from gpuclaim.schedulers.adapter import Adapter

# A scheduler may start nothing on a node while an epilog runs there.
_PROBE_TIME = 5.0
_EXIT_TIME = 2.0
_CONTEXT_TIME = 10.0
_LABELS_TIME = 1.0


def run(
    adapter: Adapter, ledger: Ledger[JobClaim], probe: Probe, config: Config, deadline: Deadline
) -> None:
    """Runs the scheduler's epilog."""
    adapter.clean_up()
    own = filter(adapter.owns, ledger.read())
    claims = [adapter.labelled(claim, deadline.within(_LABELS_TIME)) for claim in own]
    endings = end_job(adapter.job, claims, ledger, probe, config, deadline, adapter)
    if adapter.output_reaches_owner:
        with contextlib.suppress(OSError):
            for claim, ending in zip(claims, endings, strict=True):
                _tell_owner(claim, ending, config)
    else:
        os.environ.update(adapter.client_variables())
        tell_of_faults(claims, endings)
    adapter.finish(deadline)


def end_job(
    job: JobClaim,
    claims: Sequence[JobClaim],
    ledger: Ledger[JobClaim],
    probe: Probe,
    config: Config,
    deadline: Deadline,
    adapter: Adapter | None = None,
) -> list[ClaimEnd]:
    """Ends the job's cgroup and its claims, and logs or kills the processes that it has left."""
    if (cgroup := confining.leave(job)) and os.path.isdir(cgroup.path):
        confining.finish(job, cgroup, config.kill_leftovers, deadline)
    elif config.kill_leftovers:
        for claim in claims:
            _kill_unconfined(claim, deadline.within(_EXIT_TIME))
    endings = [_end_claim(claim, ledger, probe, config, deadline, adapter) for claim in claims]
    if claims:
        ledger.drop_dead(deadline)
    confining.remove_abandoned(config.kill_leftovers)
    return endings


def _end_claim(
    claim: JobClaim,
    ledger: Ledger[JobClaim],
    probe: Probe,
    config: Config,
    deadline: Deadline,
    adapter: Adapter | None,
) -> ClaimEnd:
    """Checks the GPUs before it lets go of them, so that no job is given one that has broken."""
    ledger.stop_helpers(claim, deadline)
    try:
        node = probe.snapshot(deadline.within(min(_PROBE_TIME, deadline.left / 2)), claim.uuids)
    except DriverError as error:
        log.write(claim, f"could not look for leftover processes: {error}")
        return ledger.end(claim, deadline)
    seen, has_failed = ledger.ending_now(claim), adapter.has_failed() if adapter else None
    others = [other for other in ledger.live() if other.id != claim.id]
    _handle_leftovers(claim, others, node, config, deadline)
    time_to_check = deadline.within(min(_CONTEXT_TIME, deadline.left / 2))
    faults = health.check(claim, seen, has_failed, node, time_to_check)
    known = {fault.key for fault in seen.faults}
    for fault in (new := [fault for fault in faults if fault.key not in known]):
        log.write(claim, fault.for_log())
    ending = ledger.end(claim, deadline, faults=new)
    if adapter and faults:
        reason = ". ".join(f"GPU {fault.label}: {fault.cause}" for fault in faults)
        cards = [fault.uuid for fault in faults if fault.uuid.startswith("GPU-")]
        health.drain_node(adapter, adapter.drain_for_fault, reason, deadline, cards)
    return ending


def tell_of_faults(claims: Sequence[JobClaim], endings: Sequence[ClaimEnd]) -> None:
    """Tells the owner what the monitor could not, where the job does not get a hook's output."""
    for claim, ending in zip(claims, endings, strict=True):
        if untold := _untold_faults(claim, ending):
            from gpuclaim.monitor.owner import Owner

            owner = Owner(claim, claim.details.output)
            for message in untold:
                owner.tell(message)
            with contextlib.suppress(KeyError):  # Its user may have no name just now.
                owner.deliver()


def _untold_faults(claim: JobClaim, ending: ClaimEnd) -> list[str]:
    return [f.for_owner(is_shared(claim, f.uuid)) for f in ending.faults if not f.was_told]


def _kill_unconfined(claim: JobClaim, deadline: Deadline) -> None:
    """Kills what a job without a cgroup of ours has left, and what that starts meanwhile."""
    while deadline.left and (left := schedulers.liveness_for(claim.scheduler).leftovers(claim)):
        if killed := kill_and_describe([process.id for process in left], deadline):
            log.write(claim, f"killed what it left: {', '.join(killed.values())}")


def _tell_owner(claim: JobClaim, ending: ClaimEnd, config: Config) -> None:
    job = f"job {claim.name}"
    for message in _untold_faults(claim, ending):
        print(f"gpuclaim: {message}", file=sys.stderr)
    for overrun in shares.overruns(claim, ending.usage):
        print(f"gpuclaim: {job} used up to {overrun}", file=sys.stderr)
    if others := dict.fromkeys(each.describe() for each in ending.intruders):
        print(f"gpuclaim: {job} was disturbed by {', '.join(others)}", file=sys.stderr)
    if config.print_summary:
        held = ending.time - (claim.created or ending.time)
        print(usage.summary(job, ending.usage.values(), held), flush=True)


def _handle_leftovers(
    claim: JobClaim, others: list[JobClaim], node: Sequence[Gpu], config: Config, deadline: Deadline
) -> None:
    """Logs what is left on the claim's GPUs. If the site wishes, kills what is the job's."""
    liveness = schedulers.liveness_for(claim.scheduler)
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
