"""An ssh login to a Grid Engine host opens its user's job's GPUs, and no other job's."""

import json
import os
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.lab.rig import machine
from tests.lab.rig.cell import INSTALL
from tests.lab.rig.hosts import start_ssh
from tests.lab.rig.machine import (
    ALICE,
    BIN,
    BOB,
    CAROL,
    LAB,
    LAUNCHERS,
    LOG,
    PAM,
    STOCK_PAM,
    WORK,
    configure,
    run,
    text_of,
    wait_for,
)
from tests.lab.rig.runs import Workload

pytestmark = [pytest.mark.root, pytest.mark.usefixtures("confining")]
on_version_2 = pytest.mark.parametrize("confining", [2], indirect=True)
GPUCLAIM = BIN / "gpuclaim"


def ssh(*command, user=ALICE, host="node1"):
    start_ssh()
    return ["ssh", f"{user}@{host}", shlex.join(map(str, command))]


def opens(driver, *prefix, **login):
    """The GPUs that a login opens, if it has no variables."""
    workload = Workload()
    run(*ssh("env", "-i", *prefix, *workload.command, **login))
    return sorted(driver.indices(workload.started().bus_ids))


def bobs_job(cell):
    (job := cell.submit("-l", "gpu=1", hold=True, user=BOB)).started()
    return job


def test_a_login_opens_the_gpus_of_its_users_newest_gpu_job_or_none(cell, driver):
    bobs_job(cell)
    assert opens(driver) == []
    assert opens(driver, user="root") == [0, 1, 2, 3]
    for request, wanted in [("gpu=1", [1]), ("gpu=2", [2, 3]), ("gpu=0", [2, 3])]:
        cell.submit("-l", request, hold=True).started()
        assert opens(driver) == wanted


@on_version_2
@pytest.mark.parametrize(("user", "shell"), [(ALICE, "bash -l"), (CAROL, "tcsh -l")])
def test_its_shell_has_the_jobs_variables(cell, driver, user, shell):
    driver.break_up_pair()
    bobs_job(cell)
    cell.submit("-l", "gpu=2", hold=True, user=user).started()
    line = 'echo "<$CUDA_VISIBLE_DEVICES $GPUCLAIM_UUIDS>"\n'
    shown = run(*ssh(*shell.split(), user=user), input=line).stdout
    assert f"<0,1 {driver.uuids(1, 2)}>" in shown


def test_it_is_no_intruder_and_ends_with_the_job(cell, driver):
    job, workload = cell.submit("-l", "gpu=1", hold=True), Workload("open", "hold")
    job.started()
    login = machine.start(*ssh(*workload.command))
    pid = workload.started().pid
    assert machine.status()[0]["intruders"] == []
    job.finish()
    assert not machine.alive(pid)
    assert machine.finish(login).returncode


def test_a_login_whose_job_ends_before_it_has_begun_opens_no_gpu(cell, driver):
    """Until then it is only root's sshd, which the epilog does not kill."""
    gate = machine.script(f"touch {WORK}/in; until [ -e {WORK}/on ]; do sleep 0.05; done")
    PAM.write_text(f"{PAM.read_text()}session optional pam_exec.so type=open_session {gate}\n")
    job, workload = cell.submit("-l", "gpu=1", hold=True), Workload()
    job.started()
    login = machine.start(*ssh("env", "-i", *workload.command))
    wait_for((WORK / "in").exists)
    job.finish()
    (WORK / "on").touch()
    assert machine.finish(login).returncode == 0
    assert workload.started().bus_ids == []


@on_version_2
def test_a_login_without_a_job_gains_nothing_from_one_and_outlasts_it(cell, driver):
    workload = Workload()
    command = ssh("sh", "-c", 'echo in; read -r _; exec "$@"', "-", *workload.command)
    login = machine.start(*command, stdin=subprocess.PIPE)
    assert login.stdout.readline() == "in\n"
    cell.submit("-l", "gpu=1").finish()
    cell.submit("-l", "gpu=1", hold=True).started()
    assert machine.finish(login, "\n").returncode == 0
    assert workload.started().bus_ids == []


@on_version_2
def test_on_another_host_of_a_parallel_job_it_joins_the_job_there(cell, driver):
    node2 = cell.add_node2()
    cell.define_consumables(gpu="YES")
    cell.submit("-q", "all.q@node2", "-l", "gpu=1", hold=True, user=BOB).started()
    cell.submit("-pe", "mpi", "2", "-masterq", "all.q@node1", "-l", "gpu=1", hold=True).started()
    assert opens(node2.driver, host="node2") == [1]
    shown = run(*ssh("bash", "-lc", "echo $GPUCLAIM_UUIDS", host="node2")).stdout
    assert shown.strip() == node2.driver.uuids(1)


def test_without_a_job_it_can_claim_the_excluded_gpus(cell, driver):
    configure(exclude=[1, 3])
    assert opens(driver) == [1, 3]
    assert opens(driver, GPUCLAIM, "run", "--") == [1]
    assert opens(driver, GPUCLAIM, "run", "-n", "2", "--") == [1, 3]


@on_version_2
def test_without_a_job_a_claim_is_sent_to_the_scheduler(cell):
    done = run(*ssh(GPUCLAIM, "run", "--", "true"), check=False)
    assert "ask for them with `qsub -l gpu=N`" in done.stderr


@on_version_2
@pytest.mark.no_sensor
def test_status_and_report_show_the_whole_node(cell, driver):
    bobs_job(cell)
    for states in (["claimed", "free", "free", "free"], ["claimed", "claimed", "free", "free"]):
        asked = run("gpuclaim", "status", "--hosts", "node2,node1", "--json", user=ALICE)
        inside = json.loads(run(*ssh(GPUCLAIM, "status", "--json")).stdout)
        for status in (inside, json.loads(asked.stdout)["hosts"][1]):
            assert [gpu["state"] for gpu in status["gpus"]] == states
        cell.submit("-l", "gpu=1", hold=True).started()
    assert "so memory and use are up to" in run(*ssh(GPUCLAIM, "status")).stdout
    assert BOB in run(*ssh(GPUCLAIM, "report")).stdout


def test_an_admin_who_becomes_root_there_can_count_the_gpus(cell, driver, confining):
    pause = ssh("sh", "-c", "echo $$; read -r _")
    login = machine.start(*pause, stdin=subprocess.PIPE)
    cgroups = text_of(Path(f"/proc/{login.stdout.readline().strip()}/cgroup"))
    name = next(line.rpartition("/")[2] for line in cgroups.splitlines() if "-login-" in line)
    (folder,) = confining.folder.parent.rglob(name)
    as_sudo_does = machine.script(f'echo $$ >{folder}/cgroup.procs && exec "$@"')
    facts = json.loads(run(as_sudo_does, "gpuclaim", "install", "node", "--inspect").stdout)
    assert len(facts["devices"]) == 4
    if confining.version == 2:
        run(as_sudo_does, *(workload := Workload()).command)
        assert len(workload.started().bus_ids) == 4
    machine.finish(login, "\n")


@on_version_2
@pytest.mark.parametrize("python", ["exit 1", "exit 0", "exec sleep 600"])
def test_a_broken_hook_lets_the_login_in_without_gpus(cell, driver, python):
    bobs_job(cell)
    (LAUNCHERS / "gpuclaim-environment").write_text(f"{machine.hooks_with_interpreter(python)}\n")
    assert opens(driver) == []
    assert "the login hook failed" in text_of(LOG)
    (LAUNCHERS / "gpuclaim-login").unlink()
    assert opens(driver) == [0, 1, 2, 3]


@on_version_2
@pytest.mark.no_sensor
def test_neither_a_hung_driver_nor_a_faulty_configuration_frees_a_login(cell, driver):
    driver.load(hangs=True)
    machine.CONFIG.write_text("exclude = [\n")
    done = run(*ssh("cat", "/dev/nvidia0"), check=False)
    assert "Operation not permitted" in done.stderr


@on_version_2
def test_the_users_own_pam_variables_never_reach_the_hook(cell):
    own = LAB / f"home/{ALICE}/.pam_environment"
    own.write_text("MARK DEFAULT=mine\n")
    (LAUNCHERS / "gpuclaim-login").write_text(f'#!/bin/sh\necho "<$MARK>" >{machine.WORK}/seen\n')
    try:
        assert run(*ssh("printenv", "MARK")).stdout == "mine\n"
    finally:
        own.unlink()
    assert text_of(machine.WORK / "seen") == "<>\n"


@on_version_2
@pytest.mark.parametrize("setting", ["confine", "confine_logins"])
@pytest.mark.variants
def test_a_setting_leaves_logins_alone_at_once(cell, driver, setting):
    configure(**{setting: False})
    assert opens(driver) == [0, 1, 2, 3]


def logins_finding():
    done = run("gpuclaim", "doctor", "--scheduler", "sge", "--json", check=False)
    return [f["level"] for f in json.loads(done.stdout)["findings"] if f["check"] == "logins"]


@on_version_2
def test_the_install_shows_it_and_the_uninstall_restores_the_file(bare, driver):
    stock = STOCK_PAM.read_text()
    planned = run(*INSTALL, "--dry-run").stdout
    assert f"node1: the login hook, in {PAM}" in planned
    assert "--no-confine-logins" in planned
    assert text_of(PAM) == stock
    run(*INSTALL)
    assert logins_finding() == ["ok"]
    PAM.write_text(stock)  # As an upgrade of sshd may do.
    assert logins_finding() == ["warning"]
    assert str(PAM) in run("gpuclaim", "install", "node").stdout
    assert run(*INSTALL).stdout.endswith("Nothing to change.\n")

    workload = Workload()
    command = ssh("sh", "-c", 'echo in; read -r _; exec "$@"', "-", *workload.command)
    login = machine.start(*command, stdin=subprocess.PIPE)
    assert login.stdout.readline() == "in\n"
    assert opens(driver) == []
    bare.uninstall()
    assert text_of(PAM) == stock
    machine.finish(login, "\n")
    assert len(workload.started().bus_ids) == 4


@on_version_2
@pytest.mark.slow
def test_it_can_be_left_out_for_good(bare, driver):
    run(*INSTALL)
    run(*INSTALL, "--no-confine-logins")
    run(*INSTALL)
    run("gpuclaim", "install", "node")
    assert text_of(PAM) == STOCK_PAM.read_text()
    assert opens(driver) == [0, 1, 2, 3]
    assert logins_finding() == []


@on_version_2
def test_the_cgroup_of_a_login_goes_once_it_is_empty(cell, confining):
    name = run(
        *ssh("sed", "-n", "s|.*/gpuclaim-login|gpuclaim-login|p", "/proc/self/cgroup")
    ).stdout
    assert name
    wait_for(lambda: not list(confining.folder.parent.rglob(name.strip())))
    wait_for(lambda: not list(Path("/var/lib/gpuclaim/cgroups.node1").iterdir()))


@on_version_2
def test_a_job_that_is_not_confined_gives_its_logins_no_gpu_to_keep(cell, driver):
    configure(confine=False)
    cell.submit("-l", "gpu=1", hold=True).started()
    configure()
    assert opens(driver) == []


@on_version_2
def test_root_in_a_login_that_has_joined_a_job_drains_the_right_gpu_and_lives_on(
    cell, driver, confining
):
    bobs_job(cell)
    (job := cell.submit("-l", "gpu=1", hold=True)).started()
    (folder,) = confining.folder.glob(f"gpuclaim-sge-{job.id}.*")
    run(*ssh("true"))
    as_sudo_does = machine.script(f'echo $$ >{folder}/cgroup.procs && exec "$@"')
    assert driver.uuids(0) in run(as_sudo_does, "gpuclaim", "drain", "0", "--reason", "x").stdout
    daemon = machine.start(as_sudo_does, "sh", "-c", "echo in; exec sleep 600")
    assert daemon.stdout.readline() == "in\n"
    job.finish()
    assert (machine.alive(daemon.pid), folder.exists()) == (True, False)
    daemon.kill()
    daemon.wait()


@on_version_2
@pytest.mark.no_sensor
def test_old_figures_are_not_shown_as_the_nodes(cell, driver):
    run(*ssh("true"))
    os.utime(machine.STATE / "snapshot.json", (0, 0))
    driver.load(hangs=True)
    assert "no recent figures" in run(*ssh(GPUCLAIM, "status"), check=False).stderr
