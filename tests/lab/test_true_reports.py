"""A report has every job, at its true size, or says what it lacks."""

import json
from datetime import datetime

import pytest

from tests.lab.rig import machine
from tests.lab.rig.batch import HISTORY, history
from tests.lab.rig.cell import listed, load, qconf
from tests.lab.rig.cluster import IN_PCI_ORDER, WITH_SLURMDBD
from tests.lab.rig.hosts import second_host, start_ssh
from tests.lab.rig.machine import BOB, STATE, run, wait_for

pytestmark = pytest.mark.root


def claims(by, *options):
    rows = json.loads(run("gpuclaim", "report", "--json", "--by", by, *options).stdout)["rows"]
    return {row[by]: row["claims"] for row in rows}


@pytest.mark.parametrize("repair", ["no capacity", "no resource"])
def test_a_node_under_repair_is_covered(cell, repair):
    start_ssh()
    cell.add_node2()
    for host in ("node1", "node2"):
        cell.submit("-q", f"all.q@{host}", "-l", "gpu=1").finish()
    values = "gpu=0" if repair == "no capacity" else "NONE"
    qconf("-rattr", "exechost", "complex_values", values, "node2")
    wait_for(lambda: claims("host", "--hosts", "@all") == {"node1": 1, "node2": 1})
    assert "Covers 2 hosts: node1, node2" in run("gpuclaim", "report", "--hosts", "@all").stdout


def test_a_node_that_has_lost_its_history_is_named(cell):
    start_ssh()
    since = f"--since={datetime.now().replace(microsecond=0)}"
    cell.submit("-l", "gpu=1").finish()
    HISTORY.unlink()

    def report():
        return run("gpuclaim", "report", "--hosts", "@all", since, check=False)

    wait_for(lambda: "node1: its history has none of the GPU jobs" in report().stderr)
    assert report().returncode == 1


def test_a_slurm_node_that_is_down_and_in_no_partition_is_covered(cluster):
    start_ssh()
    second_host().reset()
    cluster.start(nodes=2, partitions=["all Nodes=ALL Default=YES"])
    cluster.submit("-w", "node2", "--gres=gpu:1").finish()
    run("scontrol", "update", "nodename=node2", "state=down", "reason=repair")
    run("scontrol", "update", "partitionname=all", "nodes=node1")
    assert claims("host", "--hosts", "@all") == {"node2": 1}


@pytest.mark.slow
def test_slurms_accounts_are_asked_and_missed(cluster):
    start_ssh()
    cluster.start(**WITH_SLURMDBD)
    cluster.submit("--gres=gpu:1").finish()
    wait_for(history)
    assert claims("host", "--hosts", "@all") == {"node1": 1}
    HISTORY.unlink()

    def complaint():
        return run("gpuclaim", "report", "--hosts", "@all", check=False).stderr

    wait_for(lambda: "its history has none of the GPU jobs" in complaint())
    cluster.stop_daemon("slurmdbd")
    assert "cannot read which hosts had GPU jobs" in complaint()


def test_grid_engines_projects_queues_and_names(cell):
    if "vision" not in listed("-sprjl"):
        load("-Aprj", "name vision\noticket 0\nfshare 0\nacl NONE\nxacl NONE\n")
    cell.submit("-P", "vision", "-N", "<b>x", "-l", "gpu=1").finish()
    cell.submit("-l", "gpu=1").finish()
    assert (claims("project"), claims("queue")) == ({"vision": 1, "(none)": 1}, {"all.q": 2})
    assert history()[0]["name"] == "<b>x"


def test_slurms_accounts_partitions_and_names(cluster):
    cluster.start()
    cluster.submit("-A", "vision", "-J", "two words|é", "--gres=gpu:1").finish()
    wait_for(history)
    assert (claims("project"), claims("queue")) == ({"vision": 1}, {"main": 1})
    assert history()[0]["name"] == "two words|é"


def test_a_shard_counts_as_its_fraction(cluster):
    shards = f"{IN_PCI_ORDER}\nName=shard Count=16"
    cluster.start(gres="gpu:4,shard:16", gres_conf=shards, GresTypes="gpu,shard")
    for request in ("shard:1", "shard:3", "gpu:1"):
        cluster.submit(f"--gres={request}").finish()
    wait_for(lambda: len(history()) == 3)
    assert sorted(line["gpus"][0].get("fraction", 1) for line in history()) == [0.25, 0.75, 1]


@pytest.fixture
def full_disk(driver):
    """Returns what fills it. The history has room for only the beginning of a line."""
    HISTORY.parent.mkdir(exist_ok=True)
    with machine.mounted("-t", "tmpfs", "-o", "size=64k,mode=755", "small", HISTORY.parent):
        HISTORY.write_text("\n" * 4090)
        run("sh", "-c", f"cat /dev/zero >{HISTORY.parent}/filler", check=False)
        yield HISTORY.parent / "filler"


def test_a_job_that_ends_on_a_full_disk_is_counted_then_and_later(batch, full_disk):
    batch.submit(user=BOB).finish()
    assert claims("user") == {BOB: 1}
    full_disk.unlink()
    batch.submit(user=BOB).finish()
    wait_for(lambda: HISTORY.read_text().count(BOB) == 2)
    assert claims("user") == {BOB: 2}


def test_a_job_that_is_lost_to_a_full_disk_and_a_reboot_is_named(cluster, full_disk):
    (job := cluster.start().submit("--gres=gpu:1")).finish()
    wait_for(lambda: not machine.claim_files())
    machine.remove(STATE)
    done = run("gpuclaim", "report", check=False)
    assert done.returncode == 1
    assert f"the line of job {job.id}: the disk was full" in done.stderr
