"""The chooser's rules for shares, and for models that a scheduler has counted."""

import json

from hypothesis import given
from hypothesis import strategies as st

from gpuclaim.base.processes import ProcessId
from gpuclaim.claims.availability import SHARE, Rules, assess
from gpuclaim.claims.choice import choose
from gpuclaim.claims.need import Need
from gpuclaim.claims.policies import Policy
from gpuclaim.claims.record import JobClaim, Part, decode_job_claim
from tests.unit.nodes import GIB, busy, gpu, node, uuids

A_SHARE = Need(1, share=True, allocation_type=SHARE)
MIXED = [gpu(0, model="V100"), gpu(1, model="V100"), gpu(2, model="A100"), gpu(3, model="A100")]


def job(number, fraction=None, shared=False):
    parts = (Part(*uuids(number), fraction),) if fraction else ()
    return JobClaim(
        "sge", "1.1", ProcessId(9, 1), uuids(number), shared=shared or bool(parts), parts=parts
    )


def choice(need, gpus, claims=(), shared=(), count=4):
    rules = Rules(0, shared_gpus=tuple(map(str, shared)), shares_per_gpu=count)
    return choose(need, assess(gpus, claims, rules), Policy("pci", {}))


def chosen(*arguments, **settings):
    return [each.number for each in choice(*arguments, **settings).gpus]


@given(st.integers(1, 4), st.integers(1, 64))
def test_shares_go_round_the_gpus_until_all_are_booked(gpus, count):
    claims = []
    while (made := choice(A_SHARE, node(gpus), claims, range(gpus), count)).gpus:
        assert made.gpus[0].number == len(claims) % gpus
        assert made.parts[0].memory == 16 * GIB // count
        claims.append(job(made.gpus[0].number, made.parts[0].fraction))
    assert len(claims) == gpus * count


def test_shares_and_other_claims_never_meet_even_when_the_settings_change():
    assert chosen(A_SHARE, node(1), [job(0)], shared=[0]) == []
    assert chosen(A_SHARE, node(1), [job(0, shared=True)], shared=[0]) == []
    assert chosen(Need(1), node(1), shared=[0]) == []
    assert chosen(Need(1, share=True), node(1), [job(0, 1 / 4)]) == []


def test_larger_shares_from_before_a_change_count_for_what_they_are():
    assert chosen(A_SHARE, node(1), [job(0, 1 / 2), job(0, 1 / 4)], shared=[0]) == [0]
    assert chosen(A_SHARE, node(1), [job(0, 1 / 2), job(0, 1 / 2)], shared=[0]) == []


def test_no_share_beside_an_outsider_or_a_job_in_exclusive_mode():
    assert chosen(A_SHARE, [busy(0)], shared=[0]) == []
    assert chosen(A_SHARE, [gpu(0, exclusive=True)], [job(0, 1.0)], shared=[0]) == []


def test_a_damaged_share_counts_as_the_whole_gpu():
    claim = job(0, 1 / 4)._replace(created=1.0)
    assert decode_job_claim(claim.id, claim.uuids, claim.encode()) == claim
    for parts in (7, [7], [{"uuid": "x"}], [{"uuid": claim.uuids[0], "fraction": -1.0}]):
        damaged = json.dumps({**json.loads(claim.encode()), "parts": parts})
        found = decode_job_claim(claim.id, claim.uuids, damaged)
        assert chosen(A_SHARE, node(1), [found], shared=[0]) == []


def test_a_job_gets_the_models_that_were_counted_or_waits_for_them():
    assert chosen(Need(3, counted_models=("a100", "v100", "a100")), MIXED) == [2, 3, 0]
    short = choice(Need(1, counted_models=("a100",)), MIXED, [job(2), job(3)])
    assert short.gpus == []
    assert "GPU 0: the job's queue has no v100" in short.explain()


def test_another_model_stands_in_for_an_unhealthy_one_unless_the_job_named_it():
    gpus = [*MIXED[:2], *(each._replace(fault="unhealthy") for each in MIXED[2:])]
    assert chosen(Need(1, counted_models=("a100",)), gpus) == [0]
    assert chosen(Need(1, counted_models=("a100",), patterns=("a100",)), gpus) == []


def test_a_guess_at_a_model_holds_while_a_lost_gpu_may_be_that_one():
    statuses = assess([*MIXED[:2], gpu(2, fault="it is lost")], [], Rules(0))
    typed, sites_word = Need(1, patterns=("a100",)), Need(1, patterns=("volta",))
    assert Need(1, guess=typed).as_meant_on(statuses) == typed
    assert not Need(1, guess=sites_word).as_meant_on(statuses).patterns
    assert not Need(1, guess=typed).as_meant_on(statuses[:2]).patterns
