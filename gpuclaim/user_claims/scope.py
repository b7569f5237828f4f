"""Where a claim is made: at the top of a machine, or inside a job or another claim."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gpuclaim import schedulers
from gpuclaim.base import processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import RequestError
from gpuclaim.base.paths import RUNTIME_FOLDER, SCRIPTS_FOLDER
from gpuclaim.claims import record, whole_node
from gpuclaim.claims.availability import GpuStatus, Rules, assess
from gpuclaim.claims.ledger import Ledger
from gpuclaim.claims.record import AnyClaim, UserClaim
from gpuclaim.claims.user_ledger import UserLedger
from gpuclaim.config import Config
from gpuclaim.confinement import cgroups
from gpuclaim.node import visible
from gpuclaim.node.gpus import Gpu, instances_of
from gpuclaim.node.names import is_named


class Scope(NamedTuple):
    """The GPUs that a claim made here can have, and what counts as being in its way."""

    uuids: frozenset[str]
    limit: str
    """What narrows the GPUs to these, in words."""
    rules: Rules
    parents: tuple[str, ...] = ()
    """The ids of the enclosing claims, outermost first."""
    own_pids: frozenset[int] = frozenset()
    """Processes whose contexts are only placeholders for this claim or an enclosing one."""
    ignore_other_processes: bool = False
    parent_is_hidden: bool = False
    """Only variables tell of the enclosing claim, so nothing would show that it has ended."""

    def statuses(self, node: Sequence[Gpu], claims: Sequence[UserClaim]) -> list[GpuStatus]:
        """Returns how the GPUs within reach look from here."""
        return self.whole_node([gpu for gpu in node if gpu.uuid in self.uuids], claims)

    def whole_node(self, node: Sequence[Gpu], claims: Sequence[UserClaim]) -> list[GpuStatus]:
        """Returns how all the GPUs look from here. Only claims at this level, or below, count."""
        rivals = [claim for claim in claims if self._is_rival(claim)]
        return assess(map(self._as_seen, node), rivals, self.rules)

    def has_lost_its_parent(self, claims: Sequence[UserClaim]) -> bool:
        """Whether the enclosing user's claim has ended, so that anyone may have its GPUs now."""
        parent = self.parents[-1] if self.parents and not self.parent_is_hidden else ""
        return record.is_users(parent) and all(claim.id != parent for claim in claims)

    def _is_rival(self, claim: UserClaim) -> bool:
        if not self.parents or self.parents[-1] in claim.parents:
            return True
        # A hidden parent may have ended, and this claim may have its GPUs now.
        return self.parent_is_hidden and claim.id not in self.parents and not claim.shared

    def _as_seen(self, gpu: Gpu) -> Gpu:
        """Returns the GPU without the use that is no obstacle here."""
        if self.ignore_other_processes or (self.parents and gpu.processes is None):
            return gpu._replace(processes=(), explained_memory=None)
        return gpu.without([p for p in gpu.processes or () if p.pid in self.own_pids])


def inherited_gpus(
    environment: Mapping[str, str], node: Sequence[Gpu], deadline: Deadline
) -> list[Gpu]:
    """Returns the GPUs that CUDA_VISIBLE_DEVICES names, in its order, with their instances."""
    if "CUDA_VISIBLE_DEVICES" not in environment:
        return list(node)
    named = visible.gpus(environment, node, deadline)
    return [device for gpu in named for device in (gpu, *instances_of(gpu, node))]


def find(environment: Mapping[str, str], reach: Sequence[Gpu], config: Config) -> Scope:
    """Returns the scope of a process with this environment, whose `inherited_gpus` are `reach`.

    It holds only for now, since enclosing claims end and GPUs are drained.
    """
    limits = []
    if (inherited := environment.get("CUDA_VISIBLE_DEVICES")) is not None:
        limits.append(f"CUDA_VISIBLE_DEVICES={inherited!r}")
    scope = Scope(frozenset(), "", Rules.within_claim(config), (), frozenset({os.getpid()}))
    if enclosing := find_lineage(environment):
        parent = enclosing.parent
        reach = [gpu for gpu in reach if gpu.uuid in parent.uuids]
        limits.append(f"the claim of {parent.describe()}")
        scope = scope._replace(
            parents=(*parent.parents, parent.id),
            own_pids=scope.own_pids | enclosing.placeholder_pids,
            ignore_other_processes=enclosing.expects_others,
            parent_is_hidden=enclosing.is_hidden,
        )
    elif not _has_hooks():
        scope = scope._replace(rules=Rules.of_site(config))
    elif not schedulers.has_limited_gpus(environment):
        if schedulers.is_confined():  # This is a login, which numbers the GPUs anew.
            config = whole_node.by_uuid(config)
        examples = [each.example for each in schedulers.batch_clients()]
        if not (reach := [gpu for gpu in reach if is_named(gpu, config.exclude)]):
            ways = " or ".join(f"`{example}`" for example in examples)
            raise RequestError(
                "this node's GPUs belong to its scheduler",
                f"ask for them with {ways}, `gpuclaim submit`, or a sweep's --scheduler",
            )
        scope = scope._replace(rules=Rules.of_site(config)._replace(exclude=()))
        programs = " or ".join(example.split()[0] for example in examples)
        limits.append(f"the GPUs that this node keeps from its scheduler ({programs} has the rest)")
    return scope._replace(uuids=frozenset(gpu.uuid for gpu in reach), limit=" and ".join(limits))


def _has_hooks() -> bool:
    """Whether this node's GPUs are a scheduler's, even if the hooks' folder has been deleted."""
    folders = (RUNTIME_FOLDER, SCRIPTS_FOLDER)
    return any(map(os.path.isdir, folders)) or bool(schedulers.job_ledger().live())


class Lineage(NamedTuple):
    """What is known here of the enclosing claims."""

    parent: AnyClaim
    """The innermost one."""
    placeholder_pids: frozenset[int] = frozenset()
    expects_others: bool = True
    """One of them is shared, or a container hides which process is its holder."""
    is_hidden: bool = False


def find_lineage(environment: Mapping[str, str]) -> Lineage | None:
    """Returns the enclosing claims, or None if there are none or the innermost has ended."""
    if not (parent_id := environment.get("GPUCLAIM_CLAIM") or _confining_claim()):
        return None
    me, jobs, users = processes.user_name(os.geteuid()), schedulers.job_ledger(), UserLedger()
    known: dict[str, tuple[AnyClaim, Ledger[Any]]] = {c.id: (c, jobs) for c in jobs.read()}
    known.update({claim.id: (claim, users) for claim in users.live()})
    if parent_id not in known or known[parent_id][0].user not in (me, None):
        hidden = is_hidden(parent_id) and _from_variables(parent_id, environment, me)
        return Lineage(hidden, is_hidden=True) if hidden else None
    parent, pids = known[parent_id][0], set[int]()
    expects_others = any(is_hidden(each) for each in parent.parents if each not in known)
    for claim, ledger in (known[each] for each in (*parent.parents, parent_id) if each in known):
        placeholders = list(filter(None, (claim.owner, ledger.holder_of(claim))))
        pids.update(each.pid for each in placeholders)
        # A container with pids of its own sees neither.
        expects_others |= claim.shared or not any(each.alive() for each in placeholders)
    return Lineage(parent, frozenset(pids), expects_others)


def is_hidden(claim_id: str) -> bool:
    """Whether the claim is in a folder that cannot be seen from here, as from a container."""
    if record.is_users(claim_id):
        return record.is_from_another_ledger(claim_id)
    return not os.path.isdir(RUNTIME_FOLDER)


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
    return claim_id if schedulers.job_ledger().find(claim_id) else None
