"""Finds the job or the claims within which a process runs."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from gpuclaim import schedulers
from gpuclaim.base import processes
from gpuclaim.claims import record
from gpuclaim.claims.ledger import Ledger
from gpuclaim.claims.paths import HOOKS_FOLDER
from gpuclaim.claims.record import AnyClaim
from gpuclaim.claims.user_ledger import UserLedger
from gpuclaim.confinement import cgroups


class Lineage(NamedTuple):
    """What is known here of the enclosing claims."""

    parent: AnyClaim
    """The innermost one."""
    placeholder_pids: frozenset[int] = frozenset()
    expects_others: bool = True
    """One of them is shared, or a container hides which process is its holder."""


def find(environment: Mapping[str, str]) -> Lineage | None:
    """Returns the enclosing claims, or None if there are none or the innermost has ended."""
    if not (parent_id := environment.get("GPUCLAIM_CLAIM") or _confining_claim()):
        return None
    me, jobs, users = processes.user_name(os.geteuid()), schedulers.job_ledger(), UserLedger()
    known: dict[str, tuple[AnyClaim, Ledger[Any]]] = {c.id: (c, jobs) for c in jobs.read()}
    known.update({claim.id: (claim, users) for claim in users.live()})
    if parent_id not in known or known[parent_id][0].user not in (me, None):
        hidden = is_hidden(parent_id) and _from_variables(parent_id, environment, me)
        return Lineage(hidden) if hidden else None
    parent, pids = known[parent_id][0], set[int]()
    expects_others = any(map(is_hidden, parent.parents))
    for claim, ledger in (known[each] for each in (*parent.parents, parent_id) if each in known):
        keepers = list(filter(None, (claim.owner, ledger.holder_of(claim))))
        pids.update(keeper.pid for keeper in keepers)
        # A container with pids of its own sees neither.
        expects_others |= claim.shared or not any(keeper.alive() for keeper in keepers)
    return Lineage(parent, frozenset(pids), expects_others)


def is_hidden(claim_id: str) -> bool:
    """Whether the claim is in a ledger that cannot be seen from here, as from a container."""
    if record.is_users(claim_id):
        return record.is_from_another_ledger(claim_id)
    return not os.path.isdir(HOOKS_FOLDER)


def _from_variables(claim_id: str, environment: Mapping[str, str], user: str) -> AnyClaim | None:
    uuids = environment.get("GPUCLAIM_UUIDS", "").split(",")
    if record.is_users(claim_id):
        return record.decode_user_claim(claim_id, uuids, b"")
    job = record.decode_job_claim(claim_id, uuids, b"")
    return job and job._replace(user=user)


def _confining_claim() -> str | None:
    """Returns the id of the claim in whose cgroup this process is. That needs no variable."""
    if not (claim_id := cgroups.claim_id_of(processes.current())):
        return None
    return claim_id if any(c.id == claim_id for c in schedulers.job_ledger().read()) else None
