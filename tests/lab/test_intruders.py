"""Processes on a claimed GPU that are not the claim's."""

import json
import re
from pathlib import Path

import pytest

from tests.lab.rig import machine
from tests.lab.rig.batch import HISTORY, Batch
from tests.lab.rig.machine import (
    ALICE,
    BOB,
    CAROL,
    LOG,
    STATE,
    WORK,
    configure,
    run,
    text_of,
    wait_for,
)
from tests.lab.rig.programs import gpuclaim_run, holding
from tests.lab.rig.runs import Workload, outsider

pytestmark = pytest.mark.root


def start_job(request, scheduler, **options):
    system = request.getfixturevalue(scheduler)
    if scheduler == "cell":
        return system.submit("-l", "gpu=1", hold=True, **options)
    return system.start().submit("--gres=gpu:1", hold=True, **options)


def intruders(user=BOB):
    return [each["pid"] for gpu in machine.status(user) for each in gpu["intruders"]]


def wait_for_next_samples(state=STATE):
    for _ in range(2):
        before = [text_of(path) for path in state.glob("claims/usage@*")]
        wait_for(lambda before=before: [text_of(p) for p in state.glob("claims/usage@*")] != before)


@pytest.mark.parametrize("scheduler", ["cell", "cluster"])
@pytest.mark.parametrize("user", [BOB, ALICE], ids=["another user", "the job's own user"])
@pytest.mark.variants
def test_an_outsider_is_shown_named_to_the_job_and_recorded(request, driver, scheduler, user):
    victim = start_job(request, scheduler, open=True)
    victim.started()
    pid = outsider(driver, 0, user=user)
    assert machine.status(CAROL)[0]["intruders"] == [{"pid": pid, "job": None, "user": user}]
    assert f"intruder: pid {pid} (python, {user}), started" in run("gpuclaim", "status").stdout
    metrics = run("gpuclaim", "status", "--prometheus").stdout
    assert re.search(rf'gpu_intruders_by_user\{{index="0".*user="{user}".* 1.0', metrics)
    victim.wait_for(lambda: f"pid {pid} (python, {user}) is using a GPU" in victim.output)
    machine.kill(pid)
    victim.finish()

    assert victim.output.count("is using a GPU") == 1
    assert f"intruder on {driver.uuids(0)}: pid {pid} (python, {user})" in text_of(LOG)
    (recorded,) = json.loads(text_of(HISTORY))["gpus"][0]["intruders"]
    assert (recorded["pid"], recorded["user"], recorded["name"]) == (pid, user, "python")


def test_an_intruder_from_another_job_is_named_by_that_job(cell):
    machine.configure(confine=False)
    victim = cell.submit("-l", "gpu=1", hold=True)
    victim.started()
    other = cell.submit(script='CUDA_VISIBLE_DEVICES=0 "$@"', hold=True, open=True, user=BOB)
    named = f"pid {other.started().pid} (python, {BOB}, job {other.id})"
    victim.wait_for(lambda: named in victim.output)
    victim.finish()
    assert f"job {victim.id} was disturbed by {named}" in victim.output


@pytest.mark.parametrize("scheduler", ["cell", "cluster"])
def test_both_jobs_and_the_log_are_told_while_they_run(request, driver, scheduler):
    configure(confine=False)
    victim = start_job(request, scheduler)
    victim.started()
    script = f'CUDA_VISIBLE_DEVICES={driver.uuids(0)} "$@" 2>/dev/null; true'
    stray = request.getfixturevalue(scheduler).submit(script=script, hold=True, open=True, user=BOB)
    pid = stray.started().pid
    stray.wait_for(lambda: f"pid {pid} of this job is using {driver.uuids(0)}" in stray.output)
    stray.wait_for(lambda: f"intruder on {driver.uuids(0)}: pid {pid} (" in text_of(LOG))
    wait_for_next_samples()
    assert stray.output.count("gpuclaim:") == 1


@pytest.mark.parametrize("gpus", [0, 1])
def test_a_job_on_a_free_gpu_is_logged_and_told(batch, driver, gpus):
    configure(confine=False)
    stray = batch.running(gpus, script=f'CUDA_VISIBLE_DEVICES={driver.uuids(3)} "$@"; true')
    named = f"intruder on {driver.uuids(3)}, which is free: pid {stray.started().pid} (python"
    stray.wait_for(lambda: named in text_of(LOG) and "which the job was not given" in stray.output)
    (monitor,) = machine.node_monitors("free_gpus")
    wait_for(lambda: driver.opened_by(monitor) == [])
    stray.finish()
    wait_for(lambda: not machine.node_monitors())
    assert text_of(LOG).count("intruder") == 1


def test_confined_jobs_need_no_monitor_for_the_node(cell, confining):
    cell.submit(hold=True).started()
    assert machine.node_monitors() == []


def test_a_slurm_job_that_gpuclaim_has_not_seen_is_not_accused(cluster, driver):
    batch = Batch("slurm", cluster.start())
    older = batch.running()
    machine.kill(*machine.holders(), *machine.monitors())
    for pattern in ("run/gpuclaim/*/*slurm-{}*", "var/lib/gpuclaim/*/*slurm-{}*"):
        for path in Path("/").glob(pattern.format(older.id)):
            path.unlink()
    stray = batch.running(0, script=f'CUDA_VISIBLE_DEVICES={driver.uuids(3)} "$@"; true')
    stray.wait_for(lambda: "was not given" in stray.output)
    assert (older.output, text_of(LOG).count("intruder")) == ("", 1)


def test_an_intruder_that_hidepid_hides_is_still_recorded(cell, driver):
    with machine.mounted("-t", "proc", "-o", "hidepid=2", "proc", "/proc"):
        victim = cell.submit("-l", "gpu=1", hold=True)
        victim.started()
        pid = outsider(driver, 0)
        wait_for(lambda: str(pid) in "".join(map(text_of, STATE.glob("claims/usage@*"))))
        victim.finish()
    assert f"pid {pid} (" in text_of(LOG)


@pytest.mark.parametrize("scheduler", ["cell", "cluster"])
def test_a_jobs_own_processes_and_ignored_ones_are_no_intruders(request, driver, scheduler):
    configure(ignore_processes=["monitor"])
    # The stray comes second, since `gpuclaim run` refuses a GPU that is in use.
    stray = 'until [ -e stray ]; do sleep 0.05; done; (setsid "$@" &)'
    script = f'{machine.BIN}/gpuclaim run -- "$@" & {stray}; wait'
    job = start_job(request, scheduler, open=True, script=script)
    ignored = Workload("open", "hold")
    (WORK / "monitor").symlink_to(ignored.command[0])
    machine.start(WORK / "monitor", *ignored.command[1:], user=BOB)
    ignored.started()
    job.started()
    (job.folder / "stray").touch()
    job.started(2)
    wait_for_next_samples()
    assert intruders() == []
    job.finish()
    assert "is using a GPU" not in job.output
    assert "intruder" not in text_of(LOG)


def test_a_task_with_no_shepherd_hook_is_not_taken_for_an_intruder(cell):
    script = 'qrsh -V -inherit node1 env -u GPUCLAIM_CLAIM "$@"'
    job = cell.submit("-pe", "smp", "2", "-l", "gpu=1", hold=True, open=True, script=script)
    assert job.started().bus_ids
    assert intruders() == []


def test_a_users_claim_is_told_too(driver):
    with (WORK / "errors").open("w") as errors:
        (WORK / "errors").chmod(0o666)
        work = gpuclaim_run("--summary", work=("hold", "open"), stderr=errors)
    work.started()
    assert intruders() == []
    pid = outsider(driver, 0)
    assert intruders() == [pid]
    wait_for(lambda: f"pid {pid} (python, {BOB}) is using a GPU" in text_of(WORK / "errors"))
    work.let_go()
    work.process.wait()
    # The command's own later lines must not overwrite it.
    assert text_of(WORK / "errors").startswith(f"gpuclaim: pid {pid} ")


def test_a_daemon_that_a_users_claim_has_started_is_its_own(driver):
    work = Workload("open", "hold")
    (WORK / "sleep").symlink_to("/bin/sleep")
    script = f'(setsid "$@" &); exec {WORK}/sleep 600'
    machine.start("gpuclaim", "run", "sh", "-c", script, "sh", *work.command, user=ALICE)
    work.started()
    assert intruders(BOB) == intruders(ALICE) == intruders(None) == []


def test_whoever_asks_to_share_has_no_intruders(driver):
    outsider(driver, 0)
    holding("include=[0], share=True")
    assert intruders() == []


@pytest.mark.parametrize("has_client", [True, False])
def test_a_docker_container_is_the_claims_own_if_the_claim_runs_docker(driver, has_client):
    (command := WORK / ("docker" if has_client else "sleep")).symlink_to("/bin/sleep")
    machine.start("gpuclaim", "run", command, "600", user=ALICE)
    wait_for(lambda: machine.find_processes("", start=f"{command} "))
    pid = outsider(driver, 0, user=None)
    (WORK / "cgroup").write_text("0::/system.slice/docker-5e2f.scope\n")
    with machine.mounted("--bind", WORK / "cgroup", f"/proc/{pid}/cgroup"):
        assert intruders() == ([] if has_client else [pid])
