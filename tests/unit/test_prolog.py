"""The prolog's decisions, with the real ledger, history and log, and a scripted scheduler."""

import json

import pytest

from gpuclaim import schedulers
from gpuclaim.base import processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import (
    DriverError,
    DriverStartingError,
    OtherHostError,
    ProbeError,
    Problem,
    RequestError,
    SchedulerError,
)
from gpuclaim.base.processes import ProcessId
from gpuclaim.claims.need import Need
from gpuclaim.claims.record import JobClaim
from gpuclaim.config import Config
from gpuclaim.lifecycle import epilog
from gpuclaim.lifecycle.prolog import Prolog
from gpuclaim.node import probe
from gpuclaim.node.gpus import NO_FABRIC, SPLIT, UNREADABLE, Gpu
from gpuclaim.node.names import NO_GPUS, select_named
from gpuclaim.schedulers.adapter import (
    DRAIN,
    IGNORE,
    REFUSE,
    WARN,
    Adapter,
    CannotRequeueError,
    Demand,
    SchedulerChoice,
)
from tests.unit.nodes import NO_SUCH_PID, FakeProbe, busy, gpu, node, uuids

pytestmark = pytest.mark.usefixtures("root")

STARTED, REQUEUED, FAILED = 0, 99, 100
SETTINGS = Config(holder="none", record_usage=False, wait=0, max_rounds=3, deadline=3600)


class Scripted(Adapter):
    """A scheduler that gives the `answers` in turn, and notes what it is told."""

    node = "node1"

    def __init__(self, *answers, job="7", owner=None, over=(), requeues=True, drains=False):
        self.job = JobClaim("scripted", job, owner or processes.current().id, user="alice")
        self.answers, self.over, self.requeues = list(answers), over, requeues
        self.drains, self.variables, self.said, self.drained_for = drains, None, None, None

    def demand(self, deadline):
        if isinstance(answer := self.answers.pop(0), Exception):
            raise answer
        may_drain = self.drains or isinstance(answer, SchedulerChoice)
        return Demand(self.job, answer, drain=self.drain if may_drain else None)

    def ended(self, claims, deadline):
        return [claim for claim in claims if claim.job in self.over]

    def admit(self, variables, warning, limits):
        self.variables, self.said = variables, warning

    def requeue(self, reason, needs_other_hosts, deadline):
        if not self.requeues:
            raise CannotRequeueError
        self.said = reason
        return REQUEUED

    def fail(self, reason, request_is_at_fault):
        self.said = reason
        return FAILED

    def drain(self, reason, deadline):
        self.drained_for = reason
        return True

    def owns(self, claim):
        return claim.job == self.job.job

    def clean_up(self):
        pass


def run(adapter, gpus, **settings):
    config = SETTINGS._replace(**settings)
    end = Deadline(config.deadline)
    return Prolog(adapter, schedulers.job_ledger(), FakeProbe(gpus), config, end).run()


def claimed():
    return {claim.job: claim.uuids for claim in schedulers.job_ledger().read()}


def granted(*names, **rules):
    return SchedulerChoice(lambda node, _: select_named(names, node), **rules)


def history(root):
    lines = (root / "var/lib/gpuclaim/history.jsonl").read_text().splitlines()
    return [(line["job"], line["end_is_upper_bound"]) for line in map(json.loads, lines)]


def test_a_job_gets_the_first_free_gpus_and_the_log_names_those_passed_over(root):
    adapter = Scripted(Need(2))
    assert run(adapter, [busy(0), gpu(1), gpu(2), gpu(3)]) == STARTED
    assert adapter.variables["CUDA_VISIBLE_DEVICES"] == "1,2"
    assert adapter.variables["GPUCLAIM_CLAIM"] == adapter.job.id
    assert claimed() == {"7": uuids(1, 2)}
    assert "passed over GPU 0: in use by" in (root / "var/log/gpuclaim.log").read_text()


def test_a_job_without_gpus_needs_no_driver():
    adapter = Scripted(Need(0))
    assert run(adapter, DriverError("no driver")) == STARTED
    assert adapter.variables == NO_GPUS


def test_a_second_prolog_for_one_job_replaces_its_claim():
    for count in (2, 1):
        assert run(Scripted(Need(count)), node(2)) == STARTED
    assert claimed() == {"7": uuids(0)}


@pytest.mark.parametrize("gpus", [node(1), DriverError("no driver")])
def test_a_fault_of_the_node_requeues_a_job_until_its_attempts_are_used_up(gpus):
    attempts = [run(Scripted(Need(2)), gpus) for _ in range(4)]
    assert attempts == [REQUEUED, REQUEUED, FAILED, REQUEUED]
    assert claimed() == {}


def test_a_claim_that_is_taken_back_is_in_no_history(root):
    def fail(by_uuid):
        raise OtherHostError("on node2, no GPU is free")

    adapter = Scripted()
    adapter.demand = lambda deadline: Demand(adapter.job, Need(1), claim_on_other_hosts=fail)
    assert run(adapter, node(1)) == REQUEUED
    assert claimed() == {}
    assert not (root / "var/lib/gpuclaim/history.jsonl").exists()
    assert "took back uuids=" in (root / "var/log/gpuclaim.log").read_text()


def test_the_claim_of_a_jobs_earlier_run_is_in_the_history(root):
    run(Scripted(Need(1), owner=ProcessId(NO_SUCH_PID, 1)), node(1))
    assert run(Scripted(Need(1)), node(1)) == STARTED
    assert history(root) == [("7", True)]


def test_a_start_resets_the_attempts():
    outcomes = [run(Scripted(Need(2)), node(count)) for count in (1, 1, 2, 1, 1)]
    assert outcomes == [REQUEUED, REQUEUED, STARTED, REQUEUED, REQUEUED]


def test_a_job_that_cannot_be_requeued_is_refused_with_the_shortage():
    adapter = Scripted(Need(2), requeues=False)
    assert run(adapter, node(1)) == FAILED
    assert adapter.said == "on node1, 2 GPUs needed, 1 available"


def test_a_fault_of_the_request_refuses_the_job_at_once():
    adapter = Scripted(RequestError("ask for\nwhole GPUs"))
    assert run(adapter, node(1)) == FAILED
    assert adapter.said == r"ask for\nwhole GPUs"


def test_a_scheduler_that_fails_once_is_asked_again():
    assert run(Scripted(SchedulerError("busy"), Need(1)), node(1), wait=600) == STARTED


def test_a_claim_in_doubt_goes_only_on_the_schedulers_word(root):
    run(Scripted(Need(1), job="1", owner=ProcessId(NO_SUCH_PID, 1)), node(1))
    assert run(Scripted(Need(1)), node(1)) == REQUEUED
    assert run(Scripted(Need(1), over=["1"]), node(1)) == STARTED
    assert history(root) == [("1", True)]


def test_the_epilog_ends_only_its_own_claim(root):
    for job in "12":
        run(Scripted(Need(1), job=job), node(2))
    epilog.run(
        Scripted(job="1"), schedulers.job_ledger(), FakeProbe(node(2)), SETTINGS, Deadline(60)
    )
    assert claimed() == {"2": uuids(1)}
    assert history(root) == [("1", False)]
    assert len(list(root.glob("var/lib/gpuclaim/claims.*/*"))) == 1


def test_granted_gpus_are_adopted_in_the_schedulers_order():
    assert run(Scripted(granted("2", "0")), node(3)) == STARTED
    assert claimed() == {"7": uuids(2, 0)}


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({}, {}, ["1"]),
        ({"shared": True}, {}, ["1"]),
        ({}, {"shared": True}, ["1"]),
        ({"shared": True}, {"shared": True}, ["1", "2"]),
        ({}, {"overrides_ledger": True}, ["2"]),
    ],
)
def test_two_jobs_that_are_granted_one_gpu(first, second, expected):
    run(Scripted(granted("0", **first), job="1"), node(1))
    assert run(Scripted(granted("0", **second), job="2"), node(1)) == (
        STARTED if "2" in expected else REQUEUED
    )
    assert list(claimed()) == expected


BUSY, UNHEALTHY, MISSING = [busy(0)], [gpu(0, fault="it is unhealthy")], []
WAKING, LOST = [Gpu(1, fault=probe._WAKING)], [Gpu(1, fault="it has fallen off the bus")]
IN_MIG, MISREAD = [gpu(0, mig=True, fault=SPLIT)], [gpu(0, fault=Problem(f"{UNREADABLE} (a bug)"))]


@pytest.mark.parametrize(
    ("gpus", "rule", "status", "has_claim", "drains", "says"),
    [
        (BUSY, {"on_busy": IGNORE}, STARTED, True, False, ""),
        (BUSY, {"on_busy": WARN}, STARTED, True, False, "GPU 0: in use by"),
        (BUSY, {"on_busy": REFUSE}, REQUEUED, False, False, "GPU 0: in use by"),
        (BUSY, {"on_busy": DRAIN}, REQUEUED, False, True, "GPU 0: in use by"),
        (UNHEALTHY, {"on_unhealthy": WARN}, STARTED, True, False, "it is unhealthy"),
        (UNHEALTHY, {"on_unhealthy": REFUSE}, REQUEUED, False, False, "it is unhealthy"),
        (UNHEALTHY, {"on_unhealthy": DRAIN}, REQUEUED, False, True, "it is unhealthy"),
        (MISSING, {"on_mismatch": WARN}, STARTED, False, False, "not on this node"),
        (MISSING, {"on_mismatch": DRAIN}, REQUEUED, False, True, "not on this node"),
        (MISSING, {"on_unhealthy": DRAIN}, REQUEUED, False, False, "not on this node"),
        (LOST, {"on_unhealthy": DRAIN}, REQUEUED, False, True, "not on this node"),
        (IN_MIG, {"on_unhealthy": DRAIN}, REQUEUED, False, False, "split"),
        (MISREAD, {"on_unhealthy": DRAIN}, REQUEUED, False, False, "a bug"),
        (WAKING, {"on_unhealthy": DRAIN}, REQUEUED, False, False, "not on this node"),
        (DriverError("hung"), {"on_unhealthy": WARN}, STARTED, False, False, "hung"),
        (DriverError("hung"), {"on_unhealthy": REFUSE}, REQUEUED, False, False, "hung"),
        (DriverError("hung"), {"on_unhealthy": DRAIN}, REQUEUED, False, True, "hung"),
        (DriverStartingError("slow"), {"on_unhealthy": DRAIN}, REQUEUED, False, False, "slow"),
    ],
)
def test_the_sites_rule_for_a_granted_gpu_that_is_amiss(
    gpus, rule, status, has_claim, drains, says
):
    adapter = Scripted(granted("0", **rule))
    assert run(adapter, gpus) == status
    assert bool(claimed()) == has_claim
    assert bool(adapter.drained_for) == drains
    assert says in adapter.said if says else not adapter.said


@pytest.mark.parametrize(
    ("gpus", "settings", "drains"),
    [
        (UNHEALTHY, {}, True),
        (DriverError("hung"), {}, True),
        (BUSY, {}, False),
        ([*UNHEALTHY, busy(1)], {}, False),
        ([gpu(0, mig=True, fault="it is in MIG mode")], {}, False),
        (UNHEALTHY, {"exclude": ("0",)}, False),
        (WAKING, {}, False),
        (MISREAD, {}, False),
        ([gpu(0, bus_id="")], {"exclude": ("0000:3B:00.0",)}, False),
        (DriverStartingError("slow"), {}, False),
    ],
)
def test_only_ill_health_makes_a_shortage_drain_the_node(gpus, settings, drains):
    adapter = Scripted(Need(1), drains=True)
    assert run(adapter, gpus, **settings) == REQUEUED
    assert bool(adapter.drained_for) == drains


def test_an_unhealthy_gpu_drains_the_node_once_other_jobs_have_the_sound_ones():
    gpus, first, second = (
        [*UNHEALTHY, gpu(1)],
        *(Scripted(Need(1), job=n, drains=True) for n in "12"),
    )
    assert (run(first, gpus), first.drained_for) == (STARTED, None)
    assert (run(second, gpus), second.drained_for) == (REQUEUED, "GPU 0: it is unhealthy")


@pytest.mark.parametrize(("since_boot", "drains"), [(60, False), (3600, True)])
def test_a_fabric_has_time_to_start_after_a_boot(monkeypatch, since_boot, drains):
    monkeypatch.setattr("time.clock_gettime", lambda clock: since_boot)
    for need in (Need(1), granted("0", on_unhealthy=DRAIN)):
        adapter = Scripted(need, drains=True)
        assert run(adapter, [gpu(0, fault=NO_FABRIC)]) == REQUEUED
        assert bool(adapter.drained_for) == drains


def test_a_grant_of_no_whole_gpu_starts_without_a_claim():
    assert run(Scripted(granted()), node(1)) == STARTED
    assert run(Scripted(None), DriverError("no driver")) == STARTED
    assert claimed() == {}


def test_a_job_starts_without_a_claim_if_its_grant_cannot_be_read(root):
    def select(node, deadline):
        raise SchedulerError("no list")

    assert run(Scripted(SchedulerChoice(select, overrides_ledger=True)), node(1)) == STARTED
    assert "starts without a claim: no list" in (root / "var/log/gpuclaim.log").read_text()


@pytest.mark.parametrize(("overrides_ledger", "expected"), [(True, STARTED), (False, FAILED)])
def test_an_unusable_ledger_stops_a_job_only_if_nothing_else_keeps_jobs_apart(
    root, overrides_ledger, expected
):
    (root / "run/gpuclaim").mkdir()
    (root / "run/gpuclaim").chmod(0o777)
    assert run(Scripted(granted("0", overrides_ledger=overrides_ledger)), node(1)) == expected


def test_a_job_is_never_failed_for_gpus_that_other_jobs_have():
    run(Scripted(Need(1), job="1"), node(2))
    assert [run(Scripted(Need(2)), node(2)) for _ in range(5)] == [REQUEUED] * 5


def test_an_unhealthy_node_fails_three_jobs_and_then_only_requeues_jobs():
    outcomes = [run(Scripted(Need(1), job=str(n)), UNHEALTHY, max_rounds=1) for n in range(5)]
    assert outcomes == [FAILED] * 3 + [REQUEUED] * 2


def test_a_fault_of_the_probe_itself_drains_no_node():
    for need in (Need(1), granted("0", on_unhealthy=DRAIN)):
        adapter = Scripted(need, drains=True)
        assert run(adapter, ProbeError("no module")) == REQUEUED
        assert adapter.drained_for is None
