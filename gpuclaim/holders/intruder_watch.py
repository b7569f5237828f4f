"""Looks out for others' processes on a claim's GPUs, and tells the claim's owner of them."""

import contextlib
import time
from collections.abc import Collection, Mapping

from gpuclaim import schedulers
from gpuclaim.base.errors import StateError
from gpuclaim.claims.record import AnyClaim, UserClaim
from gpuclaim.claims.usage import MOST_INTRUDERS, IntruderRecord
from gpuclaim.claims.user_ledger import UserLedger
from gpuclaim.holders import telling
from gpuclaim.node.nvml.monitor import WatchedGpu
from gpuclaim.schedulers import intruders
from gpuclaim.schedulers.intruders import Intruder


class IntruderWatch:
    """Remembers each intruder that it has seen, up to a limit."""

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
        if news and (listener := telling.first_process(self._claim)):
            for each in news.values():
                message = f"{each.describe()} is using a GPU of this job's, but is not part of it"
                telling.tell(listener, message)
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
