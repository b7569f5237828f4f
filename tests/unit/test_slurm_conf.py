import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuclaim.base.errors import NotEnoughGpusError, RequestError, SchedulerError
from gpuclaim.schedulers.slurm import devices, hostlist
from gpuclaim.schedulers.slurm.conf import SlurmConf
from gpuclaim.schedulers.slurm.controller import read_grant
from tests.unit.nodes import gpu

NODE = [gpu(number, minor=minor) for number, minor in enumerate([2, 3, 0, 1])]


def conf(tmp_path, node="gpu02", **files):
    for name, text in {"slurm": "", **files}.items():
        (tmp_path / f"{name}.conf").write_bytes(text.encode())
    return SlurmConf(str(tmp_path / "slurm.conf"), node)


def test_host_lists():
    text = "n[08-10,7],r[1-2]c[1,3]-ib,login"
    names = "n08 n09 n10 n7 r1c1-ib r1c3-ib r2c1-ib r2c3-ib login".split()
    assert list(hostlist.expand(text)) == names
    assert all(hostlist.contains(text, name) for name in names)
    assert not any(hostlist.contains(text, name) for name in ("n8", "n07", "n100", "r1c2-ib", ""))


def test_gres_conf_as_sites_write_it(tmp_path):
    gres = (
        "\ufeff# Name=gpu File=/dev/nvidia9\r\n"
        "NodeName=gpu[03-09] Name=gpu File=/dev/nvidia[4-7]\r\n"
        'nodename=gpu[01-02] name=gpu \\\r\n  Type=a100 file="/dev/nvidia[3,1]"  # first\r\n'
        "Include more.conf\n"
        "Name=mps Count=200 File=/dev/nvidia[0-1]"
    )
    site = conf(tmp_path, gres=gres, more="Name=gpu File=/dev/nvidia0")
    assert (site.device_minors, site.autodetect, site.offers_shards) == ([3, 1, 0], "off", False)


def test_a_nodes_own_autodetect_outranks_the_default(tmp_path):
    gres = "NodeName=gpu02 AutoDetect=off\nAutoDetect=NVML"
    assert [conf(tmp_path, node, gres=gres).autodetect for node in ("gpu02", "x")] == [
        "off",
        "nvml",
    ]


@pytest.mark.parametrize(
    ("plugin", "setting", "confined"),
    [("task/affinity,task/cgroup", "YES", True), ("cgroup", "no", False), ("none", "yes", False)],
)
def test_devices_are_constrained_only_by_the_cgroup_plugin(tmp_path, plugin, setting, confined):
    site = conf(tmp_path, slurm=f"TaskPlugin={plugin}", cgroup=f"ConstrainDevices = {setting}")
    assert site.constrains_devices == confined


def test_an_include_loop_is_an_error(tmp_path):
    with pytest.raises(SchedulerError, match="includes itself"):
        _ = conf(tmp_path, slurm="Include slurm.conf").constrains_devices


@pytest.mark.parametrize(
    ("minors", "autodetect", "number"),
    [([1, 3], "off", 3), ([], "nvml", 0), ([1, 3], "nvml", 1), ([], "nvidia", 2)],
)
def test_which_gpu_slurm_counts_first(minors, autodetect, number):
    assert devices.by_device_file([0], minors, autodetect, NODE) == [NODE[number]]


def test_a_granted_gpu_that_is_absent():
    with pytest.raises(NotEnoughGpusError, match="does not show"):
        devices.by_device_file([0], [7], "off", NODE)
    with pytest.raises(NotEnoughGpusError, match="shows 4 GPUs"):
        devices.by_cuda_index([4], NODE)


def grant_line(gres, nodes="n[1-2]"):
    return f"\n     Nodes={nodes} CPU_IDs=0-1 Mem=0 GRES={gres}\n"


def test_grants_in_each_notation():
    mine = grant_line("gpu:a100:2(IDX:0,3),claim:a(CNT:1),claim:b(CNT:2),shard:3(1/2,2/2)")
    assert read_grant(mine + grant_line("", "n3"), "n2") == {"gpu": 2, "claim": 3, "shard": 3}


@given(
    st.lists(st.text() | st.sampled_from([grant_line(""), grant_line("claim(CNT:4)")]), min_size=2)
)
def test_no_text_around_the_real_line_changes_the_count(texts):
    description = texts[0] + grant_line("claim(CNT:1)") + "".join(texts[1:])
    with contextlib.suppress(RequestError):
        assert read_grant(description, "n1") == {"claim": 1}
