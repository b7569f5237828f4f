"""Which GPU a fault is put down to, and what is kept of it."""

import json

import pytest

from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import Problem
from gpuclaim.base.processes import ProcessId
from gpuclaim.claims import faults, usage
from gpuclaim.claims.faults import Fault
from gpuclaim.claims.record import JobClaim
from gpuclaim.node import hardware_faults, withheld
from gpuclaim.node.gpus import LOST, PROHIBITED, UNREADABLE, Gpu
from gpuclaim.node.withheld import Withheld
from gpuclaim.status.faults import with_lost_gpus
from tests.unit.nodes import gpu, uuids

(FIRST,) = uuids(0)


def claim(*numbers, job="7"):
    labels = {gpu(number).uuid: str(number) for number in numbers}
    return JobClaim("sge", job, ProcessId(9, 9), uuids(*numbers), "alice", labels=labels)


def lost(number, fault=LOST):
    return Gpu(number, fault=fault)


@pytest.mark.parametrize(
    ("node", "expected"),
    [
        ([gpu(0), lost(1)], None),
        ([lost(0), gpu(1)], LOST),
        ([gpu(0, fault=PROHIBITED)], None),
        ([lost(0, Problem(UNREADABLE)), lost(1)], None),
        ([gpu(1)], None),
    ],
    ids=["another is lost", "lost", "a setting", "it may be the other", "hidden"],
)
def test_only_a_gpu_that_is_provably_broken_is_blamed(node, expected):
    assert hardware_faults.after_work([FIRST], node, [], Deadline(0)).get(FIRST) == expected


def test_each_lost_gpu_is_shown_at_its_own_index():
    gpus, _ = with_lost_gpus([lost(0), gpu(1), lost(2), lost(3)], [claim(3), claim(2, 1)], [])
    assert [each.uuid for each in gpus] == ["", *uuids(1, 2, 3)]


def test_a_lost_gpu_is_found_where_nvml_has_another_order():
    gpus, _ = with_lost_gpus([gpu(1), lost(1)], [claim(0)], [])
    assert [each.uuid for each in gpus] == list(uuids(1, 0))


def test_the_slices_of_a_lost_gpu_are_shown_on_it():
    jobs = [claim()._replace(uuids=(f"MIG-{n}",), labels={f"MIG-{n}": f"1.{n}"}) for n in (0, 1)]
    gpus, shown_under = with_lost_gpus([lost(0), lost(1)], jobs, [])
    assert shown_under == {"MIG-0": gpus[1].uuid, "MIG-1": gpus[1].uuid}


@pytest.mark.parametrize(
    "change",
    [{"uuid": "GPU-other"}, {"blame": "you"}, {"kind": "x"}, {"times": -1}, {"cause": "x" * 999}],
)
def test_a_forged_fault_is_dropped(change):
    sound = Fault.of_xid(FIRST, "0", 48)
    content = json.dumps({usage.FAULTS: [sound._replace(**change), sound]}).encode()
    assert usage.decode_faults(content, claim(0)) == [sound]


def test_a_programs_many_faults_do_not_push_out_the_hardwares(root):
    faults.keep(claim(0), [Fault.of_xid(FIRST, "0", 48)])
    faults.keep(claim(0), [Fault.of_xid(FIRST, "0", 79)._replace(time=0.0)])
    for job in range(300):
        faults.keep(claim(0, job=str(job)), [Fault.of_xid(FIRST, "0", 31)])
    kept = [each.fault.xid for each in faults.of_ended_jobs()]
    assert (kept.count(48), kept.count(79), kept.count(31)) == (1, 0, 200)


def test_a_reboot_or_damage_voids_a_withheld_gpu(tmp_path):
    listed = Withheld(str(tmp_path))
    for uuid in uuids(0, 1, 2):
        listed.add(uuid, withheld.fault("no"))
    second, third = (tmp_path / uuid for uuid in uuids(1, 2))
    second.write_text(json.dumps({**json.loads(second.read_text()), "boot": "an earlier one"}))
    third.write_text("[")
    found = [each.fault for each in listed.applied_to([gpu(0), gpu(1), gpu(2)])]
    assert found == [withheld.fault("no"), None, None]
