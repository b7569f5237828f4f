"""Ranks: the copies of a script that a launcher, such as torchrun, starts side by side.

Those of one launch on one host share a claim of several GPUs. Each has a record of its own in the
ledger, on the same GPUs and with the launch's key. So none depends on another: whichever comes
first chooses the GPUs, and they stay claimed until the last record has gone.
"""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gpuclaim.base import processes
from gpuclaim.claims.need import Need
from gpuclaim.claims.record import UserClaim


class Rank(NamedTuple):
    """This process's place among the ranks on its host."""

    number: int
    size: int
    """How many there are. If the launcher does not tell, it is the number on all hosts."""
    launcher: str
    port: str = ""
    """One shell may start the ranks of several launches by hand, each with its own port."""

    def ordinals(self, count: int) -> range:
        """Returns CUDA's numbers for this rank's part of `count` GPUs that all the ranks share."""
        return range(self.number, count, self.size)


class Launch(NamedTuple):
    """With whom a claim is shared. An empty key means nobody."""

    key: str = ""
    rank: int | None = None
    """None for a process that is no rank. It may yet start ranks itself, as under Lightning."""

    def to_join(self, claims: Sequence[UserClaim]) -> list[UserClaim]:
        """Returns the records that other ranks have made for this claim.

        Two processes with one rank mean two claims. A rank that was restarted has ended, though
        its workers may keep its record.
        """
        ours = [claim for claim in claims if self.key and claim.launch == self.key]
        taken = {claim.uuids for claim in ours if claim.rank == self.rank and claim.owner.alive()}
        return [claim for claim in ours if claim.uuids not in taken]


def find(environment: Mapping[str, str]) -> Rank | None:
    """Returns this process's rank, or None if it is not one of several."""
    for number, size, launcher, port in _candidates(environment):
        is_valid = number.isdecimal() and size.isdecimal() and int(number) < int(size)
        if is_valid and int(size) > 1 and launcher.strip():
            return Rank(int(number), int(size), launcher, port)
    return None


def _candidates(environment: Mapping[str, str]) -> Iterator[tuple[str, str, str, str]]:
    """Yields a rank's fields as each launcher gives them, the innermost launcher's first."""

    def get(*names: str) -> str:
        return " ".join(environment.get(name, "") for name in names)

    local_rank, starter = get("LOCAL_RANK"), _who_has_set("LOCAL_RANK", environment)
    # torchrun's run id is often "none", and its port may change when it restarts the ranks.
    if "TORCHELASTIC_RESTART_COUNT" in environment:
        yield local_rank, get("LOCAL_WORLD_SIZE"), starter, ""
    open_mpi = get("PMIX_NAMESPACE", "PMIX_SERVER_TMPDIR")
    yield get("OMPI_COMM_WORLD_LOCAL_RANK"), get("OMPI_COMM_WORLD_LOCAL_SIZE"), open_mpi, ""
    mpich = _who_has_set("MPI_LOCALRANKID", environment)
    yield get("MPI_LOCALRANKID"), get("MPI_LOCALNRANKS"), mpich, ""
    tasks_here = len(get("SLURM_GTIDS").split(","))
    yield get("SLURM_LOCALID"), str(tasks_here), get("SLURM_JOB_ID", "SLURM_STEP_ID"), ""
    # Lightning and others set only these. So may a rank's wrapper script, which is no launcher.
    yield local_rank, get("LOCAL_WORLD_SIZE") or get("WORLD_SIZE"), starter, get("MASTER_PORT")


def launch_for(need: Need, rank: Rank | None, repeats_parent: bool) -> Launch:
    """Returns the launch of a claim. Only ranks that ask for the same thing share one.

    A claim of one GPU is the rank's own, unless it repeats that of the script which started it.
    """
    if not rank:
        return Launch(_key(need, str(processes.current().id)))
    if repeats_parent:
        return Launch(_key(need, rank.launcher), rank.number)
    if need.gpu_count > 1:
        return Launch(_key(need, rank.launcher, rank.port), rank.number)
    return Launch()


def _key(*parts: object) -> str:
    return hashlib.blake2b(repr((os.geteuid(), *parts)).encode(), digest_size=8).hexdigest()


def _who_has_set(variable: str, environment: Mapping[str, str]) -> str:
    """Names the process that has set the variable. Wrapper scripts may stand in between."""
    if (value := environment.get(variable)) is None:
        return ""
    ancestors = processes.current().ancestors()
    return next((str(p.id) for p in ancestors if p.environment().get(variable) != value), "")
