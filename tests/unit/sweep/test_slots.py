"""How a sweep slots its trials, with the real ledger and queue."""

import contextlib
import os

import pytest

from gpuclaim import config
from gpuclaim.base.errors import DriverError
from gpuclaim.claims.need import Need
from gpuclaim.claims.record import UserClaim, Waiter
from gpuclaim.claims.user_ledger import Queue, UserLedger
from gpuclaim.sweep.slots import GpuSlots
from gpuclaim.user_claims import claimant
from gpuclaim.user_claims.request import Request
from tests.unit.nodes import FakeProbe, gpu, node, uuids


@pytest.fixture
def probe(root, monkeypatch):
    made = FakeProbe(node(2))
    monkeypatch.setattr(claimant, "Probe", lambda: made)
    monkeypatch.setattr(config, "load", lambda: config.Config(holder="none", record_usage=False))
    monkeypatch.setattr(claimant, "OTHER_TOOLS_LOCKS", ())
    monkeypatch.setattr(os, "environ", {})
    return made


@pytest.fixture
def sweep(probe):
    """A function that returns a new sweep's slots."""

    def start(per_gpu=1, **need):
        entered = stack.enter_context(claimant.Claimant(Request(Need(1, **need)), "sweep"))
        slots = GpuSlots(entered, per_gpu)
        stack.callback(slots.release_all)
        return slots

    with contextlib.ExitStack() as stack:
        yield start


def gpu_of(slot):
    return slot and slot.variables["CUDA_VISIBLE_DEVICES"]


def take(slots, count):
    return [gpu_of(slots.take()) for _ in range(count)]


def test_trials_spread_before_they_share(sweep):
    assert take(sweep(per_gpu=2), 5) == ["0", "1", "0", "1", None]


def test_a_gpu_in_exclusive_mode_has_one_slot(sweep, probe):
    probe.gpus = [gpu(0, exclusive=True), gpu(1)]
    assert take(sweep(per_gpu=2), 4) == ["0", "1", "1", None]


@pytest.mark.parametrize(("gib", "trials"), [(2, 4), (6, 2), (9, 1)])
def test_a_gpu_takes_no_more_trials_than_their_memory_allows(sweep, probe, gib, trials):
    probe.gpus = [gpu(0, memory_free=16 << 30)]
    assert take(sweep(per_gpu=4, min_memory=gib << 30), trials + 1) == [*["0"] * trials, None]


def test_a_trial_that_must_be_alone_waits_for_a_gpu_and_keeps_others_off_it(sweep):
    slots = sweep(per_gpu=3)
    first, second, third = (slots.take() for _ in range(3))
    assert list(map(slots.had_company, (first, second, third))) == [True, False, True]
    assert slots.take(alone=True) is None
    slots.give_back(second)
    alone = slots.take(alone=True)
    assert (gpu_of(alone), alone.may_share) == ("1", False)
    assert take(slots, 2) == ["0", None]


def test_each_trial_has_a_claim_within_the_sweeps(sweep):
    slot = sweep().take()
    outer, inner = UserLedger().live()
    assert inner.parents == (outer.id,)
    assert slot.variables["GPUCLAIM_CLAIM"] == inner.id


def test_a_slot_that_is_given_back_is_used_again_or_released(sweep):
    slots = sweep()
    first, second = slots.take(), slots.take()
    slots.give_back(second)
    assert take(slots, 2) == ["1", None]
    slots.give_back(first)
    slots.release_unused()
    assert {claim.uuids for claim in UserLedger().live()} == {uuids(1)}
    slots.release_all()
    assert UserLedger().live() == []


def test_a_gpu_that_becomes_unhealthy_gets_no_more_trials(sweep, probe):
    slots = sweep()
    first, _ = slots.take(), slots.take()
    probe.gpus = [gpu(0, fault="it is unhealthy"), gpu(1)]
    slots.give_back(first)
    assert slots.take() is None
    assert {claim.uuids for claim in UserLedger().live()} == {uuids(1)}


def test_a_waiter_is_handed_only_as_much_as_it_wants(sweep):
    slots = sweep()
    taken = [slots.take(), slots.take()]
    Queue().keep(Waiter(UserClaim.new(created=1.0), uuids(0, 1), wanted=1))
    for slot in taken:
        slots.give_back(slot)
    assert take(slots, 2) == ["1", None]


def test_a_sweep_queues_only_while_it_has_no_gpu(sweep):
    assert take(sweep(), 3) == ["0", "1", None]
    assert Queue().waiters() == []
    late = sweep()
    assert late.take() is None
    assert late.waiting_for.startswith("1 GPU needed, 0 available")
    assert [waiter.candidates for waiter in Queue().waiters()] == [uuids(0, 1)]


def test_a_sweep_that_leaves_gpus_free_never_queues(sweep):
    assert take(sweep(leave_free=1), 2) == ["0", None]
    assert sweep(leave_free=1).take() is None
    assert Queue().waiters() == []


def test_a_fault_of_the_driver_only_makes_the_sweep_wait(sweep, probe):
    slots = sweep()
    probe.gpus = DriverError("no answer")
    assert slots.take() is None
    assert slots.waiting_for == "no answer"


def test_a_sweep_that_shares_takes_each_gpu_once_and_lets_others_join(sweep):
    assert take(sweep(share=True), 3) == ["0", "1", None]
    assert take(sweep(share=True), 3) == ["0", "1", None]
    assert take(sweep(), 1) == [None]
