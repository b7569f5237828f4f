"""The life of a job's cgroup: made by the prolog, and removed by the epilog or whoever is next."""

import contextlib
import os
from collections.abc import Sequence

from gpuclaim import schedulers
from gpuclaim.base import files, processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import ConfinementError
from gpuclaim.base.paths import PERSISTENT_FOLDER
from gpuclaim.base.processes import Process
from gpuclaim.claims import confined_jobs, log
from gpuclaim.claims.availability import describe_processes
from gpuclaim.claims.record import JobClaim
from gpuclaim.confinement import cgroups, systemd
from gpuclaim.confinement.cgroups import Cgroup
from gpuclaim.node.gpus import Gpu

# For tasks that are ending together with their job, and for processes that have been killed.
_EXIT_TIME, _PAUSE = 2.0, 0.005
_UNDO_TIME = 0.2
_MOST_NAMED = 10
# The hook scripts cannot load a BPF program. So a cgroup without GPUs is kept ready for them.
_NO_GPU_LINK = f"{PERSISTENT_FOLDER}/no-gpu.{os.uname().nodename}"


def plan(job: JobClaim, near: Process | None = None) -> JobClaim:
    """Returns the job, with a cgroup that is to be made below its owner's, or `near`'s."""
    if not near:
        cgroups.leave_login(near := _owner_of(job))  # An admin may have started execd with sudo.
    return below(cgroups.of(near), job)


def below(parent: Cgroup, job: JobClaim) -> JobClaim:
    return job._replace(details=job.details._replace(cgroup=parent.child_for(job.id).path))


def may_be_undone(job: JobClaim) -> bool:
    """Whether systemd may move the job out of the cgroup that is planned for it."""
    return systemd.may_undo(Cgroup(job.details.cgroup or "").parent, _owner_of(job))


def _owner_of(job: JobClaim) -> Process:
    return Process.find(job.owner.pid) or processes.current()


def apply(job: JobClaim, gpus: Sequence[Gpu]) -> list[str]:
    """Confines the job's owner to the GPUs, and returns the files that it is denied."""
    from gpuclaim.confinement import devices

    confined_jobs.add(job)
    denied = devices.confine(cgroup := Cgroup(job.details.cgroup or ""), gpus, job.owner.pid)
    if not os.path.isdir(_NO_GPU_LINK):
        with contextlib.suppress(OSError):  # The job itself is confined.
            devices.restrict(spare := cgroup.parent.child_for(cgroups.NO_GPU), [], spares_root=True)
            files.remove(_NO_GPU_LINK)
            os.symlink(spare.path, _NO_GPU_LINK)
    return denied


def remove_no_gpu_cgroup() -> None:
    """Removes the cgroup that `apply` keeps ready for the hook scripts, and frees its members."""
    with contextlib.suppress(OSError):
        spare = Cgroup(os.readlink(_NO_GPU_LINK))
        files.remove(_NO_GPU_LINK)
        spare.dissolve()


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
            _clear(job, cgroup, left, timeout)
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


def remove_abandoned(kill: bool) -> None:
    """Removes the cgroups of jobs that had no epilog, or that have left a process behind.

    Such processes keep their cgroup, unless they are to be killed. A login's never are.
    """
    for job in confined_jobs.without_owner():
        if not job.details.cgroup or job.predates_boot():
            confined_jobs.remove(job)
        elif not (liveness := schedulers.liveness_for(job.scheduler)).find_daemon(job):
            cgroup = Cgroup(job.details.cgroup)
            if kill and job.scheduler in schedulers.NAMES:
                left = [each for each in cgroup.members() if not liveness.is_supervised(each)]
                _clear(job, cgroup, left, Deadline(_UNDO_TIME))
            _remove(job, cgroup)


def _clear(job: JobClaim, cgroup: Cgroup, left: Sequence[Process], deadline: Deadline) -> None:
    """Kills what a job has left. Root's processes are moved out instead, unless the job is root's.

    Those are a login's sshd, what an admin has started there with sudo, or a late epilog.
    """
    doomed = []
    for process in left:
        if process.uid == 0 and job.user != "root":
            with contextlib.suppress(OSError):
                # An sshd may have yet to start its user's session, which must then open no GPU.
                is_login = process.name.startswith("sshd")
                (Cgroup(_NO_GPU_LINK) if is_login else cgroup.parent).add(process.id.pid)
        else:
            doomed.append(process.id)
    if killed := list(processes.kill_and_describe(doomed, deadline).values()):
        more = " and more" if killed[_MOST_NAMED:] else ""
        log.write(job, f"killed in its cgroup: {', '.join(killed[:_MOST_NAMED])}{more}")


def _remove(job: JobClaim, cgroup: Cgroup) -> bool:
    if is_gone := cgroup.remove():
        confined_jobs.remove(job)
    return is_gone
