"""The holder keeps contexts for as long as the job lives, and never gets in its way."""

import os
import signal
from pathlib import Path

import pytest

from tests.lab.rig import machine
from tests.lab.rig.driver import EXCLUSIVE_PROCESS
from tests.lab.rig.machine import ALICE, BIN, LOG, configure, run, text_of, wait_for


def held_job(cell, driver, count=2):
    job = cell.submit("-l", f"gpu={count}", hold=True)
    wait_for(lambda: driver.in_use() == list(range(count)), explain=job.explain)
    (holder,) = machine.holders()
    return job, holder


def uses_pycuda(pid):
    return "pycuda/_driver" in Path(f"/proc/{pid}/maps").read_text()


@pytest.mark.parametrize("backend", ["auto", "pycuda", "driver"])
def test_one_holder_keeps_a_context_on_each_gpu_as_the_jobs_owner(cell, driver, backend):
    configure(holder=backend)
    job, holder = held_job(cell, driver)

    assert driver.pids(0) == driver.pids(1) == [holder]
    assert uses_pycuda(holder) == (backend != "driver")
    assert machine.status()[0]["processes"][0]["user"] == ALICE
    job.finish()
    assert not machine.alive(holder)
    assert "holder:" not in text_of(LOG)


def test_auto_falls_back_to_the_driver_without_pycuda(cell, driver):
    (package,) = BIN.parent.glob("lib/*/site-packages/pycuda")
    with machine.mounted("-t", "tmpfs", "empty", package):
        job, holder = held_job(cell, driver)
        assert not uses_pycuda(holder)
        job.finish()


def test_with_no_holder_the_ledger_alone_keeps_jobs_apart(cell, driver):
    configure(holder="none")
    cell.submit("-l", "gpu=2", hold=True).started()
    assert driver.indices(cell.submit("-l", "gpu=1").finish().bus_ids) == [2]
    assert driver.in_use() == []


def holder_notes(job):
    notes = wait_for(lambda: "".join(map(text_of, machine.STATE.glob("claims/notes@*"))))
    job.finish()
    assert job.output == ""
    assert f"holder: {notes.splitlines()[0]}" in text_of(LOG)
    return notes


@pytest.mark.parametrize("backend", ["torch", "cupy"])
def test_a_holder_that_fails_is_logged_and_the_job_runs(cell, backend):
    configure(holder=backend)
    notes = holder_notes(cell.submit("-l", "gpu=1", hold=True))
    assert f"No module named '{backend}'" in notes


def test_the_holder_takes_no_context_on_the_wrong_bus_id(cell, driver):
    driver.change(0, cuda_bus_id="0000:99:00.0")
    job = cell.submit("-l", "gpu=2", hold=True)
    wait_for(lambda: driver.pids(1))
    assert driver.pids(0) == []
    assert "is at 0000:99:00.0, not at 0000:3B:00.0" in holder_notes(job)


def test_the_holder_does_not_lock_a_job_out_of_an_exclusive_gpu(cell, driver):
    driver.change(0, compute_mode=EXCLUSIVE_PROCESS)
    gate = 'while [ ! -e start ]; do sleep 0.05; done; exec "$@"'
    job = cell.submit("-l", "gpu=2", script=gate, open=True)
    wait_for(lambda: driver.pids(1))
    (job.folder / "start").touch()
    assert driver.indices(job.finish().bus_ids) == [0, 1]


def test_the_holder_takes_no_context_under_mps(cell, driver):
    os.mkdir("/tmp/nvidia-mps")
    Path("/tmp/nvidia-mps/control").touch()
    try:
        assert "MPS is running" in holder_notes(cell.submit("-l", "gpu=1", hold=True))
    finally:
        machine.remove(Path("/tmp/nvidia-mps"))


def test_the_holder_steps_aside_only_where_the_job_has_arrived(cell, driver):
    configure(holder_steps_aside=True)
    job = cell.submit("-l", "gpu=2", script='CUDA_VISIBLE_DEVICES=1 "$@"', hold=True, open=True)
    pid = job.started().pid
    (holder,) = wait_for(lambda: driver.pids(0))
    wait_for(lambda: driver.pids(1) == [pid])
    assert driver.pids(0) == [holder]


def test_the_prolog_does_not_wait_for_a_slow_context(cell, driver):
    driver.change(0, context_ms=600_000)
    job = cell.submit("-l", "gpu=1")
    assert driver.indices(job.finish().bus_ids) == [0]
    assert machine.holders() == []


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
def test_a_claim_outlasts_its_holder(cell, driver, blow):
    job, holder = held_job(cell, driver)
    os.kill(holder, blow)
    assert driver.indices(cell.submit("-l", "gpu=1").finish().bus_ids) == [2]
    job.finish()
    assert not machine.alive(holder)
    assert machine.states() == ["free"] * 4


def test_a_holder_leaves_by_itself_when_the_job_vanishes(cell, driver):
    job, holder = held_job(cell, driver)
    pid = job.started().pid
    machine.kill(job.shepherd(), pid)
    wait_for(lambda: not machine.alive(holder))
    assert run("gpuclaim", "status").stdout.count("free") == 4
