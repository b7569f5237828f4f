"""The holder's one loop: it samples a claim's GPUs, and acts on what it sees."""

import contextlib
import json
import os
import time
from collections.abc import Collection, Mapping, Sequence

from gpuclaim import schedulers
from gpuclaim.base.errors import StateError
from gpuclaim.base.processes import Process
from gpuclaim.base.units import MIB
from gpuclaim.claims import shares, usage
from gpuclaim.claims.record import AnyClaim, JobClaim, UserClaim, share_of
from gpuclaim.claims.usage import MOST_INTRUDERS, IntruderRecord
from gpuclaim.claims.user_ledger import UserLedger
from gpuclaim.holders import holder_log
from gpuclaim.holders.launch import Orders
from gpuclaim.holders.sampling import samples
from gpuclaim.node.gpus import GpuProcess
from gpuclaim.node.nvml.monitor import Load, WatchedGpu
from gpuclaim.schedulers import intruders
from gpuclaim.schedulers.intruders import Intruder

_LONGEST_INTERVAL, _LONGEST_WHEN_SHARED = 5.0, 1.0


def run(
    claim: AnyClaim, orders: Orders, gpus: Mapping[str, WatchedGpu], outputs: Sequence[int]
) -> None:
    """Keeps writing the totals, by UUID, to each descriptor in `outputs`. It never returns."""
    shared = {
        uuid: SharedUse(claim, uuid, gpu, orders.kills_over_share)
        for uuid, gpu in gpus.items()
        if uuid in orders.shared_memory
    }
    readers = {uuid: (shared.get(uuid) or gpu).load for uuid, gpu in gpus.items()}
    intruders, text = IntruderWatch(claim, gpus, orders.ignore_processes), ""
    for sample in samples(readers, _LONGEST_WHEN_SHARED if shared else _LONGEST_INTERVAL):
        totals = {uuid: each._asdict() for uuid, each in sample.items()}
        # One write that covers the last, since the holder may be killed at any moment.
        text = json.dumps({**totals, usage.INTRUDERS: intruders.look()}).ljust(len(text))
        for output in outputs:
            with contextlib.suppress(OSError):  # A full disk may have room next time.
                os.pwrite(output, text.encode(), 0)
        intruders.tell_owner()
        for use in shared.values():  # Only now, since the holder ends with a job that it kills.
            use.act_on_overrun()


class IntruderWatch:
    """Looks out for others' processes on a claim's GPUs, and remembers them, up to a limit."""

    def __init__(
        self, claim: AnyClaim, gpus: Mapping[str, WatchedGpu], ignored_names: Collection[str]
    ) -> None:
        self._claim, self._gpus, self._ignored_names = claim, gpus, ignored_names
        self._seen: dict[tuple[str, int], IntruderRecord] = {}
        self._first_sight: dict[tuple[str, int], float] = {}
        self._told: set[int] = set()

    def look(self) -> list[IntruderRecord]:
        """Takes one look at each GPU, and returns all that has been seen so far."""
        for uuid, gpu in self._gpus.items():
            with contextlib.suppress(StateError):  # Without the ledger, nobody can be accused.
                for intruder in self._on(uuid, gpu):
                    self._note(uuid, intruder)
        return list(self._seen.values())

    def tell_owner(self) -> None:
        """Names each new intruder, once the job has a process to hear of it."""
        news = {each.pid: each for each in self._seen.values() if each.pid not in self._told}
        if news and (listener := first_process(self._claim)):
            for each in news.values():
                message = f"{each.describe()} is using a GPU of this job's, but is not part of it"
                tell(listener, message)
            self._told.update(news)

    def _on(self, uuid: str, gpu: WatchedGpu) -> list[Intruder]:
        listed = gpu.processes()
        if not list(intruders.among(listed, [self._claim], self._ignored_names)):
            return []
        # The GPU may be shared, or this claim may lie within another.
        claims: list[AnyClaim] = [*schedulers.job_ledger().read()]
        claims += UserLedger().read() if isinstance(self._claim, UserClaim) else []
        here = [self._claim, *(claim for claim in claims if uuid in claim.uuids)]
        return list(intruders.among(listed, here, self._ignored_names))

    def _note(self, uuid: str, intruder: Intruder) -> None:
        key, now = (uuid, intruder.pid), time.monotonic()
        if key in self._seen or len(self._seen) < MOST_INTRUDERS:
            seconds = round(now - self._first_sight.setdefault(key, now))
            job = intruder.shown_as or intruder.job
            self._seen[key] = IntruderRecord(*key, intruder.name, intruder.user, job, seconds)


class SharedUse:
    """A claim's own part of a GPU that others use too. It acts if the claim is over its share."""

    def __init__(self, claim: AnyClaim, uuid: str, gpu: WatchedGpu, kills: bool) -> None:
        self._claim, self._share, self._gpu, self._kills = claim, share_of(claim, uuid), gpu, kills
        self._has_warned = False
        self._listed: Sequence[GpuProcess] | None = None
        self._mib: int | None = None

    def load(self) -> Load:
        """Returns the claim's memory. Utilisation and energy cannot be told from the others'."""
        self._listed = self._gpu.listed()
        memory = schedulers.memory_of(self._claim, self._listed)
        self._mib = memory and memory // MIB
        return Load(memory_used=memory)

    def act_on_overrun(self) -> None:
        """Tells the claim's owner, once, if the last reading was over the share. It may end it."""
        if not self._share or not shares.is_over(self._share, self._mib):
            return
        family = self._family()
        if family and not self._has_warned:
            self._has_warned = True
            outcome = "It is being ended" if self._kills else "Others on that GPU may now fail"
            overrun = shares.describe_overrun(self._share, self._mib)
            tell(family[0], f"this job uses {overrun}. {outcome}.")
        if family and self._kills:
            holder_log.write("ended the job, which was over its share")
            for process in family:
                process.id.kill()

    def _family(self) -> list[Process]:
        """Returns the claim's processes on the GPU and their ancestors within it, oldest first."""
        on_gpu = filter(None, (Process.find(entry.pid) for entry in self._listed or ()))
        family = {each.id: each for process in on_gpu for each in (process, *process.ancestors())}
        own = (each for each in family.values() if schedulers.is_part_of(self._claim, each))
        # A scheduler's own processes are root's, and must live to see the job end.
        return sorted(
            (each for each in own if each.uid == os.getuid()),
            key=lambda each: (each.id.start, each.id.pid),
        )


def tell(process: Process, message: str) -> None:
    """Writes to the process's standard error, if that can be opened."""
    flags = os.O_WRONLY | os.O_APPEND | os.O_NONBLOCK | os.O_NOCTTY
    path = f"/proc/{process.id.pid}/fd/2"
    with contextlib.suppress(OSError), open(os.open(path, flags), "w", errors="replace") as errors:
        errors.write(f"gpuclaim: {message}\n")


def first_process(claim: AnyClaim) -> Process | None:
    """Returns the oldest of the claim's processes that belong to its user, if one has started."""
    if not isinstance(claim, JobClaim):
        return Process.find(claim.owner.pid) if claim.owner.alive() else None
    liveness = schedulers.liveness_for(claim.scheduler)
    own = (p for p in liveness.suspects(claim) if liveness.belongs_to(claim, p))
    mine = (process for process in own if process.uid == os.getuid())
    return min(mine, key=lambda process: (process.id.start, process.id.pid), default=None)
