"""Keeps users' processes that no job has started away from other people's GPUs.

hooks/gpuclaim-login runs this as root:

    logins ssh PID USER     for an sshd that is about to start the user's shell
    logins systemd PID      for a process in the service of a user's own systemd
"""

import contextlib
import os
import pwd
import re
import sys
from collections.abc import Iterator, Sequence

from gpuclaim import config, schedulers
from gpuclaim.base import processes
from gpuclaim.base.errors import ConfinementError, DriverError, GpuClaimError
from gpuclaim.base.processes import Process
from gpuclaim.claims import confined_jobs, log, whole_node
from gpuclaim.claims.record import JobClaim
from gpuclaim.config import Config
from gpuclaim.confinement import cgroup_v2, cgroups, devices, systemd
from gpuclaim.confinement.cgroups import LOGIN, Cgroup
from gpuclaim.lifecycle import confining
from gpuclaim.node.gpus import Gpu
from gpuclaim.node.names import is_named
from gpuclaim.node.probe import take_snapshot
from gpuclaim.schedulers.liveness import is_daemon

_USERS_SERVICE = re.compile(r"/user@[1-9][0-9]*\.service(?=/|$)", re.MULTILINE)
# A load sensor keeps the snapshot younger than this. Without one, a login does.
_OLDEST_SNAPSHOT, _DRIVER_TIME = 60, 2.0
_DONE = 90


def adopt(sshd: Process, user: str, settings: Config) -> None:
    """Puts a login into its user's newest GPU job, or keeps it to the GPUs that no job gets."""
    if shepherd := next((p for p in sshd.ancestors() if is_daemon(p, "sge_shepherd")), None):
        # This is qlogin or qrsh, and pam_systemd may just have moved it out of its job.
        if cgroups.claim_id_of(shepherd):
            cgroups.of(shepherd).add(sshd.id.pid)
        return
    kept = _kept_from_jobs(_look_at_node(), settings)
    own = [job for job in schedulers.job_ledger().live() if job.user == user]
    running = [job for job in own if schedulers.liveness_for(job.scheduler).find_daemon(job)]
    for job in sorted(running, key=lambda job: job.created or 0, reverse=True):
        with contextlib.suppress(OSError):  # The job runs unconfined, or has just ended.
            if job.details.cgroup:
                Cgroup(job.details.cgroup).add(sshd.id.pid)
                log.write(job, f"joined by the ssh login of pid {sshd.id.pid}")
                return
    _put_in_own_cgroup([sshd], kept)


def restrict_users_systemd(member: Process, settings: Config) -> None:
    """Keeps the user's systemd, and all that it starts, to the GPUs that no job gets."""
    cgroup, gpus = cgroups.of(member), _kept_from_jobs(_look_at_node(), settings)
    if service := _service_around(cgroup):
        # It manages the cgroups below its service, so it has to stay where it is.
        devices.restrict(service, gpus, spares_root=True)
    elif _is_users_systemd(member) and not cgroups.claim_id_of(member):
        # systemd keeps its units in another hierarchy than the one that denies devices.
        family = processes.among(each.pid for each in processes.with_descendants([member.id]))
        _put_in_own_cgroup(list(family), gpus)


def users_systemds() -> Iterator[Process]:
    """Yields the systemd of each user but root."""
    found = processes.mentioning("comm", "systemd\n") if systemd.runs() else ()
    return (process for process in found if process.parent == 1 and _is_users_systemd(process))


def _is_users_systemd(process: Process) -> bool:
    return process.name == "systemd" and bool(_USERS_SERVICE.search(process.read("cgroup")))


def release_all() -> None:
    """Gives every login that is in no job, and every user's systemd, all the GPUs again."""
    for login in confined_jobs.of_kind(LOGIN):
        if Cgroup(login.details.cgroup or "").dissolve():
            confined_jobs.remove(login)
    for manager in users_systemds():
        with contextlib.suppress(ConfinementError, OSError):
            if service := _service_around(cgroups.of(manager)):
                cgroup_v2.allow_again(service.path)


def _service_around(cgroup: Cgroup) -> Cgroup | None:
    found = _USERS_SERVICE.search(cgroup.path) if cgroup.version == 2 else None
    return Cgroup(cgroup.path[: found.end()]) if found else None


def _put_in_own_cgroup(members: Sequence[Process], gpus: Sequence[Gpu]) -> None:
    confining.remove_abandoned(kill=False)
    home = cgroups.of(members[0])
    # On cgroup v1, systemd empties the cgroups below its units.
    parent = home.top if home.version == 1 and systemd.runs() else home
    login = confining.below(parent, JobClaim(LOGIN, "0", members[0].id))
    confined_jobs.add(login)
    devices.restrict(cgroup := Cgroup(login.details.cgroup or ""), gpus, spares_root=True)
    for process in members:
        with contextlib.suppress(ProcessLookupError):
            cgroup.add(process.id.pid)


def _kept_from_jobs(node: Sequence[Gpu], settings: Config) -> list[Gpu]:
    """Returns the excluded GPUs. Of one that is split, only the instances can be used."""
    usable = (gpu for gpu in node if gpu.minor is not None and not gpu.mig)
    return [gpu for gpu in usable if is_named(gpu, settings.exclude)]


def _look_at_node() -> Sequence[Gpu]:
    """Returns a recent snapshot, an old one if the driver is slow, or at worst no GPU."""
    last = whole_node.read()
    if not last or last.age > _OLDEST_SNAPSHOT:
        with contextlib.suppress(DriverError):
            node = take_snapshot(_DRIVER_TIME)
            if all(gpu.uuid for gpu in node):
                whole_node.store(node)
                return node
    return last.gpus if last else ()


def main(kind: str, pid: str, user: str = "") -> int:
    """Returns the status for the hook script, which has a last resort if this fails."""
    settings, _ = config.load_leniently()
    if not settings.confines_logins or not (process := Process.find(int(pid))):
        return _DONE
    try:
        if kind == "systemd":
            restrict_users_systemd(process, settings)
        elif (entry := pwd.getpwnam(user)).pw_uid:
            adopt(process, entry.pw_name, settings)
            # It may have started while this hook could not run, or before `exclude` changed.
            for manager in (each for each in users_systemds() if each.uid == entry.pw_uid):
                with contextlib.suppress(GpuClaimError, OSError):
                    restrict_users_systemd(manager, settings)
    except (GpuClaimError, OSError, KeyError) as error:
        log.write_line(f"{kind} pid={pid} user={user or '?'} was not confined: {error}")
        return 1
    return _DONE


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))
