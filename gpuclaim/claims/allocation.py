"""One attempt to claim GPUs: probe outside the lock, then choose and write inside it."""

import time
from collections.abc import Callable, Sequence
from typing import Generic, Protocol, TypeVar

from gpuclaim.base.deadline import Deadline
from gpuclaim.claims.folder import DeletedError
from gpuclaim.claims.ledger import Ledger
from gpuclaim.claims.record import AnyClaim, JobClaim, Part, UserClaim
from gpuclaim.node.gpus import Gpu, in_pci_order, with_uuids
from gpuclaim.node.names import visibility


class Decision(Protocol):
    """The chooser's choice, or the check of a scheduler's."""

    @property
    def gpus(self) -> Sequence[Gpu]:
        """The GPUs to claim. Empty if there is to be no claim."""

    @property
    def parts(self) -> Sequence[Part]:
        """What the claim gets of those that it does not get whole."""


C = TypeVar("C", JobClaim, UserClaim)
D = TypeVar("D", bound=Decision)

_PAUSE_AFTER_DELETION = 0.02


class Allocation(Generic[C, D]):
    """What an attempt saw and decided, and the claim that it made, if it made one."""

    def __init__(
        self, node: Sequence[Gpu], others: Sequence[C], decision: D, claim: C | None
    ) -> None:
        self.node, self.decision = node, decision
        self.others: Sequence[C] = others
        self.claim: C | None = claim

    def variables(self, device_ids: str, confined: bool = False) -> dict[str, str]:
        """Returns the environment variables that give a process the claim and its GPUs.

        A `confined` process can open no others, so CUDA counts these from 0.
        """
        node, gpus = self.node, self.decision.gpus
        if confined and not any(gpu.instance for gpu in gpus):  # Instances go by UUID anyway.
            node = in_pci_order(gpus)
            gpus = with_uuids(node, (gpu.uuid for gpu in gpus))
        visible = visibility(gpus, node, prefer_uuids=device_ids == "uuids")
        return {**visible, "GPUCLAIM_CLAIM": self.claim.id if self.claim else ""}


def attempt(
    ledger: Ledger[C],
    snapshot: Callable[[], Sequence[Gpu]],
    decide: Callable[[Sequence[Gpu], Sequence[C]], D],
    draft: C,
    deadline: Deadline,
    choose_outside_lock: bool = False,
) -> Allocation[C, D]:
    """Adds `draft` to the ledger with the GPUs that `decide` picks, if it picks any.

    `decide` is given the node and the other claims, and must be pure. A decision that is made
    outside the lock holds only if the claims have not changed since.
    """
    while True:
        claimed_before = _uuids(ledger.drop_dead(deadline))
        node = snapshot()
        others = ledger.read()  # This also loads the newest records ahead of the lock.
        if choose_outside_lock:
            decision, holds = _decide(decide, node, claimed_before, others)
        claim = None
        try:
            with ledger.folder.locked(deadline):
                if choose_outside_lock:
                    holds = holds and ledger.read() == others
                else:
                    others = ledger.read()
                    decision, holds = _decide(decide, node, claimed_before, others)
                if holds and decision.gpus:
                    ledger.add(claim := _completed(draft, decision))
            if claim:
                ledger.back_up(claim)
        except DeletedError:
            # Another process may have missed this claim, and chosen the same GPUs.
            if claim:
                ledger.folder.remove(claim.id, claim.uuids)
            if not deadline.pause(_PAUSE_AFTER_DELETION):
                raise
        else:
            if holds or not deadline.left:
                return Allocation(node, others, decision, claim)


def _completed(draft: C, decision: Decision) -> C:
    """Returns the claim on the GPUs that have been picked, as of now."""
    if isinstance(draft, JobClaim):
        draft = draft.on(decision.gpus)
    uuids = tuple(gpu.uuid for gpu in decision.gpus)
    return draft._replace(uuids=uuids, parts=tuple(decision.parts), created=time.time())


def _decide(
    decide: Callable[[Sequence[Gpu], Sequence[C]], D],
    node: Sequence[Gpu],
    claimed_before: set[str],
    others: Sequence[C],
) -> tuple[D, bool]:
    """Returns the decision, and whether it holds.

    The snapshot cannot show what a claim that has ended since left on its GPUs. They are taken to
    be idle, and if one is then picked, the node has to be probed again.
    """
    freed = claimed_before - _uuids(others)
    decision = decide([_as_idle(gpu) if gpu.uuid in freed else gpu for gpu in node], others)
    return decision, freed.isdisjoint(gpu.uuid for gpu in decision.gpus)


def _uuids(claims: Sequence[AnyClaim]) -> set[str]:
    return {uuid for claim in claims for uuid in claim.uuids}


def _as_idle(gpu: Gpu) -> Gpu:
    if gpu.memory_used is None or gpu.memory_free is None:
        return gpu._replace(processes=())
    return gpu._replace(processes=(), memory_used=0, memory_free=gpu.memory_free + gpu.memory_used)
