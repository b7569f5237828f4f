"""A job's `config`, written by hand in the order of each flavour's execd."""

import os

import pytest

from gpuclaim.base.errors import RequestError
from gpuclaim.base.processes import Process
from gpuclaim.schedulers.sge.spool import Spool


@pytest.fixture
def spool(tmp_path, monkeypatch):
    def make(config, folder="7.1"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "config").write_text(config)
        monkeypatch.chdir(tmp_path / folder)
        return Spool(Process.find(os.getpid()), None)

    return make


@pytest.mark.parametrize(
    ("config", "group"),
    [
        ("add_grp_id=20001\nstdout_path=x\nadd_grp_id=5\n", 20001),
        ("sge_root=/opt/ocs\nsge_cell=default\nusage_collection=1\nadd_grp_id=20002\n", 20002),
        ("sge_root=/opt/ocs\nadd_grp_id=0\njob_arg1=\nadd_grp_id=5\n", None),
    ],
)
def test_the_group_id_is_the_first_one_wherever_it_stands(spool, config, group):
    assert spool(config).group_id == group


@pytest.mark.parametrize(("allowed", "isolated"), [("", False), ("/dev/nvidia1=rw", True)])
def test_device_isolation_is_noticed(spool, allowed, isolated):
    assert spool(f"devices_allow={allowed}\n").isolates_devices == isolated


@pytest.mark.parametrize(
    ("config", "bound"),
    [
        ("binding=NULL\n", False),
        ("binding=linear:1:0,0:Sc\n", True),
        ("binding_instance=NONE\nbinding_to_use=NONE\n", False),
        ("binding_instance=set\nbinding_to_use=ScC\n", True),
    ],
)
def test_a_binding_is_noticed(spool, config, bound):
    assert spool(config).has_binding == bound


@pytest.mark.parametrize(
    ("config", "slots"),
    [("", 1), ("host_slots=4\n", 4), ("host_slots=4\njob_arg1=\nhost_slots=1\nhost_slots=x\n", 4)],
)
def test_an_argument_cannot_lower_the_cores_that_a_job_needs(spool, config, slots):
    assert spool(config).most_slots == slots


def test_a_tasks_folder_names_its_job(spool):
    task = spool("host_slots=2\n", "7.3/1.node2")
    assert (task.job_and_task, task.slots_here) == ("7.3", 2)


def test_an_argument_cannot_add_slots(spool):
    with pytest.raises(RequestError, match="imitate host_slots"):
        _ = spool("job_arg1=\nhost_slots=8\nhost_slots=2\n", "7.1/1.node2").slots_here
