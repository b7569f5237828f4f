"""Looks out for others' processes on a claim's GPUs, and tells both sides."""

import contextlib
import os
import time
from collections.abc import Collection, Mapping

from gpuclaim import schedulers
from gpuclaim.base import processes
from gpuclaim.base.errors import StateError
from gpuclaim.base.processes import Process, ProcessId
from gpuclaim.claims import log
from gpuclaim.claims.record import AnyClaim, JobClaim, UserClaim
from gpuclaim.claims.usage import MOST_INTRUDERS, IntruderRecord
from gpuclaim.claims.user_ledger import UserLedger
from gpuclaim.monitor.owner import Owner
from gpuclaim.node.nvml.monitor import WatchedGpu
from gpuclaim.schedulers import intruders
from gpuclaim.schedulers.intruders import Intruder


class IntrudingJobs:
    """Tells a job that it is on a GPU which it was not given, once for each GPU."""

    def __init__(self, scheduler: str) -> None:
        self._scheduler = scheduler
        self._told: set[tuple[ProcessId, str]] = set()

    def tell(self, intruder: Intruder, uuid: str) -> None:
        if not intruder.job or not (process := Process.find(intruder.pid)):
            return
        # A job may have processes of root's, as under sudo. It is never told with root's rights.
        family = (each for each in (process, *process.ancestors()) if each.uid)
        if not (own := [each for each in family if schedulers.job_of(each) == intruder.job]):
            return
        first = own[-1]
        if (first.id, uuid) in self._told:
            return
        self._told = {each for each in self._told if each[0].alive()} | {(first.id, uuid)}
        with contextlib.suppress(KeyError):  # Its user may have no name.
            job = JobClaim(
                self._scheduler, intruder.job, first.id, user=processes.owner_name(first)
            )
            owner = Owner(job, None, first)
            owner.tell(
                f"pid {intruder.pid} of this job is using {uuid} on {os.uname().nodename}, "
                "which the job was not given. Ask for the GPUs that it needs, and leave "
                "CUDA_VISIBLE_DEVICES as it is."
            )
            owner.deliver()


class IntruderWatch:
    """Reports each intruder on a claim's GPUs, and remembers them, up to a limit."""

    def __init__(self, claim: AnyClaim, gpus: Mapping[str, WatchedGpu], owner: Owner) -> None:
        self._claim, self._gpus, self._owner = claim, gpus, owner
        self._jobs = IntrudingJobs(claim.scheduler) if isinstance(claim, JobClaim) else None
        self._first_sight: dict[tuple[str, int], float] = {}
        self.seen: dict[tuple[str, int], IntruderRecord] = {}

    def look(self, ignored_names: Collection[str]) -> None:
        for uuid, gpu in self._gpus.items():
            with contextlib.suppress(StateError):  # Without the ledger, nobody can be accused.
                for intruder in self._on(uuid, gpu, ignored_names):
                    self._note(uuid, intruder)

    def _on(self, uuid: str, gpu: WatchedGpu, ignored_names: Collection[str]) -> list[Intruder]:
        listed = gpu.processes()
        if not list(intruders.among(listed, [self._claim], ignored_names)):
            return []
        # The GPU may be shared, or this claim may lie within another.
        claims: list[AnyClaim] = [*schedulers.job_ledger().read()]
        claims += UserLedger().read() if isinstance(self._claim, UserClaim) else []
        here = [self._claim, *(claim for claim in claims if uuid in claim.uuids)]
        return list(intruders.among(listed, here, ignored_names))

    def _note(self, uuid: str, intruder: Intruder) -> None:
        key, now = (uuid, intruder.pid), time.monotonic()
        if key not in self.seen:
            if self._jobs:
                self._jobs.tell(intruder, uuid)
            if len(self.seen) >= MOST_INTRUDERS:
                return
            self._report(intruder.on(uuid))
        self.seen[key] = intruder.on(uuid, round(now - self._first_sight.setdefault(key, now)))

    def _report(self, new: IntruderRecord) -> None:
        if isinstance(self._claim, JobClaim):
            log.write(self._claim, f"intruder on {new.uuid}: {new.describe()}")
        if all(pid != new.pid for _, pid in self.seen):
            self._owner.tell(
                f"{new.describe()} is using a GPU of this job's, but is not part of it"
            )
