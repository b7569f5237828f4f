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
"""Picks from a snapshot, given the live claims. It is pure, and picks none if short."""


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
    costly: bool = False,
) -> Attempt:
    """Adds `draft` to the ledger with the GPUs that `choose` picks, if it picks any.

    A `costly` choice is made outside the lock, and holds if the claims have not changed since.
    """
    draft = draft._replace(boot=processes.boot_id())
    while True:
        before = _uuids(ledger.sweep(deadline))
        node = snapshot()
        expected = ledger.read()  # This also loads the newest records ahead of the lock.
        plan = _decide(choose, node, before, expected) if costly else None
        with ledger.locked(deadline):
            rivals = ledger.read()
            if not costly:
                plan = _decide(choose, node, before, rivals)
            elif rivals != expected:
                plan = None
            if plan:
                claim = draft._replace(uuids=tuple(gpu.uuid for gpu in plan), created=time.time())
                ledger.add(claim)
                return Attempt(node, rivals, plan, claim)
        if plan is not None or not deadline.left:
            return Attempt(node, rivals)


def _decide(
    choose: Choose, node: Sequence[Gpu], before: set[str], rivals: Sequence[Record]
) -> Sequence[Gpu] | None:
    """None if the snapshot is too old: it cannot show what a claim that has ended since left."""
    changed = before - _uuids(rivals)
    chosen = choose([_as_idle(gpu) if gpu.uuid in changed else gpu for gpu in node], rivals)
    return chosen if changed.isdisjoint(gpu.uuid for gpu in chosen) else None


def free(standings: Sequence[Standing]) -> list[Gpu]:
    return [standing.gpu for standing in standings if standing.state == FREE]


def shortage(count: int, standings: Sequence[Standing]) -> NotEnoughGpusError:
    summary = f"{counted(count, 'GPU')} needed, {len(free(standings))} of {len(standings)} free"
    return NotEnoughGpusError(". ".join(filter(None, (summary, explain(standings)))))


def _uuids(claims: Sequence[Record]) -> set[str]:
    return {uuid for claim in claims for uuid in claim.uuids}


def _as_idle(gpu: Gpu) -> Gpu:
    if gpu.memory_used is None or gpu.memory_free is None:
        return gpu._replace(processes=())
    return gpu._replace(processes=(), memory_used=0, memory_free=gpu.memory_free + gpu.memory_used)
