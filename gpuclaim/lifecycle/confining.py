"""The life of a job's cgroup: made by the prolog, and removed by the epilog or whoever is next."""

import contextlib
from collections.abc import Sequence

from gpuclaim import schedulers
from gpuclaim.base import processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import ConfinementError
from gpuclaim.base.processes import Process
from gpuclaim.claims import confined_jobs, log
from gpuclaim.claims.availability import describe_processes
from gpuclaim.claims.record import JobClaim
from gpuclaim.confinement import cgroups
from gpuclaim.confinement.cgroups import Cgroup
from gpuclaim.node.gpus import Gpu

# For tasks that are ending together with their job, and for processes that have been killed.
_EXIT_TIME, _PAUSE = 2.0, 0.005
_UNDO_TIME = 0.2


def plan(job: JobClaim, near: Process | None = None) -> JobClaim:
    """Returns the job, with a cgroup that is to be made below its owner's, or `near`'s."""
    parent = cgroups.of(near or Process.find(job.owner.pid) or processes.current())
    return job._replace(details=job.details._replace(cgroup=parent.child_for(job.id).path))


def apply(job: JobClaim, gpus: Sequence[Gpu]) -> list[str]:
    """Confines the job's owner to the GPUs, and returns the files that it is denied."""
    from gpuclaim.confinement import devices

    confined_jobs.add(job)
    return devices.confine(Cgroup(job.details.cgroup or ""), gpus, job.owner.pid)


def try_out(near: Process, node: Sequence[Gpu]) -> int:
    """Tries confinement below the cgroup of `near`: once with no GPU, and once with all.

    Returns the version of cgroups, or raises ConfinementError.
    """
    from gpuclaim.confinement import devices

    trial = plan(JobClaim("trial", "0", processes.current().id), near)
    cgroup = Cgroup(trial.details.cgroup or "")
    for gpus in ([], [gpu for gpu in node if not gpu.fault]):
        confined_jobs.add(trial)
        try:
            devices.confine(cgroup, gpus, None)
            version = cgroup.version
        finally:
            _remove(trial, cgroup)
    return version


def leave(job: JobClaim) -> Cgroup | None:
    """Moves the job's owner and its hooks out of the job's cgroup. Returns that, if it has one."""
    owner = Process.find(job.owner.pid)
    if owner and cgroups.claim_id_of(owner) == job.id:
        try:
            cgroup = cgroups.of(owner)
        except ConfinementError:
            return None
    elif path := (confined_jobs.find(job.id) or job).details.cgroup:
        cgroup = Cgroup(path)
    else:
        return None
    # What the job has left behind has lost its parent, and so stays confined.
    ours = {job.owner, processes.current().id}
    for member in cgroup.members():
        if not ours.isdisjoint(process.id for process in (member, *member.ancestors())):
            with contextlib.suppress(OSError):
                cgroup.parent.add(member.id.pid)
    return cgroup


def finish(job: JobClaim, cgroup: Cgroup, kill: bool, deadline: Deadline) -> None:
    """Removes the cgroup of a job that is over. Processes that are left keep it, unless killed."""
    liveness, timeout = schedulers.liveness_for(job.scheduler), deadline.within(_EXIT_TIME)
    while not _remove(job, cgroup):
        members = cgroup.members()
        left = [process for process in members if not liveness.is_supervised(process)]
        if left and kill:
            log.write(job, f"killed in its cgroup: {describe_processes([p.id.pid for p in left])}")
            processes.kill_all([process.id for process in left], timeout)
        elif left and left == members:  # Nothing will end these, so waiting would not help.
            break
        if not timeout.pause(_PAUSE):
            break
    if pids := cgroup.pids():
        log.write(job, f"left in its cgroup: {describe_processes(pids)}")


def undo(job: JobClaim) -> None:
    """Removes the cgroup of a job that has not started, if it has one."""
    if cgroup := leave(job):
        finish(job, cgroup, kill=False, deadline=Deadline(_UNDO_TIME))


def remove_abandoned() -> None:
    """Removes the empty cgroups of jobs that had no epilog, or that had left a process behind."""
    for job in confined_jobs.without_owner():
        if not job.details.cgroup or job.predates_boot():
            confined_jobs.remove(job)
        elif not schedulers.liveness_for(job.scheduler).find_daemon(job):
            _remove(job, Cgroup(job.details.cgroup))


def _remove(job: JobClaim, cgroup: Cgroup) -> bool:
    if is_gone := cgroup.remove():
        confined_jobs.remove(job)
    return is_gone
