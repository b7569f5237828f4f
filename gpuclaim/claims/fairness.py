"""What is owed to those who queue. Both functions are pure, and take the waiters in order."""

from collections.abc import Sequence

from gpuclaim.claims.availability import FREE, GpuStatus
from gpuclaim.claims.record import UserClaim, Waiter


def kept_for(statuses: Sequence[GpuStatus], waiters: Sequence[Waiter]) -> dict[str, Waiter]:
    """Returns the GPUs that a later claim must leave to a waiter, by UUID."""
    kept: dict[str, Waiter] = {}
    for waiter in waiters:
        wanted = [s for s in statuses if s.gpu.uuid in waiter.candidates and s.gpu.uuid not in kept]
        free = [s for s in wanted if s.state == FREE and s.has_room(waiter.min_memory)]
        theirs = free[: waiter.wanted]
        if len(theirs) < waiter.wanted:
            # New sharers could keep a GPU from ever coming free.
            theirs += [s for s in wanted if s.state != FREE]
        kept.update((s.gpu.uuid, waiter) for s in theirs)
    return kept


def to_hand_over(claims: Sequence[UserClaim], waiters: Sequence[Waiter]) -> list[UserClaim]:
    """Returns the first of a sweep's claims that, once released, would serve the waiters."""
    given: list[UserClaim] = []
    for waiter in waiters:
        lacking = waiter.wanted
        for claim in claims:
            useful = len(set(claim.uuids) & set(waiter.candidates))
            if lacking > 0 and useful and claim not in given:
                lacking -= useful
                given.append(claim)
    return given
