"""Takes GPUs from the jobs of subordinate queues, for a job in a queue above them.

Grid Engine suspends such jobs, but a suspended job keeps its GPUs. So the prolog displaces those
whose GPUs it needs, and leaves the others as they are.
"""

import contextlib
import glob
import os
import signal
from collections.abc import Collection, Mapping

from gpuclaim.base import files
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import GpuClaimError
from gpuclaim.base.processes import Process
from gpuclaim.claims import log
from gpuclaim.claims.availability import BUSY
from gpuclaim.claims.choice import Choice, fewest_to_free
from gpuclaim.claims.record import JobClaim
from gpuclaim.schedulers.liveness import daemons
from gpuclaim.schedulers.sge.host_resources import SITE
from gpuclaim.schedulers.sge.job_files import DISPLACED, RERUNS, STAYS
from gpuclaim.schedulers.sge.qmaster import RemoteJob
from gpuclaim.schedulers.sge.spool import Spool

# execd has a job rescheduled, however it has ended, if this is in its spool folder.
_REQUEUE = "noresources"
# execd sends this to a shepherd that is to kill its job.
_KILL_JOB = signal.SIGTSTP
# A shepherd kills a qrsh_starter that lingers only after 10 s.
_TASKS_TIME, _SITES_TIME = 15.0, 5.0


class Displacer:
    """Makes room for one job."""

    def __init__(
        self, job: JobClaim, host: str, below: Collection[str], environment: Mapping[str, str]
    ) -> None:
        self._job, self._below, self._environment = job, below, environment
        self._cause = f"job {job.name} in {queues_of(job)[0]}@{host}"
        self._displaced: dict[str, JobClaim] = {}
        self._out_of_reach: set[str] = set()

    def make_room(self, shortage: Choice, deadline: Deadline) -> bool:
        """Displaces the fewest jobs that will do. Returns whether enough GPUs are on their way."""
        # The driver may still show the work of a job that has only just gone.
        vacated = {uuid for claim in self._displaced.values() for uuid in claim.uuids}
        settling = sum(s.state == BUSY and s.gpu.uuid in vacated for s in shortage.statuses)
        lacking = shortage.need.gpu_count - shortage.blockers.count(None) - settling
        frees: dict[str, int] = {}
        claims: dict[str, JobClaim] = {}
        for claim in (claim for status in shortage.taken for claim in status.claims):
            if isinstance(claim, JobClaim) and self._may_displace(claim):
                claims[claim.id] = claim
                frees[claim.id] = frees.get(claim.id, 0) + 1
        for claim in filter(self._is_leaving, claims.values()):
            self._displaced[claim.id] = claim
            lacking -= frees.pop(claim.id)
            if not claim.details.job_folder and _state(claim) not in ("Z", ""):
                # Of two signals that come together, as with execd's, a shepherd may lose one.
                claim.owner.kill(_KILL_JOB)
        # Of equals, a suspended job goes first, and then the one that loses the least work.
        order = sorted(frees, key=lambda each: _loss(claims[each]))
        chosen = fewest_to_free({each: frees[each] for each in order}, lacking)
        for each in chosen or ():
            self._displace(claims[each], deadline)
        return chosen is not None

    def _may_displace(self, claim: JobClaim) -> bool:
        is_reachable = claim.id not in self._out_of_reach
        return claim.details.gives_way and queues_of(claim)[0] in self._below and is_reachable

    def _is_leaving(self, claim: JobClaim) -> bool:
        return claim.id in self._displaced or os.path.exists(f"{_folder(claim)}/{DISPLACED}")

    def _displace(self, claim: JobClaim, deadline: Deadline) -> None:
        try:
            if claim.details.job_folder:
                # Only its master host can end it. The pid makes each request a new one.
                request = f"{self._cause} {os.getpid()}".replace(" ", ":")
                remote = RemoteJob(claim.job, deadline, self._environment)
                remote.set_context(request_key(claim.job), request)
            else:
                displace(claim, self._cause, deadline, self._environment)
            self._displaced[claim.id] = claim
        except (GpuClaimError, OSError) as error:
            self._out_of_reach.add(claim.id)
            log.write(self._job, f"cannot displace {claim.describe()}: {error}")


class SitesDisplacer:
    """Waits for the site's own set-up to requeue the jobs of subordinate queues."""

    def __init__(self, below: Collection[str]) -> None:
        self._below = below
        self._patience: Deadline | None = None

    def make_room(self, shortage: Choice, deadline: Deadline) -> bool:
        """Marks those that stay. The job would otherwise be sent again and again, in vain."""
        self._patience = self._patience or Deadline(_SITES_TIME)
        claims = (claim for status in shortage.taken for claim in status.claims)
        lower = [c for c in claims if isinstance(c, JobClaim) and queues_of(c)[0] in self._below]
        for claim in () if self._patience.left else lower:
            with contextlib.suppress(OSError):
                files.replace(f"{_folder(claim)}/{STAYS}", "")
        return bool(lower and self._patience.left)


def can_be_displaced(claim: JobClaim, requeuer: str) -> bool:
    if requeuer == SITE:
        return not os.path.exists(f"{_folder(claim)}/{STAYS}")
    return claim.details.gives_way


def queues_of(claim: JobClaim) -> list[str]:
    """Returns the job's queues on this host. A claim may not say, but its shepherd does."""
    if claim.details.queues:
        return claim.details.queues.split(",")
    with contextlib.suppress(GpuClaimError, OSError):
        if claim.owner.alive() and (shepherd := Process.find(claim.owner.pid)):
            return [Spool(shepherd, shepherd).own_queue.queue]
    return [""]


def request_key(job: str) -> str:
    """Returns the name in a job's context under which its other hosts ask for its GPUs."""
    return f"gpuclaim_displace.{job.partition('.')[2]}"


def cause_in(request: str) -> str:
    return " ".join(request[:300].split(":")[:-1])


def displace(
    claim: JobClaim, cause: str, deadline: Deadline, environment: Mapping[str, str] | None = None
) -> None:
    """On a job's master host: kills it, and has it requeued unless it must not run twice."""
    if not (shepherd := Process.find(claim.owner.pid)) or shepherd.id != claim.owner:
        raise OSError("it has lost its shepherd")
    spool = Spool(shepherd, shepherd)
    reruns = os.path.exists(f"{spool.folder}/{RERUNS}")
    if reruns and len(spool.granted) > 1:
        RemoteJob(claim.job, deadline, environment).allow_return_to_hosts()
    fate = "It goes back to the queue" if reruns else "It cannot be run again, so it was ended"
    message = f"job {claim.name} was displaced, since {cause} needs its GPUs. {fate}."
    marks = {DISPLACED: message, **({_REQUEUE: ""} if reruns else {})}
    for name, text in marks.items():
        files.replace(f"{spool.folder}/{name}", text)
    if _state(claim) in ("Z", ""):  # It has just ended by itself, and must not run again.
        for name in marks:
            files.remove(f"{spool.folder}/{name}")
        return
    claim.owner.kill(_KILL_JOB)
    log.write(claim, f"displaced by {cause}, and {'requeued' if reruns else 'ended'}")


def end_tasks(job_folder: str, deadline: Deadline) -> None:
    """For a displaced job's epilog: ends its tasks on this host, and waits until execd knows that.

    If the job ended first, execd would never take it again, and it would stay in state Rt.
    """
    deadline = deadline.within(_TASKS_TIME)
    while glob.glob(f"{glob.escape(job_folder)}/*/config") and deadline.left:
        for shepherd in daemons("sge_shepherd"):
            with contextlib.suppress(OSError):
                if os.path.dirname(os.readlink(f"/proc/{shepherd.id.pid}/cwd")) == job_folder:
                    shepherd.id.kill(_KILL_JOB)
                    # The shepherd waits for its qrsh_starter, which is stopped with the queue.
                    for starter in shepherd.children():
                        starter.id.kill(signal.SIGCONT)
        deadline.pause(0.1)


def _loss(claim: JobClaim) -> tuple[bool, float]:
    return _state(claim) != "T", -(claim.created or 0)


def _folder(claim: JobClaim) -> str:
    return claim.details.job_folder or f"/proc/{claim.owner.pid}/cwd"


def _state(claim: JobClaim) -> str | None:
    """Returns the state of the job's first process: None before its start, and "" after its end."""
    with contextlib.suppress(OSError, ValueError):
        first = Process.find(int(files.read_text(f"{_folder(claim)}/job_pid")))
        return first.state if first and first.parent == claim.owner.pid else ""
    return None
