"""Gives a job its GPUs, or keeps it from starting."""

import _thread
import contextlib
import importlib
import os
from collections.abc import Sequence

from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import GpuClaimError, NotEnoughGpusError, RequestError, SchedulerError
from gpuclaim.base.text import comma_list, printable
from gpuclaim.claims import allocation
from gpuclaim.claims.allocation import Attempt
from gpuclaim.claims.availability import FREE, Rules, Standing, assess, explain
from gpuclaim.claims.ledger import Ledger
from gpuclaim.claims.record import Record
from gpuclaim.config import Config
from gpuclaim.holders import launch
from gpuclaim.lifecycle import log, rounds
from gpuclaim.node.gpus import Gpu
from gpuclaim.node.names import visibility
from gpuclaim.node.probe import Probe
from gpuclaim.schedulers.protocol import Adapter, Grant

_RETRY_INTERVAL = 0.25


class Prolog:
    def __init__(
        self, adapter: Adapter, ledger: Ledger, probe: Probe, config: Config, deadline: Deadline
    ) -> None:
        self._adapter, self._ledger, self._probe, self._config = adapter, ledger, probe, config
        self._rules = Rules.of_site(config)
        self._last_moment = deadline
        # Whatever goes wrong, a part of the time is kept for saying so.
        self._deadline = deadline.within(0.8 * deadline.left)

    def run(self) -> None:
        try:
            self._serve()
        except RequestError as error:
            self._release()
            refuse(self._adapter, str(error))
        except GpuClaimError as error:
            self._release()
            if self._put_off(f"on {os.uname().nodename}, {error}"):
                return
        rounds.forget(self._ledger, self._adapter.job)

    def _serve(self) -> None:
        # The lock's library loads while this thread waits for the scheduler and the driver.
        _thread.start_new_thread(importlib.import_module, ("fasteners",))
        demand = self._ask_scheduler()
        if demand == 0:
            self._adapter.admit({**visibility([], []), "GPUCLAIM_CLAIM": ""})
            log.write(self._adapter.job, "asked for no GPU")
            return
        self._ledger.prepare()
        self._release()  # A prolog may be run twice for one job.
        claim, chosen, node = self._claim(demand)
        variables = visibility(chosen, node, self._config.device_ids == "uuids")
        self._adapter.admit({**variables, "GPUCLAIM_CLAIM": claim.id})
        numbers = comma_list(gpu.number for gpu in chosen)
        log.write(claim, f"claimed gpus={numbers} uuids={comma_list(claim.uuids)}")
        config = self._config
        try:
            launch.start(self._ledger, claim, chosen, config.holder, config.holder_steps_aside)
        except (GpuClaimError, OSError) as error:
            log.write(claim, f"holder: not started: {error}")

    def _ask_scheduler(self) -> int | Grant:
        patience = self._patience()
        while True:
            try:
                return self._adapter.demand(self._config, self._step())
            except SchedulerError:
                if not patience.pause(4 * _RETRY_INTERVAL) or not patience.left:
                    raise

    def _claim(self, demand: int | Grant) -> tuple[Record, Sequence[Gpu], Sequence[Gpu]]:
        def choose(node: Sequence[Gpu], rivals: Sequence[Record]) -> Sequence[Gpu]:
            if isinstance(demand, int):
                return allocation.first_free(demand, assess(node, rivals, self._rules))
            return [] if self._obstacles(demand, node, rivals) else demand.select(node)

        draft = self._adapter.job._replace(shared=isinstance(demand, Grant) and demand.shared)
        patience = self._patience()
        while True:
            tried = allocation.attempt(self._ledger, self._snapshot, choose, draft, self._deadline)
            if tried.claim:
                return tried.claim, tried.chosen, tried.node
            if not patience.pause(_RETRY_INTERVAL):
                raise self._shortage(demand, tried)

    def _obstacles(
        self, grant: Grant, node: Sequence[Gpu], rivals: Sequence[Record]
    ) -> list[Standing]:
        def may_join(standing: Standing) -> bool:
            sharers = [grant.shared and claim.shared for claim in standing.claims]
            return bool(sharers) and all(sharers) and not standing.unfitness

        standings = assess(grant.select(node), rivals, self._rules)
        return [s for s in standings if s.state != FREE and not may_join(s)]

    def _shortage(self, demand: int | Grant, tried: Attempt) -> NotEnoughGpusError:
        if isinstance(demand, int):
            return allocation.shortage(demand, assess(tried.node, tried.rivals, self._rules))
        obstacles = explain(self._obstacles(demand, tried.node, tried.rivals))
        return NotEnoughGpusError(f"the GPUs that the scheduler granted are not free. {obstacles}")

    def _snapshot(self) -> Sequence[Gpu]:
        return self._probe.snapshot(self._step())

    def _step(self) -> Deadline:
        """One step that hangs must leave time for the rest."""
        return self._deadline.within(min(self._config.deadline / 2, 0.75 * self._deadline.left))

    def _patience(self) -> Deadline:
        """Until when trying again is worthwhile: the last try needs time to finish."""
        return Deadline(min(self._config.wait, self._deadline.left - self._config.deadline / 4))

    def _release(self) -> None:
        with contextlib.suppress(GpuClaimError):
            for claim in filter(self._adapter.owns, self._ledger.read()):
                self._ledger.end(claim, self._deadline)

    def _put_off(self, reason: str) -> bool:
        """Refuses the job instead once its rounds are used up, or if they cannot be counted."""
        job, limit = self._adapter.job, self._config.max_rounds
        with contextlib.suppress(GpuClaimError, OSError):
            number = rounds.count_one(self._ledger, job)
            reason = printable(f"{reason} (round {number} of {limit})")
            if number < limit and self._adapter.put_off(reason, self._last_moment):
                log.write(job, f"put off: {reason}")
                return True
        refuse(self._adapter, reason)
        return False


def refuse(adapter: Adapter, reason: str) -> None:
    log.write(adapter.job, f"refused: {reason}")
    adapter.refuse(printable(reason))
