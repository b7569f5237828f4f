"""Confinement on a node with a real systemd, on each layout of cgroups."""

import json
import pwd
import shlex
import subprocess

import pytest

from tests.lab.rig import machine
from tests.lab.rig.machine import ALICE, BOB, LOG, configure, run, text_of
from tests.lab.rig.runs import Workload
from tests.wide import systemd as real
from tests.wide.systemd import EXECD, SSH_PORT, UNITS

pytestmark = [
    pytest.mark.skipif(not real.is_possible(), reason="needs systemd, and `make test-guest`"),
    pytest.mark.timeout(900),
]
on_v1 = pytest.mark.parametrize("systemd", ["v1"], indirect=True)
TWICE = '"$@"; env -i "$@"'
# What `gpuclaim uninstall sge` has each host run.
UNINSTALL = ("gpuclaim", "install", "node", "--apply", '{"files": false}')


@pytest.fixture(params=["v2", "hybrid", "v1", "v1+spare"])
def systemd(request, cell):
    with real.running(request.param, cell) as systemd:
        yield systemd


def findings(systemd):
    done = systemd.run("gpuclaim", "doctor", "--scheduler", "sge", "--json", check=False)
    found = json.loads(done.stdout)["findings"]
    return [each for each in found if each["check"] in ("confinement", "logins")]


def seen_across_a_stir(systemd, cell, driver, script):
    """What a job on GPU 1 opens before and after systemd has done its worst."""
    cell.submit("-l", "gpu=1", hold=True, user=BOB).started()
    job = cell.submit("-l", "gpu=1", hold=True, script=script)
    job.started()
    systemd.stir()
    job.let_go()
    job.wait_for(lambda: "released" in text_of(LOG))
    return [driver.indices(report.bus_ids) for report in job.reports()]


def test_after_an_install_confinement_outlasts_what_systemd_does(cell, driver, systemd):
    drop_in = UNITS / f"{EXECD}.d/gpuclaim.conf"
    assert str(drop_in) in systemd.run("gpuclaim", "install", "node").stdout
    trial, *others = findings(systemd)
    assert f"on cgroup v{1 if systemd.layout == 'v1' else 2} could open" in trial["message"]
    assert [each["level"] for each in others] == ["ok", "ok"]
    assert seen_across_a_stir(systemd, cell, driver, TWICE) == [[1], [1]]
    assert systemd.run("find", "/sys/fs/cgroup", "-name", "gpuclaim-sge-*").stdout.count("\n") == 1

    systemd.run(*UNINSTALL)
    assert drop_in.exists()  # Bob's job still needs it.
    cell.end_jobs()
    systemd.run(*UNINSTALL)
    assert not list(UNITS.glob("*.d"))
    assert "Delegate=no" in systemd.systemctl(f"show -pDelegate {EXECD}")


@on_v1
@pytest.mark.parametrize(("settings", "level"), [({}, "warning"), ({"confine": True}, "fault")])
def test_where_it_would_not_hold_a_jobs_variables_stay_right(
    cell, driver, systemd, settings, level
):
    configure(**settings)
    finding = findings(systemd)[1]
    assert (finding["level"], finding["remedy"]) == (level, "gpuclaim install node")
    assert seen_across_a_stir(systemd, cell, driver, '"$@"; "$@"') == [[1], [1]]


def ssh(*command):
    return ["ssh", f"-p{SSH_PORT}", f"{ALICE}@node1", shlex.join(command)]


def opens(driver, *prefix):
    run(*ssh(*prefix, *(workload := Workload()).command))
    return sorted(driver.indices(workload.started().bus_ids))


def waiting_login(workload):
    command = ssh("sh", "-c", 'echo in; read -r _; exec env -i "$@"', "-", *workload.command)
    login = machine.start(*command, stdin=subprocess.PIPE)
    assert login.stdout.readline() == "in\n"
    return login


def test_logins_stay_confined_beside_logind(cell, driver, systemd):
    configure(exclude=[3])
    systemd.run("gpuclaim", "install", "node")
    cell.submit("-l", "gpu=1", hold=True, user=BOB).started()
    logins = {(jobless := Workload()): waiting_login(jobless)}
    assert ALICE in systemd.run("loginctl", "--no-legend").stdout
    cell.submit("-l", "gpu=2", hold=True).started()
    logins[adopted] = waiting_login(adopted := Workload())
    systemd.stir()
    for login in logins.values():
        machine.finish(login, "\n")
    assert [sorted(driver.indices(each.started().bus_ids)) for each in logins] == [[3], [1, 2]]


@pytest.mark.parametrize("is_older", [False, True], ids=["started later", "running already"])
def test_a_users_own_systemd_opens_only_the_gpus_that_no_job_gets(cell, driver, systemd, is_older):
    configure(exclude=[3])
    uid = pwd.getpwnam(ALICE).pw_uid
    steps = [
        lambda: systemd.run("gpuclaim", "install", "node"),
        lambda: [systemd.systemctl(f"start {unit}@{uid}") for unit in ("user-runtime-dir", "user")],
    ]
    for step in reversed(steps) if is_older else steps:
        step()
    cell.submit("-l", "gpu=1", hold=True).started()
    way_out = ["systemd-run", "--user", "--quiet", "--wait"]
    assert opens(driver, *way_out) == [3]
    systemd.stir()
    assert opens(driver, *way_out) == [3]
    systemd.run(*UNINSTALL)
    assert opens(driver, *way_out) == [0, 1, 2, 3]


@on_v1
def test_roots_own_systemd_is_left_alone(systemd):
    systemd.run("gpuclaim", "install", "node")
    systemd.systemctl("start user-runtime-dir@0 user@0")
    pid = systemd.systemctl("show --value -pMainPID user@0").strip()
    memberships = systemd.run("cat", f"/proc/{pid}/cgroup").stdout
    assert "user@0.service" in memberships
    assert "gpuclaim-" not in memberships


@pytest.mark.parametrize("systemd", ["v2"], indirect=True)
def test_a_desktop_on_an_nvidia_gpu_keeps_its_systemd_as_it_is(cell, driver, systemd):
    console = f"/sys/bus/pci/drivers/nvidia/{driver.gpus[0].bus_id}"
    script = f"mount -t tmpfs lab /sys/bus; mkdir -p {console}; echo 1 >{console}/boot_vga"
    systemd.run("sh", "-ec", script)
    (UNITS / "display-manager.service").write_text("[Service]\nExecStart=/bin/true\n")
    systemd.run("gpuclaim", "install", "node")
    assert not (UNITS / "user@.service.d").exists()
    assert "a desktop runs in it" in findings(systemd)[-1]["message"]
    assert opens(driver) == []
