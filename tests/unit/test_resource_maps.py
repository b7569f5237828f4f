"""What the doctor says of the ids in a host's RSMAP."""

import pytest

from gpuclaim.admin.node_setup import NodeFacts
from gpuclaim.admin.sge import offers_check
from gpuclaim.admin.sge.cell_state import Cell
from gpuclaim.config import Config
from tests.unit.nodes import gpu


@pytest.mark.parametrize(
    ("ids", "finding"),
    [
        ("gpu0 gpu1 gpu2", "ok: the RSMAP's ids name GPUs 0,1,2"),
        ("1 2 4", "fault: the RSMAP's id 4 names no GPU here"),
        ("left 1 2", "fault: the RSMAP's id left names no GPU here"),
        ("0-3", "fault: the RSMAP's id 3 names GPU 3, which is excluded or split"),
        ("0 1 gpu1", "fault: the RSMAP names GPU 1 more than once"),
        ("0 2", "warning: the RSMAP has no id for GPUs 1"),
    ],
)
def test_each_id_must_name_one_gpu_that_jobs_may_have(ids, finding):
    cell = Cell()
    cell.exec_hosts = {"node1": {"complex_values": f"gpu=4({ids})"}}
    cell.nodes["node1"] = NodeFacts(snapshot=tuple(map(gpu, range(4))))
    found = offers_check.of_resource_map(
        "node1", Config(complex_type="rsmap", exclude=("3",)), cell
    )
    assert f"{found.level}: {found.message}" == finding
