"""What a user who cannot log in to the nodes sees of them, and of their own finished jobs."""

import json
import re

import pytest

from tests.lab.rig import machine, sites
from tests.lab.rig.batch import wait_for_sample, wait_for_samples
from tests.lab.rig.cluster import IN_PCI_ORDER
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.hosts import second_host
from tests.lab.rig.machine import ALICE, BOB, CAROL, LAB, run, wait_for

# The lab's ssh lets in only root and alice.
pytestmark = pytest.mark.root


def status(*options):
    return run("gpuclaim", "status", "--hosts", "@all", *options, user=BOB).stdout


def hosts():
    return {host["host"]: host for host in json.loads(status("--json"))["hosts"]}


def comes_to_show(host, fields, expected):
    def shown():
        return [tuple(gpu[field] for field in fields.split()) for gpu in hosts()[host]["gpus"]]

    wait_for(lambda: shown() == expected, explain=status)


def usage(*arguments, user=ALICE):
    """Waits for the job's line, which is written behind its epilog."""

    def found():
        return run("gpuclaim", "usage", *arguments, user=user, check=False).stdout

    return wait_for(found)


def test_grid_engine_shows_each_gpus_job_use_and_health(cell, driver):
    cell.add_node2()
    job = cell.submit("-q", "all.q@node1", "-l", "gpu=1", hold=True, user=CAROL)
    job.started()
    driver.change(0, utilization=97)
    driver.change(3, ecc_errors=2)
    free, broken = ("free", None, 0, False), ("unavailable", None, 0, True)
    expected = [("claimed", CAROL, 97, False), free, free, broken]
    comes_to_show("node1", "state user utilization_percent unhealthy", expected)
    comes_to_show("node2", "state", [("free",)] * 4)
    assert re.search(rf"(?m)^node1 +0 .* 97% +claimed +{job.id} +{CAROL}", status())
    assert re.search(r"The figures are up to \w+ old", status())
    assert "no answer" in status("--ssh")
    named = run("gpuclaim", "status", "--hosts", "node1", user=BOB).stdout
    assert CAROL in named

    cell.reconfigure(max_unheard="00:00:10")
    cell.stop_execd("node2")
    wait_for(lambda: re.search("(?m)^node2 .* silent", status()), explain=status)
    assert hosts()["node2"]["gpus"] == []


def test_a_node_whose_driver_has_gone_says_so(cell, driver):
    driver.unload()
    wait_for(lambda: "driver" in (hosts()["node1"]["error"] or ""), explain=status)
    assert hosts()["node1"]["source"] == "sensor"


def test_the_status_of_a_node_with_many_slices_does_not_kill_execd(bare):
    driver = Driver(uniform_node(8, model="NVIDIA A100-SXM4-40GB", total_mib=40960))
    for index in range(8):
        driver.split(index, *["1g.5gb"] * 7)
    sites.install()
    wait_for(lambda: hosts()["node1"]["gpus"], explain=status)
    assert [len(gpu["instances"]) for gpu in hosts()["node1"]["gpus"]] == [7] * 8
    assert bare.submit("-l", "gpu_1g.5gb=1").finish().uuids


def test_slurm_shows_what_its_controller_knows(cluster):
    second_host().reset()
    cluster.start(nodes=2)
    cluster.may_drain = True
    job = cluster.submit("-w", "node2", "--gres=gpu:2", hold=True, user=CAROL)
    job.started()
    comes_to_show("node2", "job user", [(job.id, CAROL)] * 2 + [(None, None)] * 2)
    run("scontrol", "update", "nodename=node1", "state=drain", "reason=fan")
    assert re.search(r"(?m)^node1 .*unavailable .*fan", status())
    assert "It has no GPU's memory, use or health" in " ".join(status().split())


def test_slurm_shows_the_jobs_that_share_a_gpu(cluster):
    shards = f"{IN_PCI_ORDER}\nName=shard Count=16"
    cluster.start(gres="gpu:4,shard:16", gres_conf=shards, GresTypes="gpu,shard")
    for user in (ALICE, CAROL):
        cluster.submit("--gres=shard:1", hold=True, user=user).started()
    claims = [claim for gpu in hosts()["node1"]["gpus"] for claim in gpu["claims"]]
    assert [(claim["user"], claim["shared"]) for claim in claims] == [(ALICE, True), (CAROL, True)]


def test_slurm_does_not_show_a_hidden_jobs_gpu_as_free(cluster):
    cluster.start(PrivateData="jobs")
    cluster.submit("--gres=gpu:1", hold=True).started()
    comes_to_show("node1", "state user", [("claimed", None), *[("free", None)] * 3])


def test_the_owner_of_a_plain_job_sees_how_it_used_its_gpus(batch, driver):
    job = batch.running(2)
    first, second = driver.indices(job.started().bus_ids)
    driver.change(first, utilization=90, unlisted_mib=8192)
    driver.xid(first, 13)
    wait_for_sample("sampled_seconds", 6)
    wait_for_samples(job)
    job.finish()
    _, busy, idle, *advice = usage(job.id).splitlines()
    assert re.fullmatch(rf"{job.id} +node1 +{first} +v100 .* [1-9]\d?% +8\.\d/16G +\S+ Wh +1", busy)
    assert re.fullmatch(rf"{job.id} +node1 +{second} +v100 .* 0% +0\.\d/16G +\S+ Wh +0", idle)
    assert advice[0].startswith("1 of 2 GPUs was never used")
    assert "Xid 13" in " ".join(advice)
    assert usage() == usage(job.id)
    assert "has nothing on job" in run("gpuclaim", "usage", job.id, user=BOB, check=False).stderr


def test_a_job_on_two_hosts_is_shown_whole(two_nodes):
    done = machine.finish(two_nodes.submit("--gpus", "2", "--", "true"))
    assert done.returncode == 0, done.stderr

    def parts():
        claims = json.loads(usage("--json"))["claims"]
        return [(claim["host"], len(claim["gpus"])) for claim in claims]

    wait_for(lambda: parts() == [("node1", 2), ("node2", 2)], explain=parts)


def test_a_link_in_a_home_gives_its_owner_nothing(cell):
    target, folder = machine.WORK / "roots", LAB / f"home/{ALICE}/.local/state/gpuclaim/usage"
    target.touch(0o644)
    run("mkdir", "-p", folder, user=ALICE)
    run("ln", "-s", target, folder / "node1.jsonl", user=ALICE)
    cell.submit("-l", "gpu=1").finish()
    wait_for(lambda: not machine.find_processes(f"{folder}/node1.jsonl"))
    assert target.read_text() == ""
    assert ALICE in run("gpuclaim", "report").stdout
