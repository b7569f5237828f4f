"""One attempt to claim GPUs: probe outside the lock, then choose and write inside it."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

from gpuclaim.base import processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import NotEnoughGpusError
from gpuclaim.base.text import counted
from gpuclaim.claims.availability import FREE, Standing, explain
from gpuclaim.claims.ledger import Ledger
from gpuclaim.claims.record import Record
from gpuclaim.node.gpus import Gpu

Choose = Callable[[Sequence[Gpu], Sequence[Record]], Sequence[Gpu]]
"""Picks from a snapshot, given the live claims. It is pure and quick, and picks none if short."""


class Attempt(NamedTuple):
    node: Sequence[Gpu]
    rivals: Sequence[Record]
    chosen: Sequence[Gpu] = ()
    claim: Record | None = None


def attempt(
    ledger: Ledger,
    snapshot: Callable[[], Sequence[Gpu]],
    choose: Choose,
    draft: Record,
    deadline: Deadline,
) -> Attempt:
    """Adds `draft` to the ledger with the GPUs that `choose` picks, if it picks any."""
    draft = draft._replace(boot=processes.boot_id())
    while True:
        before = _uuids(ledger.sweep(deadline))
        node = snapshot()
        ledger.read()  # Loads the newest records now, rather than under the lock.
        with ledger.locked(deadline):
            rivals = ledger.read()
            # The snapshot cannot show what a claim that has ended since then left behind.
            changed = before - _uuids(rivals)
            chosen = choose([_as_idle(g) if g.uuid in changed else g for g in node], rivals)
            if chosen and changed.isdisjoint(gpu.uuid for gpu in chosen):
                claim = draft._replace(uuids=tuple(g.uuid for g in chosen), created=time.time())
                ledger.add(claim)
                return Attempt(node, rivals, chosen, claim)
        if not chosen or not deadline.left:
            return Attempt(node, rivals)


def first_free(count: int, standings: Sequence[Standing]) -> list[Gpu]:
    free = [standing.gpu for standing in standings if standing.state == FREE]
    return free[:count] if len(free) >= count else []


def shortage(count: int, standings: Sequence[Standing]) -> NotEnoughGpusError:
    free = sum(standing.state == FREE for standing in standings)
    summary = f"{counted(count, 'GPU')} needed, {free} of {len(standings)} free"
    return NotEnoughGpusError(". ".join(filter(None, (summary, explain(standings)))))


def _uuids(claims: Sequence[Record]) -> set[str]:
    return {uuid for claim in claims for uuid in claim.uuids}


def _as_idle(gpu: Gpu) -> Gpu:
    return gpu._replace(processes=(), memory_used=0, memory_free=gpu.memory_total)
