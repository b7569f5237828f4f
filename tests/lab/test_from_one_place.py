"""Working on a cluster from its admin host, or from a login host that is no admin host."""

import json
import re

import pytest

from tests.lab.rig import machine
from tests.lab.rig.cell import qconf
from tests.lab.rig.hosts import second_host, start_ssh
from tests.lab.rig.machine import ALICE, WORK, run
from tests.lab.rig.runs import Workload

pytestmark = pytest.mark.root


def on_node2(*arguments):
    command = [*second_host().enter, *machine.as_user(ALICE), "env", "-C", WORK, "gpuclaim"]
    return run(*command, *arguments, check=False)


def json_of(done):
    return json.loads(done.stdout or pytest.fail(done.stderr))


@pytest.fixture
def login_host(cell):
    """node2, with no GPU and no driver. It is a submit host, and no admin host."""
    cell.configure_host("node2", load_sensor="none")
    cell.add_node2().driver.uninstall()
    qconf("-rattr", "exechost", "complex_values", "NONE", "node2")
    cell.set_queue(hostlist="node1")


@pytest.mark.slow
def test_the_doctor_on_a_node_that_is_no_admin_host_and_from_the_admin_host(cell):
    cell.add_node2()
    alone = on_node2("doctor", "--submit", "--json")
    assert alone.returncode == 0, alone.stdout
    doubts = [found for found in json_of(alone)["findings"] if found["level"] != "ok"]
    assert [found["check"] for found in doubts] == ["cell"], doubts

    sound = run("gpuclaim", "doctor", "--hosts", "@all").stdout
    assert [line.split()[:2] for line in sound.splitlines()] == [
        ["ok", "node1:"],
        ["ok", "node2:"],
    ]
    qconf("-mattr", "exechost", "complex_values", "gpu=9", "node2")
    done = run("gpuclaim", "doctor", "--hosts", "node2,down", "--json", check=False)
    assert (done.returncode, json_of(done)["ok"]) == (1, False)
    node2, down = (
        [f["message"] for f in host["findings"] if f["level"] != "ok"]
        for host in json_of(done)["hosts"]
    )
    assert node2 == ["Grid Engine offers 9, and the node has 4 to give"]
    assert "Connection refused" in down[0]


def test_a_login_host_shows_the_cluster(login_host):
    assert re.search("(?m)^node1 +3 +a100 ", on_node2("status").stdout)
    assert [host["host"] for host in json_of(on_node2("status", "--json"))["hosts"]] == ["node1"]
    assert "`gpuclaim submit`" in on_node2("run", "true").stderr
    assert {f["level"] for f in json_of(on_node2("doctor", "--json"))["findings"]} == {"ok"}
    machine.configure(complex="cards")
    assert "no queue offers cards" in on_node2("doctor").stdout


def test_a_slurm_login_host_shows_the_cluster(cluster, monkeypatch):
    monkeypatch.delenv("SGE_ROOT", raising=False)
    start_ssh()
    second_host().reset().driver.uninstall()
    cluster.start()
    assert "This is what Slurm knows" in on_node2("status").stdout
    for group in ("@all", "@main"):
        hosts = json_of(on_node2("status", "--hosts", group, "--json"))["hosts"]
        assert [(host["host"], len(host["gpus"])) for host in hosts] == [("node1", 4)]
    assert on_node2("doctor").returncode == 0


@pytest.mark.parametrize("kind", ["JOB", "YES"])
def test_submit_finds_out_how_gpus_are_counted_without_qconf(cell, login_host, kind):
    cell.define_consumables(gpu=kind)
    work = Workload()
    done = on_node2(
        "submit", "--gpus", "2", "--cpus", "4", "--memory", "1M", "--wait", *work.command
    )
    assert done.returncode == 0, done.stderr
    assert len(work.started().bus_ids) == 2
    machine.wait_for(lambda: not cell.has_jobs())


def test_submit_finds_a_parallel_environment_without_qconf(cell):
    cell.add_node2()
    cell.define_consumables(gpu="YES")
    for name, rule in (("ones", "1"), ("threes", "3"), ("sixes", "6")):
        cell.offer_parallel_environment(name, rule)
    options = ("render", "--nodes", "2", "--gpus", "2", "--launcher", "mpi", "true")
    script = on_node2(*options).stdout
    assert "#$ -pe threes 6\n" in script
    assert script == run("gpuclaim", *options, user=ALICE).stdout


@pytest.mark.slow
def test_an_array_sweep_keeps_to_the_limit_without_qconf(cell, login_host):
    cell.reconfigure(max_aj_tasks=2)
    options = ("-p", "n=1,2,3", "--out", "runs", "--scheduler", "sge", "--wait", "--json", "true")
    outcome = json_of(on_node2("sweep", *options))
    assert (len(outcome["jobs"]), outcome["counts"]) == (2, {"succeeded": 3})


def test_a_drain_on_another_host(driver):
    start_ssh()
    uuid = second_host().reset().driver.uuids(1)
    reason = "-fan's `loud`; $(touch sprung)"
    drain = ("gpuclaim", "drain", "1", f"--reason={reason}", "--host", "down,node2")
    done = run(*drain, env={"SUDO_USER": "ops"}, check=False)
    assert (done.returncode, done.stdout) == (1, f"node2: Drained {uuid}\n")
    assert done.stderr.startswith("down: ")
    assert json_of(on_node2("status", "--json"))["gpus"][1]["reason"] == f"drained by ops: {reason}"
    assert run("gpuclaim", "resume", "1", "--host", "node2").stdout == f"node2: Resumed {uuid}\n"


@pytest.mark.slow
def test_a_report_across_hosts(cell):
    start_ssh()
    cell.add_node2()
    cell.submit("-q", "all.q@node1", "-l", "gpu=1").finish()
    cell.submit("-q", "all.q@node2", "-l", "gpu=1", hold=True).started()

    def rows(hosts, *options):
        done = run(
            "gpuclaim",
            "report",
            "--hosts",
            hosts,
            "--by",
            "host",
            "--json",
            *options,
            user=ALICE,
            check=False,
        )
        found = json_of(done)
        return {row["host"]: (row["claims"], row["running"]) for row in found["rows"]}, [
            *found["unread"]
        ]

    assert rows("@all,down", "--since", "1d") == ({"node1": (1, 0), "node2": (1, 1)}, ["down"])
    assert rows("node2") == ({"node2": (1, 1)}, [])
    assert rows("node[1-2]", "--until", "1d") == ({}, [])
    assert run("gpuclaim", "report", "--hosts", "node1,down", check=False).returncode == 1


def test_a_host_without_gpus_is_not_in_the_cluster_and_answers_only_for_itself(login_host):
    start_ssh()
    qconf("-mattr", "exechost", "complex_values", "gpu=0", "node2")
    assert [host["host"] for host in json_of(on_node2("status", "--json"))["hosts"]] == ["node1"]
    report = run("gpuclaim", "report", "--hosts", "@all", "--month", "2020-01").stdout
    assert "Covers 1 host: node1" in report
    (named,) = json_of(run("gpuclaim", "status", "--hosts", "node2", "--json"))["hosts"]
    assert "driver" in named["error"]
