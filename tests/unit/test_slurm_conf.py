import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuclaim.base.errors import RequestError, SchedulerError
from gpuclaim.schedulers.slurm import gres, hostlist
from gpuclaim.schedulers.slurm.conf import SlurmConf
from gpuclaim.schedulers.slurm.controller import read_grant
from gpuclaim.schedulers.slurm.gres import Gres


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
    text = (
        "\ufeff# AutoDetect=nvml\r\n"
        "NodeName=gpu[03-09] Name=shard Count=8\r\n"
        'nodename=gpu[01-02] \\\r\n  name="mps" Count=200  # first\r\n'
        "Include more.conf"
    )
    site = conf(tmp_path, gres=text, more="Name=nic")
    assert [site.offers(name) for name in ("shard", "mps", "nic")] == [False, True, True]
    assert not site.autodetects


def test_an_include_by_the_clusters_name_reads_only_that_clusters_file(tmp_path):
    slurm = "ClusterName=Lab\nInclude %c.conf"
    site = conf(tmp_path, slurm=slurm, lab="PrologFlags=Contain", other="PrivateData=jobs")
    assert site.has_extern_step
    assert not site.hides_jobs


def test_a_requeued_job_waits_until_slurmd_has_forgotten_its_credential(tmp_path):
    assert conf(tmp_path).requeue_delay == 130
    assert conf(tmp_path, slurm="AuthInfo=socket=/run/munge,cred_expire=20").requeue_delay == 30


def test_a_nodes_own_autodetect_outranks_the_default(tmp_path):
    gres = "NodeName=gpu02 AutoDetect=off\nAutoDetect=NVML"
    assert not conf(tmp_path, "gpu02", gres=gres).autodetects
    assert conf(tmp_path, "other", gres=gres).autodetects


def test_a_change_to_an_included_file_counts(tmp_path):
    site = conf(tmp_path, gres="Include more.conf", more="")
    assert site.changed_at == (tmp_path / "more.conf").stat().st_ctime


@pytest.mark.parametrize(
    ("line", "expected"),
    [("required /usr/lib/spank_pyxis.so a=1", True), ("#required spank_pyxis.so", False)],
)
def test_pyxis_in_a_plugin_list_of_any_name(tmp_path, line, expected):
    site = conf(tmp_path, slurm=f"PlugStackConfig={tmp_path}/Plugins.conf", Plugins=line)
    assert site.has_pyxis == expected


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


def grant_line(listed, nodes="n[1-2]"):
    return f"\n     Nodes={nodes} CPU_IDs=0-1 Mem=0 GRES={listed}\n"


def test_grants_in_each_notation():
    mine = grant_line("gpu:a100:2(IDX:0,3),claim:a(CNT:1),claim:b(CNT:2),shard:3(1/2,2/2)")
    assert read_grant(mine + grant_line("", "n3"), "n2") == [
        Gres("gpu", "a100", 2, (0, 3)),
        Gres("claim", "a", 1),
        Gres("claim", "b", 2),
        Gres("shard", "", 3, (0, 1), per_device=2),
    ]


def test_amounts_that_slurm_has_shortened():
    line = grant_line("shard:2K(IDX:0),bandwidth:lustre(CNT:1M)")
    assert [each.amount for each in read_grant(line, "n1")] == [2048, 1 << 20]


@pytest.mark.parametrize(
    ("text", "types"),
    [
        ("gres:gpu:2", ["", ""]),
        ("gres/gpu:a100:2,gres/nic:1", ["a100", "a100"]),
        ("gres/nic:1,gres/gpu", [""]),
        ("gpu:a100", ["a100"]),
        ("gres/gpu:0", []),
        ("gres/gpumem:4", []),
        ("N/A", []),
        ("(null)", []),
        ("gres/gpu:a100=2", ["a100", "a100"]),
        ("gpu:1g.5gb:1(S:0-1),gpu:no_consume:1(S:0,2)", ["1g.5gb", ""]),
    ],
)
def test_requests_in_each_notation(text, types):
    assert gres.types_of("gpu", gres.parse(text)) == types


def test_the_numbers_of_a_grant_that_spans_types():
    line = grant_line("gpu:a:1(IDX:5),gpu:1g.5gb:3(IDX:0-1,3),nic:1(IDX:7),gpu:b:0(IDX:N/A)")
    assert [each.numbers for each in read_grant(line, "n1")] == [(5,), (0, 1, 3), (7,), ()]


@given(
    st.lists(st.text() | st.sampled_from([grant_line(""), grant_line("claim(CNT:4)")]), min_size=2)
)
def test_no_text_around_the_real_line_changes_the_count(texts):
    description = texts[0] + grant_line("claim(CNT:1)") + "".join(texts[1:])
    with contextlib.suppress(RequestError):
        assert read_grant(description, "n1") == [Gres("claim", "", 1)]
