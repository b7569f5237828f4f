"""The chooser: filters, sharing, the queue, and the wording of a shortage."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuclaim.base.processes import ProcessId, user_name
from gpuclaim.claims.availability import Rules, assess
from gpuclaim.claims.choice import choose
from gpuclaim.claims.need import Need
from gpuclaim.claims.policies import Policy
from gpuclaim.claims.record import JobClaim, UserClaim, Waiter
from gpuclaim.config import POLICIES
from tests.unit.nodes import GIB, busy, gpu, node, uuids


def claim(*numbers, **details):
    return UserClaim("0.a", ProcessId(41, 1), uuids(*numbers), **details)


def waiter(wanted, *numbers, min_memory=0):
    return Waiter(claim(label="train"), uuids(*numbers), wanted, min_memory)


def choice(need, gpus, claims=(), policy="pci", **context):
    return choose(need, assess(gpus, claims, Rules(0)), Policy(policy, {}), **context)


def chosen(*arguments, **context):
    return [each.number for each in choice(*arguments, **context).gpus]


def test_the_first_free_gpus_or_none():
    gpus = [gpu(0), busy(1), gpu(2, fault="unhealthy"), gpu(3), gpu(4)]
    assert chosen(Need(2), gpus, [claim(0)]) == [3, 4]
    assert chosen(Need(3), gpus, [claim(0)]) == []


MIXED = [
    gpu(0, model="Tesla V100"),
    gpu(1, model="NVIDIA A100", memory_free=40 * GIB),
    gpu(2, model=None, memory_free=None),
]


@pytest.mark.parametrize(
    ("need", "expected"),
    [
        (Need(1, model="a100"), [1]),
        (Need(1, min_memory=20 * GIB), [1]),
        (Need(3, min_memory=GIB), []),
        (Need(2, exclude=("0",)), [1, 2]),
        (Need(1, include=("2", "1")), [1]),
        (Need(2, include=("2", "1")), [2, 1]),
        (Need(1, include=()), []),
        (Need(1, cuda_bound_to=uuids(2)), [2]),
        (Need(2, leave_free=1), [0, 1]),
        (Need(2, leave_free=2), []),
    ],
)
def test_filters(need, expected):
    assert chosen(need, MIXED) == expected


def test_capabilities_compare_as_numbers_and_an_unknown_one_never_does():
    gpus = [gpu(n, capability=each) for n, each in enumerate([(8, 6), None, (12, 0), (10, 0)])]
    assert chosen(Need(3, min_capability=(8, 6)), gpus) == [0, 2, 3]
    assert chosen(Need(2, min_capability=(8, 9)), gpus) == [2, 3]
    assert choice(Need(2, min_capability=(10, 3)), gpus).explain().split(". ")[1:] == [
        "GPU 0: its compute capability is only 8.6",
        "GPU 1: its compute capability is unknown",
        "GPU 3: its compute capability is only 10.0",
    ]


def test_each_name_that_status_shows_gives_that_model_and_no_longer_one():
    names = ["A100-SXM4-40GB", "A10", "L40S", "L40", "L4", "RTX 2080 Ti", "RTX 2080", "TITAN RTX"]
    gpus = [gpu(n, model=f"NVIDIA {name}") for n, name in enumerate(names)]
    for status in assess(gpus, [], Rules(0)):
        assert choice(Need(1, model=status.model), gpus).candidates == [status.gpu]
    assert [chosen(Need(1, model=text), gpus) for text in ("sxm", "Titan RTX")] == [[0], [7]]


def test_the_memory_policy_takes_the_emptiest():
    assert chosen(Need(2), MIXED, policy="memory") == [1, 0]


def test_sharing_makes_up_a_shortfall_with_the_least_loaded():
    gpus = [busy(0, used=4 * GIB), busy(1, used=2 * GIB), gpu(2)]
    assert chosen(Need(1, share=True), gpus) == [2]
    assert chosen(Need(2, share=True), gpus) == [2, 1]
    assert chosen(Need(3, share=True, min_memory=13 * GIB), gpus) == []


@pytest.mark.parametrize(
    ("share", "other", "expected"),
    [
        (True, claim(0, shared=True), [0]),
        (False, claim(0, shared=True), []),
        (True, claim(0), []),
        (True, claim(0, shared=True, parents=("local-0.b-7-1",)), []),
        (True, JobClaim("slurm", "7", ProcessId(41, 1), uuids(0), shared=True), [0]),
    ],
)
def test_claims_share_only_if_both_ask_and_are_at_one_level(share, other, expected):
    assert chosen(Need(1, share=share), node(1), [other]) == expected


def test_a_gpu_in_exclusive_mode_is_not_shared():
    assert chosen(Need(1, share=True), [gpu(0, exclusive=True)], [claim(0, shared=True)]) == []


def test_a_waiter_keeps_only_what_it_needs():
    assert chosen(Need(1), node(3), waiters=[waiter(2, 0, 1, 2)]) == [2]
    assert chosen(Need(1), node(3), waiters=[waiter(1, 0, 1), waiter(1, 0, 1)]) == [2]
    assert chosen(Need(1), node(1), waiters=[waiter(1, 0, min_memory=20 * GIB)]) == [0]


def test_a_waiter_that_is_still_short_keeps_new_sharers_off():
    claims = [claim(0, shared=True)]
    assert chosen(Need(1, share=True), node(2), claims, waiters=[waiter(2, 0, 1)]) == []
    assert chosen(Need(1, share=True), node(2), claims, waiters=[waiter(1, 0, 1)]) == [0]


def test_a_shortage_gives_each_gpus_reason():
    job = JobClaim("sge", "7.1", ProcessId(41, 1), uuids(0), user="alice")
    gpus = [gpu(0), gpu(1, fault="it is unhealthy"), gpu(2), gpu(3), gpu(4)]
    shortage = choice(Need(3, exclude=("2",)), gpus, [job], waiters=[waiter(1, 3)])
    assert shortage.explain().split(". ") == [
        "3 GPUs needed, 1 available",
        "GPU 0: claimed by job 7.1 (alice)",
        "GPU 1: it is unhealthy",
        "GPU 2: not among those asked for",
        f"GPU 3: kept for pid 41 (train, {user_name(0)}), which has waited longer",
    ]
    assert [each.number for each in shortage.candidates] == [0, 3, 4]


@given(
    states=st.lists(
        st.sampled_from(["free", "busy", "unhealthy", "claimed", "shared"]), max_size=6
    ),
    count=st.integers(1, 6),
    share=st.booleans(),
    policy=st.sampled_from(POLICIES),
)
def test_any_node_gives_all_that_is_needed_or_nothing(states, count, share, policy):
    gpus = [
        busy(n) if state == "busy" else gpu(n, fault="unhealthy" if state == "unhealthy" else None)
        for n, state in enumerate(states)
    ]
    claims = [claim(n) for n, state in enumerate(states) if state == "claimed"]
    claims += [claim(n, shared=True) for n, state in enumerate(states) if state == "shared"]
    allowed = {"free", "busy", "shared"} if share else {"free"}
    usable = {n for n, state in enumerate(states) if state in allowed}

    numbers = chosen(Need(count, share=share), gpus, claims, policy)
    assert len(set(numbers)) == len(numbers) == (count if len(usable) >= count else 0)
    assert usable.issuperset(numbers)
