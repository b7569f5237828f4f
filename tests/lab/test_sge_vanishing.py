"""However a job goes, the next one gets every GPU that is really free."""

import json
import os
import signal
from pathlib import Path

import pytest

from tests.lab.rig import machine
from tests.lab.rig.helpers import assert_all_free, held_job, next_job_gets
from tests.lab.rig.machine import ALICE, LOG, STATE, configure, run, text_of, wait_for
from tests.lab.rig.runs import Workload, outsider


@pytest.mark.no_sensor
def test_shepherd_and_job_killed_while_the_holder_is_stopped(cell, driver):
    job = held_job(cell, driver)
    (holder,) = machine.holders()
    os.kill(holder, signal.SIGSTOP)
    machine.kill(job.shepherd(), job.started().pid)
    assert_all_free(cell, driver)
    assert f"job={job.id}.1 user={ALICE} dropped the claim" in text_of(LOG)


@pytest.mark.root
@pytest.mark.parametrize("opened", [False, True])
def test_an_orphan_that_is_not_killed_keeps_its_gpus_until_it_ends(cell, driver, opened):
    configure(holder="none", confine=False)
    job = cell.submit("-l", "gpu=2", hold=True, open=opened)
    orphan = job.started().pid
    machine.kill(job.shepherd())
    job.wait_until_gone()

    assert next_job_gets(cell, driver, 2) == [2, 3]
    assert machine.states()[:2] == ["claimed"] * 2
    machine.kill(orphan)
    assert_all_free(cell, driver)


@pytest.mark.root
@pytest.mark.no_sensor
def test_a_group_id_reused_by_another_job_keeps_no_claim_alive(cell, driver):
    dead = held_job(cell, driver)
    other = cell.submit(hold=True)
    other.started()
    reused = int(text_of(other.spool / "config").partition("\n")[0].partition("=")[2])
    machine.kill(*machine.holders(), dead.shepherd(), dead.started().pid)
    edit_record(group_id=reused)
    assert_all_free(cell, driver)


def test_the_job_deletes_its_directory(cell, driver):
    doomed = Workload().folder
    job = held_job(cell, driver, "-wd", doomed)
    doomed.rmdir()
    job.let_go()
    wait_for(lambda: job.states() == ["Eqw"])
    wait_for(lambda: not machine.holders())
    assert "released" not in text_of(LOG)
    assert_all_free(cell, driver)


@pytest.mark.no_sensor
def test_qdel_during_the_prolog(cell, driver):
    configure(wait=60, deadline=120)
    driver.change(0, unlisted_mib=9000)
    job = cell.submit("-l", "gpu=4")
    wait_for((STATE / "lock").exists)
    run("qdel", job.id, user=ALICE)
    driver.change(0, unlisted_mib=0)
    job.wait_until_gone()
    assert_all_free(cell, driver)


@pytest.mark.parametrize("command", [["qdel"], ["qdel", "-f"]])
def test_qdel(cell, driver, command):
    job = held_job(cell, driver, open=True)
    run(*command, job.id)
    assert_all_free(cell, driver)


def test_the_time_limit(cell, driver):
    # The limit cannot be changed once the job runs, so one that ends it too early is raised.
    for seconds in (3, 12, 48):
        job = cell.submit("-l", f"gpu=2,h_rt={seconds}", hold=True, open=True)
        job.wait_until_gone()
        if job.reports():
            break
    (report,) = job.reports()
    assert not machine.alive(report.pid)
    assert f"job={job.id}.1 user={ALICE} released" in text_of(LOG)
    assert_all_free(cell, driver)


def test_a_rescheduled_job_gets_a_new_claim(cell, driver):
    job = held_job(cell, driver, "-r", "y")
    before = machine.claim_files()
    run("qmod", "-rj", job.id, check=False)
    assert driver.indices(job.started(2).bus_ids) == [0, 1]
    assert set(machine.claim_files()).isdisjoint(before)
    job.finish()
    assert_all_free(cell, driver)


def rerun_beside_its_orphan(cell, driver):
    """Returns the job, its first run's pid, and its second run's report."""
    # A new execd hands out the same group ids again, and would kill the orphan with the rerun.
    cell.reconfigure(execd_params="ENABLE_ADDGRP_KILL=false")
    job = held_job(cell, driver, "-r", "y")
    orphan = job.started().pid
    # With execd down, nobody reports the job as over.
    cell.stop_execd()
    machine.kill(job.shepherd())
    machine.remove(job.spool)
    run("qmod", "-f", "-rj", job.id, check=False)
    cell.start_execd()
    return job, orphan, job.started(2)


@pytest.mark.root
@pytest.mark.slow
def test_a_rerun_ends_its_own_orphan_before_it_takes_its_gpus(cell, driver):
    job, orphan, rerun = rerun_beside_its_orphan(cell, driver)
    assert not machine.alive(orphan)
    assert driver.indices(rerun.bus_ids) == [0, 1]
    job.finish()
    assert_all_free(cell, driver)


@pytest.mark.root
@pytest.mark.slow
def test_a_rerun_does_not_release_the_claim_of_an_orphan_that_is_spared(cell, driver):
    configure(kill_leftovers=False)
    job, orphan, rerun = rerun_beside_its_orphan(cell, driver)
    assert driver.indices(rerun.bus_ids) == [2, 3]

    machine.kill(rerun.pid)
    job.wait_until_gone()
    assert machine.alive(orphan)
    assert machine.states() == ["claimed", "claimed", "free", "free"]


def test_an_execd_restart(cell, driver):
    job = held_job(cell, driver)
    shepherd = job.shepherd()
    cell.stop_execd()
    cell.start_execd()
    assert next_job_gets(cell, driver, 2) == [2, 3]
    job.let_go()
    wait_for(lambda: not machine.alive(shepherd))
    # The new execd is slow to notice.
    run("qdel", "-f", job.id, check=False)
    assert_all_free(cell, driver)


@pytest.mark.no_sensor
def test_reused_pids_neither_keep_a_claim_nor_get_killed(cell, driver):
    job = held_job(cell, driver)
    pids = [job.shepherd(), *machine.holders()]
    machine.kill(*pids, job.started().pid)
    job.wait_until_gone()
    wait_for(lambda: not any(Path(f"/proc/{pid}").exists() for pid in pids))

    def outsider_with(pid):
        Path("/proc/sys/kernel/ns_last_pid").write_text(str(pid - 1))  # The lab's own counter.
        process = machine.start("sleep", "infinity")
        if process.pid == pid:
            return process
        process.kill()
        return None

    bystanders = [wait_for(lambda pid=pid: outsider_with(pid)) for pid in pids]
    assert_all_free(cell, driver)
    assert [process.poll() for process in bystanders] == [None, None]
    machine.kill(*pids)


def edit_record(**changes):
    path = machine.claim_files()[0]
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def test_a_damaged_record_still_holds_until_its_job_ends(cell, driver):
    configure(holder="none")
    job = cell.submit("-l", "gpu=2", hold=True)
    job.started()
    machine.claim_files()[0].write_text('{"version": 1, "uui')
    assert next_job_gets(cell, driver, 2) == [2, 3]
    job.finish()
    assert_all_free(cell, driver)


def test_stray_files_among_the_claims_block_nothing(cell, driver):
    claims = STATE / "claims"
    claims.mkdir(parents=True)
    (claims / "garbage").write_bytes(b"\xff")
    (claims / f"{driver.uuids(0)}@nonsense").touch()
    os.mkfifo(claims / f"{driver.uuids(1)}@sge-1.1-4000000-1")
    assert next_job_gets(cell, driver, 4) == [0, 1, 2, 3]


@pytest.mark.no_sensor
def test_a_full_state_folder(cell, driver):
    configure(wait=0, max_rounds=2)
    with machine.mounted("-t", "tmpfs", "-o", "size=64k,mode=755", "small", STATE):
        running = held_job(cell, driver)
        run("dd", "if=/dev/zero", f"of={STATE}/filler", check=False)
        refusal = cell.submit("-l", "gpu=1").wait_until_refused()
        assert "cannot use /run/gpuclaim: No space left on device" in refusal
        assert "attempt 2 of 2" in refusal
        assert cell.submit().finish().bus_ids == []
        running.finish()
        assert machine.holders() == []
        (STATE / "filler").unlink()
        assert_all_free(cell, driver)


@pytest.mark.no_sensor
def test_a_claim_from_before_a_reboot_is_dead_even_if_its_pid_is_alive(cell, driver):
    cell.define_consumables(capacity=8, gpu="JOB")
    held_job(cell, driver)
    machine.kill(*machine.holders())
    edit_record(boot="an earlier boot")
    assert_all_free(cell, driver)


def test_a_reboot(cell, driver):
    job = held_job(cell, driver)
    cell.stop_execd()
    machine.kill(job.shepherd(), job.started().pid, *machine.holders())
    machine.remove(STATE)
    cell.start_execd()
    run("qdel", "-f", job.id, check=False)
    assert_all_free(cell, driver)


def leave_a_process(cell, driver):
    cell.reconfigure(execd_params="ENABLE_ADDGRP_KILL=false")
    script = 'setsid "$@" & while [ ! -e leave ]; do sleep 0.05; done'
    job = cell.submit("-l", "gpu=1", script=script, hold=True, open=True)
    return job, job.started().pid


def test_a_leftover_process_keeps_its_gpu_busy_and_is_named(cell, driver):
    configure(kill_leftovers=False)
    job, pid = leave_a_process(cell, driver)
    (job.folder / "leave").touch()
    job.wait_until_gone()

    named = f"pid {pid} (python, {ALICE})"
    assert f"job={job.id}.1 user={ALICE} left on {driver.uuids(0)}: {named}" in text_of(LOG)
    assert machine.status()[0]["reason"] == f"in use by {named}"
    assert next_job_gets(cell, driver, 1) == [1]


@pytest.mark.root
def test_an_unconfined_jobs_leftovers_are_killed_if_they_are_provably_its_own(cell, driver):
    configure(confine=False)
    job, leftover = leave_a_process(cell, driver)
    same_user = outsider(driver, 0, user=ALICE)
    driver.change(0, phantom_pid=cell.qmaster)
    (job.folder / "leave").touch()
    job.wait_until_gone()

    assert not machine.alive(leftover)
    assert machine.alive(same_user)
    assert machine.alive(cell.qmaster)
    assert f"killed what it left: pid {leftover} (python, alice)\n" in text_of(LOG)
