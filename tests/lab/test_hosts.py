"""status --hosts and check, over a real sshd; and placement."""

import json

import pytest

from tests.lab.rig import machine
from tests.lab.rig.driver import uniform_node
from tests.lab.rig.hosts import second_host, start_ssh
from tests.lab.rig.machine import ALICE, run
from tests.lab.rig.programs import holding, says


@pytest.fixture
def node2(driver):
    start_ssh()
    return second_host().reset(uniform_node(2))


def gpuclaim(*arguments):
    return run("gpuclaim", *arguments, user=ALICE, check=False)


def test_a_dead_host_is_a_row_and_spoils_nothing(node2):
    owner = holding("1")
    hosts = ["--hosts", "silent,node1,down,node2"]
    table = machine.start("gpuclaim", "status", *hosts, user=ALICE)
    silent, one, down, two = json.loads(gpuclaim("status", *hosts, "--json").stdout)["hosts"]
    assert silent["error"] == "`ssh` gave no answer in 20 s"
    assert "Connection refused" in down["error"]
    assert (one["error"], one["gpus"][0]["claims"][0]["pid"]) == (None, owner.pid)
    assert [gpu["uuid"] for gpu in two["gpus"]] == [gpu.uuid for gpu in node2.driver.gpus]

    rows = machine.finish(table).stdout.splitlines()[1:]
    assert [row.split()[0] for row in rows] == ["silent", *["node1"] * 4, "down", *["node2"] * 2]
    assert "no answer" in rows[5]


def test_ranks_follow_the_hosts_and_then_the_indices(node2):
    done = gpuclaim("check", "node2", "node1:2,0", "--min-memory", "10G", "--json")
    result = json.loads(done.stdout)
    assert done.returncode == 0
    assert result["ok"] is True
    assert result["world_size"] == 4
    ranks = [(rank["rank"], rank["host"], rank["index"]) for rank in result["ranks"]]
    assert ranks == [(0, "node2", 0), (1, "node2", 1), (2, "node1", 0), (3, "node1", 2)]
    assert gpuclaim("check", "node2").stdout.endswith("World size: 2\n")
    program = "from gpuclaim import hosts; c = hosts.check(['node2:1']); say(c.ok, c.ranks[0].uuid)"
    assert says(program) == [True, node2.driver.uuids(1)]


def test_a_capability_that_is_too_low_or_unknown_is_a_shortfall(node2, driver):
    driver.change(1, capability=0)
    done = gpuclaim("check", "node1:0-2", "--min-capability", "8.0", "--json")
    assert (done.returncode, json.loads(done.stdout)["world_size"]) == (1, 1)
    assert json.loads(done.stdout)["shortfalls"] == [
        "node1: GPU 0: its compute capability is only 7.0",
        "node1: GPU 1: its compute capability is unknown",
    ]
    assert (
        "--min-capability: '80' is not" in gpuclaim("check", "node1", "--min-capability=80").stderr
    )


def test_every_shortfall_is_listed(node2, driver):
    driver.change(3, ecc_errors=1)
    node2.driver.unload()
    done = gpuclaim("check", "node1:0,2,3,7", "node2", "--min-memory", "20G")
    small, unhealthy, absent, driverless = done.stderr.splitlines()
    assert done.returncode == 1
    assert small == "Shortfall: node1: GPU 0: 15.5 GiB is free, and 20.0 GiB is needed"
    assert "GPU 3: it has uncorrected ECC errors" in unhealthy
    assert absent.endswith("node1: GPU 7: there is no such GPU")
    assert "node2: Error: the NVIDIA driver is not loaded" in driverless


@pytest.mark.parametrize("command", [["check"], ["status", "--hosts"]])
def test_the_timeout_can_be_set(node2, command):
    done = gpuclaim(*command, "silent", "--timeout", "1s", "--json")
    assert "`ssh` gave no answer in 1 s" in done.stdout
    assert gpuclaim(*command, "node2", "--timeout", "30d").returncode == 0


@pytest.mark.parametrize("host", ["-oProxyCommand=touch sprung", "a b", "x@-oa", "$(id)", ""])
def test_a_host_name_never_becomes_an_option(driver, host):
    assert "is not a host's name" in gpuclaim("status", f"--hosts={host}").stderr
    assert "is not a host's name" in gpuclaim("check", "--", host).stderr


def placement(arguments, question, **options):
    return says(
        f"from gpuclaim.placement import plan; p = plan({arguments}); say({question})", **options
    )


def test_placement_goes_by_free_memory_in_cudas_own_numbering(driver):
    driver.change(2, unlisted_mib=39_000)
    driver.change(0, unlisted_mib=100)
    # CUDA counts the two A100s first, unless told otherwise.
    assert placement("", "p.order") == [1, 3, 2, 0]
    assert placement("", "p.order", env={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}) == [3, 1, 0, 2]
    listed = {"CUDA_VISIBLE_DEVICES": driver.uuids(2, 3, 0)}
    workers = "p.learner_gpu(), [p.worker_gpu(j) for j in range(4)]"
    assert placement("1", workers, env=listed) == [1, [2, 0, 1, 2]]


def test_placement_with_cuda_off_needs_no_driver(driver):
    driver.uninstall()
    assert placement("2, cuda=False", "p.learner_gpus") == [None, None]
    assert placement("", "p.worker_gpu(3)", env={"CUDA_VISIBLE_DEVICES": ""}) is None


def test_what_the_remote_shell_prints_is_not_taken_for_the_answer(node2):
    noisy = machine.wrapped("ssh", 'printf \'Welcome\\n{\\n"host": 1}\'; "$@"; printf "{goodbye"')
    done = run("gpuclaim", "status", "--hosts", "node2", "--json", user=ALICE, env=noisy)
    (answer,) = json.loads(done.stdout)["hosts"]
    assert answer["error"] is None
    assert len(answer["gpus"]) == 2
