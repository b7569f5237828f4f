"""How a rank is recognised, and which records it may join."""

import pytest

from gpuclaim.base.processes import ProcessId
from gpuclaim.claims import record
from gpuclaim.claims.need import Need
from gpuclaim.claims.record import UserClaim
from gpuclaim.user_claims import ranks
from gpuclaim.user_claims.ranks import Launch, Rank

SRUN = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_LOCALID": "2", "SLURM_GTIDS": "4,5,6"}
MPIRUN = {
    "OMPI_COMM_WORLD_LOCAL_RANK": "1",
    "OMPI_COMM_WORLD_LOCAL_SIZE": "2",
    "PMIX_NAMESPACE": "9",
}
BY_HAND = {"LOCAL_RANK": "3", "WORLD_SIZE": "8"}
TORCHRUN = {**BY_HAND, "LOCAL_WORLD_SIZE": "4", "TORCHELASTIC_RESTART_COUNT": "0"}


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        (SRUN, (2, 3)),
        ({**SRUN, **MPIRUN}, (1, 2)),
        ({**SRUN, **MPIRUN, **TORCHRUN}, (3, 4)),
        ({**SRUN, "MPI_LOCALRANKID": "0", "MPI_LOCALNRANKS": "5"}, (0, 5)),
        ({**SRUN, **BY_HAND}, (2, 3)),
        ({**SRUN, "SLURM_LOCALID": "0", "SLURM_GTIDS": "4", **BY_HAND}, (3, 8)),
    ],
)
def test_the_innermost_launcher_of_several_ranks_counts(variables, expected):
    assert ranks.find(variables)[:2] == expected


@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"SLURM_JOB_ID": "7", "SLURM_LOCALID": "0", "SLURM_GTIDS": "0"},
        {"LOCAL_RANK": "0"},
        {"LOCAL_RANK": "0", "WORLD_SIZE": "1"},
        {"LOCAL_RANK": "-1", "WORLD_SIZE": "2"},
        {"LOCAL_RANK": "2", "WORLD_SIZE": "2"},
        {"LOCAL_RANK": "0", "WORLD_SIZE": "many"},
    ],
)
def test_these_are_no_ranks(variables):
    assert ranks.find(variables) is None


def key(variables, count=2, **need):
    return ranks.launch_for(Need(count, **need), ranks.find(variables), False).key


def test_the_key_stands_for_the_launch_and_the_request():
    restarted = {**TORCHRUN, "TORCHELASTIC_RESTART_COUNT": "1", "MASTER_PORT": "2"}
    assert key(TORCHRUN) == key(restarted)
    assert key(SRUN) == key({**SRUN, "SLURM_LOCALID": "0"})
    others = [key({**SRUN, "SLURM_STEP_ID": "1"}), key(SRUN, 3), key(SRUN, model="a100")]
    assert len({key(SRUN), *others}) == 4
    assert key(SRUN, 1) == ""


def test_a_rank_joins_no_claim_that_a_running_process_of_its_number_has():
    running = UserClaim.new(uuids=("a",), launch="k", rank=0)
    other_rank, ended = running._replace(rank=1), running._replace(owner=ProcessId(1, -1))
    assert Launch("k", 0).to_join([running, other_rank]) == []
    assert Launch("k", 0).to_join([ended, other_rank]) == [ended, other_rank]
    assert Launch("j", 2).to_join([running]) == []
    assert Launch().to_join([running._replace(launch="")]) == []


def test_each_gpu_falls_to_one_rank():
    assert [list(Rank(number, 2, "").ordinals(3)) for number in (0, 1)] == [[0, 2], [1]]
    assert [list(Rank(number, 3, "").ordinals(2)) for number in (0, 1, 2)] == [[0], [1], []]


def test_a_record_keeps_its_launch_and_may_have_none():
    claim = UserClaim.new(uuids=("a",), created=1.0, launch="k", rank=0)
    assert record.decode_user_claim(claim.id, ["a"], claim.encode().encode()) == claim
    without = b'{"version": 1, "created": 1.0, "uuids": ["a"]}'
    assert record.decode_user_claim(claim.id, ["a"], without)[-2:] == ("", None)
