"""What is owed to those who queue. These functions are pure, and take the waiters in order."""

from collections.abc import Collection, Sequence

from gpuclaim.claims.availability import FREE, GpuStatus
from gpuclaim.claims.record import UserClaim, Waiter


def usable(uuids: Collection[str], min_memory: int, node: Sequence[GpuStatus]) -> tuple[str, ...]:
    """Returns those of the GPUs that are worth waiting for: sound, and with room once free."""
    sound = (s for s in node if s.gpu.uuid in uuids and not s.unavailable_reason)
    return tuple(s.gpu.uuid for s in sound if s.has_room(min_memory) or s.state != FREE)


def servable(waiters: Sequence[Waiter], node: Sequence[GpuStatus]) -> list[Waiter]:
    """Returns the waiters that still have enough usable candidates, each with only those.

    The others keep their places, but block nobody.
    """
    kinds = {(waiter.candidates, waiter.min_memory) for waiter in waiters}
    left = {kind: usable(*kind, node) for kind in kinds}
    narrowed = (w._replace(candidates=left[w.candidates, w.min_memory]) for w in waiters)
    return [waiter for waiter in narrowed if 0 < waiter.wanted <= len(waiter.candidates)]


def just_ahead(uuids: Collection[str], waiters: Sequence[Waiter]) -> tuple[list[Waiter], set[str]]:
    """Returns the last waiter that wants each of the GPUs, and the GPUs that none of them wants."""
    ahead, unwanted = [], set(uuids)
    for waiter in reversed(waiters):
        if unwanted.intersection(waiter.candidates):
            ahead.append(waiter)
            unwanted.difference_update(waiter.candidates)
    return ahead, unwanted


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
