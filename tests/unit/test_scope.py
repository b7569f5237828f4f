"""Which GPUs a user's claim can reach, and what is in its way."""

import os

import pytest

from gpuclaim import schedulers
from gpuclaim.base import processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import RequestError
from gpuclaim.base.processes import ProcessId
from gpuclaim.claims.record import JobClaim, UserClaim
from gpuclaim.claims.user_ledger import UserLedger
from gpuclaim.config import Config
from gpuclaim.user_claims import scope
from tests.unit.nodes import NO_SUCH_PID, busy, gpu, node, uuids

pytestmark = pytest.mark.usefixtures("root")

ME = processes.user_name(os.geteuid())


def find(gpus, exclude=(), **environment):
    environment["CUDA_DEVICE_ORDER"] = "PCI_BUS_ID"
    reach = scope.inherited_gpus(environment, gpus, Deadline(0))
    return scope.find(environment, reach, Config(exclude=exclude))


def states(gpus, claims=(), **where):
    return {s.gpu.number: s.state for s in find(gpus, **where).statuses(gpus, claims)}


def added(ledger, claim):
    ledger.folder.prepare()
    ledger.add(claim._replace(created=1.0))
    return claim


def job_claim(*numbers, user=ME, owner=None, **details):
    claim = JobClaim(
        "sge", "7.1", owner or processes.current().id, uuids(*numbers), user, **details
    )
    return added(schedulers.job_ledger(), claim)


def test_a_workstation_offers_all_but_what_the_site_excludes():
    assert states(node(2), exclude=("0",)) == {0: "unavailable", 1: "free"}


def test_an_inherited_list_limits_the_reach():
    assert states(node(3), CUDA_VISIBLE_DEVICES="2,1") == {1: "free", 2: "free"}
    assert states(node(3), CUDA_VISIBLE_DEVICES="") == {}


def test_outside_a_job_a_schedulers_node_offers_only_what_it_keeps_back():
    schedulers.job_ledger().folder.prepare()
    assert states(node(2), exclude=("1",)) == {1: "free"}
    with pytest.raises(RequestError, match="`qsub -l gpu=N` or `srun --gres=gpu:N`"):
        find(node(2), CUDA_VISIBLE_DEVICES="0")


def test_a_slurm_job_without_a_claim_has_the_gpus_that_slurm_gave_it():
    schedulers.job_ledger().folder.prepare()
    assert states(node(2), SLURM_JOB_ID="7", CUDA_VISIBLE_DEVICES="1") == {1: "free"}


def test_inside_a_job_its_holder_is_not_in_the_way():
    job, gpus = job_claim(0, 1), [busy(0), gpu(1), gpu(2)]
    assert states(gpus, GPUCLAIM_CLAIM=job.id) == {0: "busy", 1: "free"}
    schedulers.job_ledger().set_helper(job, "holder", ProcessId(NO_SUCH_PID, 1))
    assert states(gpus, GPUCLAIM_CLAIM=job.id) == {0: "free", 1: "free"}


def test_inside_a_shared_job_nobodys_work_is_in_the_way():
    assert states([busy(0)], GPUCLAIM_CLAIM=job_claim(0, shared=True).id) == {0: "free"}


def test_another_users_job_cannot_be_named_as_the_parent():
    with pytest.raises(RequestError, match="belong to its scheduler"):
        find(node(1), GPUCLAIM_CLAIM=job_claim(0, user="someone else").id)


def test_a_container_that_hides_the_ledger_goes_by_the_jobs_variables():
    variables = {"GPUCLAIM_CLAIM": "sge-7.1-41-1", "GPUCLAIM_UUIDS": gpu(1).uuid}
    assert states([gpu(0), busy(1)], **variables) == {1: "free"}


def test_a_container_with_pids_of_its_own_cannot_tell_the_holder_from_other_work():
    job = job_claim(0, owner=ProcessId(NO_SUCH_PID, 1))
    assert states([busy(0)], GPUCLAIM_CLAIM=job.id) == {0: "free"}


@pytest.mark.parametrize("outer", ["sge-7.1-41-1", "local-0.ab.1x2-41-1"])
def test_a_hidden_holder_is_not_in_the_way_at_any_depth(outer):
    variables = {"GPUCLAIM_CLAIM": outer, "GPUCLAIM_UUIDS": gpu(0).uuid}
    assert not find([busy(0)], **variables).has_lost_its_parent([])
    inner = added(UserLedger(), UserClaim.new(uuids=uuids(0), parents=(outer,)))
    assert states([busy(0)], [inner], **variables) == {0: "claimed"}
    assert states([busy(0)], [inner], GPUCLAIM_CLAIM=inner.id) == {0: "free"}


def test_inside_a_claim_only_those_below_it_compete():
    outer = added(UserLedger(), UserClaim.new(uuids=uuids(0, 1)))
    inner = UserClaim.new(uuids=uuids(1), parents=(outer.id,))
    assert states(node(3), [outer, inner], GPUCLAIM_CLAIM=outer.id) == {0: "free", 1: "claimed"}
    assert states(node(3), [outer, inner]) == {0: "claimed", 1: "claimed", 2: "free"}


def test_once_its_parent_has_ended_a_claim_is_made_at_the_top():
    ledger = UserLedger()
    outer = added(ledger, UserClaim.new(uuids=uuids(0)))
    inside = find(node(2), GPUCLAIM_CLAIM=outer.id)
    assert not inside.has_lost_its_parent(ledger.read())
    ledger.end(outer, Deadline(0))
    assert inside.has_lost_its_parent(ledger.read())
    assert find(node(2), GPUCLAIM_CLAIM=outer.id).parents == ()
