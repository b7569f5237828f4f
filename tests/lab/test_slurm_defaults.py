"""What drains a node on the default settings, and what the doctor says of Slurm's confinement."""

import json
from pathlib import Path

import pytest

from tests.lab.rig import device_files, machine
from tests.lab.rig.cluster import COUNT_ONLY
from tests.lab.rig.driver import Driver
from tests.lab.rig.hosts import second_host
from tests.lab.rig.machine import ALICE, WORK, configure, run

pytestmark = pytest.mark.root
LINEAR = {"SelectType": "select/linear", "SelectTypeParameters": None}
WRONG_FILE = {"gres_conf": "Name=gpu File=/dev/nvidia[2,3,0,7]"}


def finding(check):
    done = run("gpuclaim", "doctor", "--scheduler=slurm", "--json", check=False)
    (found,) = (each for each in json.loads(done.stdout)["findings"] if each["check"] == check)
    return found["level"], found["remedy"]


def printed():
    return run("gpuclaim", "install", "slurm").stdout


@pytest.mark.parametrize("site", [{}, COUNT_ONLY, LINEAR], ids=["gres", "count-only", "linear"])
@pytest.mark.variants
def test_a_job_that_meets_an_unhealthy_gpu_runs_on_the_sound_node(cluster, driver, site):
    gres = "claim" if site is COUNT_ONLY else "gpu"
    if gres == "claim":
        configure(slurm_gres=gres)
    driver.change(0, ecc_errors=1)
    second_host().reset()
    cluster.start(nodes=2, **site).may_drain = True
    job = cluster.submit(f"--gres={gres}:4")
    job.hurry()
    assert job.finish().host == "node2"
    assert cluster.node_states()[0] == "drained"


@pytest.mark.parametrize(
    ("settings", "site", "gres"),
    [
        ({"exclude": [1]}, {}, "gpu:4"),
        ({}, WRONG_FILE, "gpu:4"),
        ({"exclud": [1]}, {}, "gpu:4"),
        ({"exclude": [1]}, LINEAR, "gpu:4"),
        ({"slurm_gres": "claim"}, {**COUNT_ONLY, "gres": "claim:8"}, "claim:8"),
    ],
    ids=["excluded", "wrong-file", "faulty-file", "linear", "count-only"],
)
@pytest.mark.variants
def test_a_mistake_in_the_configuration_drains_nothing(cluster, settings, site, gres):
    configure(wait=0, **settings)
    cluster.start(**site).submit("--no-requeue", f"--gres={gres}").wait_until_refused()
    assert not any("drain" in state for state in cluster.node_states())


def test_a_site_that_has_asked_for_drains_gets_one_for_a_mistake_too(cluster):
    configure(wait=0, exclude=[1], slurm_on_unhealthy="drain")
    cluster.start().may_drain = True
    cluster.submit("--gres=gpu:4").wait_for(lambda: cluster.node_states() == ["drained"])


@pytest.mark.parametrize("site", [{}, LINEAR], ids=["gres", "linear"])
@pytest.mark.variants
def test_a_gpu_that_only_the_kernel_still_shows_drains_the_node(cluster, driver, site):
    configure(wait=0)
    with device_files.kernel_module(driver):
        cluster.start(**site).may_drain = True
        Driver(driver.gpus[1:])
        cluster.submit("--gres=gpu:4").wait_for(lambda: cluster.node_states() == ["drained"])
    assert "/dev/nvidia2" in run("sinfo", "-h", "-o", "%E").stdout


def test_the_doctor_names_the_printed_lines_that_are_missing(cluster):
    cluster.start()
    level, remedy = finding("confinement")
    lines = [word for word in remedy.split() if "=" in word]
    assert (level, len(lines)) == ("warning", 3)
    assert all(f"#   {line}\n" in printed() for line in lines)


@pytest.mark.cgroups
def test_with_those_lines_a_job_opens_no_other_gpu(cluster):
    cluster.start(confined=True)
    assert finding("confinement") == ("ok", None)
    done = run("srun", "--gres=gpu:1", "cat", "/dev/nvidia3", user=ALICE, check=False)
    assert "Operation not permitted" in done.stderr


def test_the_doctor_follows_the_pam_files_of_sshd(cluster):
    cluster.start()
    line = printed().splitlines()[-1].lstrip("# ")
    (folder := WORK / "pam.d").mkdir()
    (folder / "slurm").write_text(f"{line}\nsession optional pam_systemd.so\n")
    Path("/etc/pam.d").mkdir(exist_ok=True)

    def with_sshd(text):
        (folder / "sshd").write_text(text)
        return finding("logins")

    with machine.mounted("--bind", folder, "/etc/pam.d"):
        level, remedy = with_sshd(f"# {line}\nauth include slurm\n@include sshd\n")
        assert (level, line in remedy) == ("warning", True)
        assert with_sshd("account\tinclude slurm\n") == ("ok", None)
        assert with_sshd("@include slurm\n")[1].startswith("take it out")
