"""The holder keeps contexts for as long as the job lives, and never gets in its way."""

import os
import shutil
import signal
from pathlib import Path

import pytest

from tests.lab.rig import machine
from tests.lab.rig.driver import EXCLUSIVE_PROCESS, Driver, uniform_node
from tests.lab.rig.helpers import held_job, without_package
from tests.lab.rig.machine import ALICE, BIN, LOG, WORK, configure, run, text_of, wait_for
from tests.lab.rig.programs import gpuclaim_run
from tests.lab.rig.runs import Workload


def uses_pycuda(pid):
    return "pycuda/_driver" in Path(f"/proc/{pid}/maps").read_text()


@pytest.mark.parametrize("backend", ["auto", "pycuda", "driver"])
@pytest.mark.variants
def test_one_holder_keeps_a_context_on_each_gpu_as_the_jobs_owner(cell, driver, backend):
    configure(holder=backend)
    job = held_job(cell, driver)
    (holder,) = machine.holders()

    assert driver.pids(0) == driver.pids(1) == [holder]
    assert uses_pycuda(holder) == (backend != "driver")
    assert machine.status()[0]["processes"][0]["user"] == ALICE
    job.finish()
    assert not machine.alive(holder)
    assert "holder:" not in text_of(LOG)


def test_auto_falls_back_to_the_driver_without_pycuda(cell, driver):
    with without_package("pycuda"):
        job = held_job(cell, driver)
        (holder,) = machine.holders()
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
    with without_package(backend):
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
    job = held_job(cell, driver)
    (holder,) = machine.holders()
    os.kill(holder, blow)
    assert driver.indices(cell.submit("-l", "gpu=1").finish().bus_ids) == [2]
    job.finish()
    assert not machine.alive(holder)
    assert machine.states() == ["free"] * 4


def test_a_holder_leaves_by_itself_when_the_job_vanishes(cell, driver):
    job = held_job(cell, driver)
    (holder,) = machine.holders()
    pid = job.started().pid
    machine.kill(job.shepherd(), pid)
    wait_for(lambda: not machine.alive(holder))
    assert run("gpuclaim", "status").stdout.count("free") == 4


@pytest.mark.parametrize("record_usage", [True, False])
def test_the_holder_leaves_a_gpu_that_is_made_exclusive_later(cell, driver, record_usage):
    configure(record_usage=record_usage)
    gate = 'while [ ! -e start ]; do sleep 0.05; done; exec "$@"'
    job = cell.submit("-l", "gpu=2", script=gate, open=True)
    (holder,) = wait_for(lambda: driver.pids(1))
    driver.change(0, compute_mode=EXCLUSIVE_PROCESS)
    wait_for(lambda: not driver.pids(0))
    assert driver.pids(1) == [holder]
    (job.folder / "start").touch()
    assert driver.indices(job.finish().bus_ids) == [0, 1]
    assert f"holder: dropped its context on {driver.uuids(0)}" in text_of(LOG)


@pytest.mark.parametrize("has_bus_id", [True, False])
def test_the_holder_keeps_no_other_gpu_open(has_bus_id, driver):
    driver = Driver(uniform_node(4, failing_call="" if has_bus_id else "GetPciInfo"))
    gpuclaim_run("--include", "2").started()
    (holder,) = wait_for(lambda: driver.pids(2))
    wait_for(lambda: machine.status()[2]["idle_seconds"] is not None)
    assert driver.opened_by(holder) == [2]


def test_a_trials_supervisor_keeps_no_other_gpu_open(driver):
    driver = Driver(uniform_node(4))
    work = Workload("open", "hold")
    sweep = ["gpuclaim", "sweep", "-p", "n=1", "--include", "2", "--out", WORK / "out", "--"]
    process = machine.start(*sweep, *work.command, "n={n}", user=ALICE)
    supervisor = machine.parent_of(work.started().pid)
    wait_for(lambda: driver.opened_by(supervisor) == [2])
    work.let_go()
    assert machine.finish(process).returncode == 0


def test_the_holder_is_not_held_up_by_another_gpu_that_hangs(cell, driver):
    driver.change(1, hangs=True)  # NVML counts this one first.
    cell.submit("-l", "gpu=1", hold=True).started()
    wait_for(lambda: "sampled_seconds" in "".join(map(text_of, machine.STATE.glob("*/usage@*"))))


def run_with_back_end(source, *options):
    """Starts a command under `gpuclaim run`, with `source` as its holder's PyTorch."""
    (WORK / "torch.py").write_text(source)
    gpuclaim_run("--holder", "torch", *options, env={"PYTHONPATH": str(WORK)}).started()


def test_a_back_end_may_write_large_files_and_leaves_no_bytecode(driver):
    run_with_back_end(
        f"def zeros(*_, **__): open('{WORK}/cache', 'wb').write(bytes(1 << 20)); 1 / 0"
    )
    wait_for(lambda: "made no context" in users_notes())
    assert "division by zero" in users_notes()
    assert (WORK / "cache").stat().st_size == 1 << 20
    assert list(WORK.glob("__pycache__/*")) == []


def test_a_noisy_back_end_cannot_fill_the_ledger(driver):
    run_with_back_end(f"import sys; sys.stderr.write('x' * (1 << 22)); open('{WORK}/done', 'w')")
    wait_for((WORK / "done").exists)
    wait_for(lambda: len(users_notes()) == 1 << 16)


def test_the_last_words_of_a_back_end_that_crashes_are_kept(driver):
    run_with_back_end("import os; os.write(2, b'out of threads'); os._exit(1)")
    wait_for(lambda: users_notes() == "out of threads")


def test_the_holder_takes_no_context_on_a_gpu_that_has_just_been_made_exclusive(driver):
    """The change comes while the back end is busy with the first GPU."""
    source = f"""
import os, time
def zeros(*_, device):
    open('{WORK}/' + device, 'w')
    while not os.path.exists('{WORK}/changed'): time.sleep(0.02)
"""
    run_with_back_end(source, "--gpus", "2")
    wait_for((WORK / "cuda:0").exists)
    driver.change(1, compute_mode=EXCLUSIVE_PROCESS)
    (WORK / "changed").touch()
    wait_for(lambda: f"on {driver.gpus[1].bus_id}: its compute mode has changed" in users_notes())
    assert not (WORK / "cuda:1").exists()


def users_notes():
    return "".join(map(text_of, machine.USER_STATE.glob("claims/notes@*")))


def test_a_holder_leaves_an_environment_without_bytecode_working(driver):
    """uv installs no .pyc files, so the holder is the first to import pycuda and NumPy."""
    fresh = WORK / "fresh"
    shutil.copytree(BIN.parent, fresh, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    python = [fresh / "bin/python", "-I"]
    machine.start(*python, "-m", "gpuclaim", "run", *Workload("hold").command)
    (holder,) = wait_for(lambda: driver.pids(0))
    assert uses_pycuda(holder)
    assert run(*python, "-c", "import numpy; print(numpy.ones(2).sum())").stdout == "2.0\n"
