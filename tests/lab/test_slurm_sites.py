"""Slurm as other sites have it: another plug-in for selection or authentication, or limits."""

import json
import os
import shutil
from pathlib import Path

import pytest

from tests.lab.rig import cgroups, machine
from tests.lab.rig.cluster import IN_PCI_ORDER, version
from tests.lab.rig.helpers import assert_no_claim_or_holder
from tests.lab.rig.hosts import second_host
from tests.lab.rig.machine import ALICE, run, wait_for

LINEAR = {"SelectType": "select/linear", "SelectTypeParameters": None}


def findings(*options):
    done = run("gpuclaim", "doctor", "--scheduler=slurm", "--json", *options, check=False)
    return {each["check"]: each for each in json.loads(done.stdout)["findings"]}


@pytest.mark.parametrize("select_type", ["select/linear", None], ids=["linear", "default"])
def test_a_job_gets_the_gpus_that_it_asked_for_under_any_select_type(cluster, driver, select_type):
    cluster.start(SelectType=select_type, SelectTypeParameters=None)
    job = cluster.submit("--gres=gpu:2", hold=True)
    assert driver.indices(job.started().bus_ids) == [0, 1]
    wait_for(lambda: driver.in_use() == [0, 1])
    job.finish()
    assert_no_claim_or_holder()
    assert cluster.submit().finish().bus_ids == []
    assert findings("--submit")["job"]["level"] == "ok"


@pytest.mark.slow
def test_under_select_linear_no_job_starts_without_its_gpus_when_python_fails(cluster):
    broken = machine.WORK / "broken"
    hooks = machine.hooks_with_interpreter(f'[ ! -e {broken} ] && exec {machine.BIN}/python "$@"')
    cluster.start(Prolog=hooks / "gpuclaim-prolog", **LINEAR)
    assert len(cluster.submit("--gres=gpu:1").finish().bus_ids) == 1
    broken.touch()
    job = cluster.submit("--gres=gpu:1", "--no-requeue")
    assert "the prolog failed" in job.wait_until_refused()


@pytest.mark.slow
def test_select_linear_needs_the_task_prolog(cluster):
    cluster.start(TaskProlog=None, **LINEAR)
    said = run("gpuclaim", "doctor", "--scheduler=slurm", check=False)
    assert said.returncode == 1
    assert "TaskProlog does not run" in said.stdout


@pytest.mark.cgroups
def test_a_job_is_refused_where_select_linear_would_hide_its_gpus(cluster):
    cluster.start(confined=True, **LINEAR)
    assert "SelectType=select/cons_tres" in cluster.submit("--gres=gpu:1").wait_until_refused()
    assert cluster.submit().finish().bus_ids == []
    assert findings()["select type"]["level"] == "fault"


def test_a_node_stays_reachable_under_auth_slurm(cluster):
    if version() < (23, 11):
        pytest.skip("needs auth/slurm: `make test-slurm`")
    node2 = second_host().reset()
    cluster.start(nodes=2, AuthType="auth/slurm", CredType="cred/slurm")
    job = cluster.submit("-w", "node2", "--gres=gpu:1", hold=True)
    job.started()
    assert "node[1-2]" in run(*node2.enter, "timeout", "20", "sinfo", "-ho", "%N").stdout
    assert len(job.finish().bus_ids) == 1


@pytest.mark.root
def test_a_slurmd_that_lists_its_devices_only_in_the_foreground(cluster, driver):
    """As 24.11.0 to 24.11.2 do."""
    cluster.start(gres_conf="Name=gpu File=/dev/nvidia[0-3]")
    real = shutil.copy("/usr/sbin/slurmd", machine.WORK)
    detaching = machine.script(f'case " $* " in *" -D "*) exec {real} "$@" ;; esac')
    with machine.mounted("--bind", detaching, Path("/usr/sbin/slurmd").resolve()):
        report = cluster.submit("--gres=gpu:1", hold=True).started()
    assert driver.indices(report.bus_ids) == [2]
    assert machine.states() == ["free", "free", "claimed", "free"]


def test_shards_that_slurm_counts_in_thousands(cluster):
    shards = f"{IN_PCI_ORDER}\nName=shard Count=1024"
    cluster.start("gpu:4,shard:1024", shards, GresTypes="gpu,shard")
    assert "shard:1K" in run("sinfo", "-ho", "%G").stdout
    run("gpuclaim", "submit", "--scheduler=slurm", "--wait", "--share", "true", user=ALICE)


@pytest.mark.root
def test_roots_doctor_submits_as_another_user_where_root_may_not(cluster):
    cluster.start(DisableRootJobs="yes")
    assert findings("--submit")["job"]["level"] == "ok"


def memory_cgroup(pid):
    lines = Path(f"/proc/{pid}/cgroup").read_text().split()
    paths = dict(line.split(":", 2)[1:] for line in lines)
    return cgroups.ROOT / (f"memory{paths['memory']}" if "memory" in paths else paths[""][1:])


@pytest.mark.cgroups
def test_slurmd_keeps_its_memory_limit_and_no_holder_counts_against_it(cluster, driver):
    cluster.start(
        confined=True,
        cgroup_conf="ConstrainRAMSpace=yes",
        node_settings="RealMemory=1500 MemSpecLimit=600",
        SelectTypeParameters="CR_CPU_Memory",
    )
    limited = memory_cgroup(cluster.pid("node1"))
    limit = limited / ("memory.max" if cgroups.IN_GUEST else "memory.limit_in_bytes")
    assert int(limit.read_text()) == 600 << 20
    cluster.submit("--gres=gpu:1", "--mem=300M", hold=True).started()
    (holder,) = wait_for(lambda: driver.pids(0))
    assert memory_cgroup(holder) == limited.with_name("gpuclaim.holders")
    assert limit.read_text() == f"{600 << 20}\n"
    assert [name for name in os.listdir(limited.parent) if name.startswith("gpuclaim")] == [
        "gpuclaim.holders"
    ]
