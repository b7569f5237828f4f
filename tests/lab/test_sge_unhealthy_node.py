"""Healthy GPUs keep serving, hooks end, and messages name the cause and the remedy."""

import fcntl
import os
import signal

import pytest

from tests.lab.rig import machine
from tests.lab.rig.cell import SPOOL
from tests.lab.rig.driver import GPU_IS_LOST, VERSION_MISMATCH
from tests.lab.rig.helpers import assert_no_claim_or_holder
from tests.lab.rig.machine import BIN, CONFIG, LOG, STATE, configure, run, text_of, wait_for
from tests.lab.rig.runs import outsider

pytestmark = pytest.mark.no_sensor
IMPATIENT = {"wait": 0, "max_rounds": 1}


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda driver: driver.uninstall(), "is missing; install the NVIDIA driver"),
        (lambda driver: driver.unload(), "is not loaded; try `modprobe nvidia`"),
        (lambda driver: driver.load(error=VERSION_MISMATCH), "differ in version; reboot"),
        (lambda driver: driver.load(hangs=True), "gave no answer in"),
    ],
    ids=["missing", "unloaded", "mismatch", "hangs"],
)
@pytest.mark.variants
def test_without_a_driver_only_gpu_jobs_are_refused(cell, driver, fault, message):
    configure(**IMPATIENT)
    fault(driver)
    with_gpu, without = cell.submit("-l", "gpu=1"), cell.submit()
    assert message in with_gpu.wait_until_refused()
    assert without.finish().environment["CUDA_VISIBLE_DEVICES"] == ""
    wait_for(lambda: not machine.find_processes("gpuclaim.lifecycle"))


def test_an_old_driver_still_shows_busy_gpus(cell, driver):
    driver.break_up_pair()
    driver.downgrade()
    driver.change(0, context_mib=10)
    outsider(driver, 0)
    assert driver.indices(cell.submit("-l", "gpu=2").finish().bus_ids) == [1, 2]


def test_one_unhealthy_gpu_among_healthy_ones(cell, driver):
    configure(**IMPATIENT)
    driver.change(0, error=GPU_IS_LOST)
    driver.change(1, ecc_errors=-1)
    fits, too_large = cell.submit("-l", "gpu=3"), cell.submit("-l", "gpu=4")
    assert driver.indices(fits.finish().bus_ids) == [1, 2, 3]
    assert "fallen off the bus; reset it" in too_large.wait_until_refused()


def test_the_epilog_releases_although_the_driver_hangs(cell, driver):
    job = cell.submit("-l", "gpu=1", hold=True)
    job.started()
    driver.load(hangs=True)
    job.finish()
    assert job.output == ""
    assert_no_claim_or_holder()
    assert "could not look for leftover processes" in text_of(LOG)


def test_a_lock_that_is_never_released(cell):
    configure(**IMPATIENT)
    with (STATE / "lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        refusal = cell.submit("-l", "gpu=1").wait_until_refused()
    assert "another process keeps /run/gpuclaim/lock locked" in refusal


def prolog_without_job_file():
    """A prolog that has to ask qstat, as under other flavours of Grid Engine."""
    file = f'{SPOOL}/execd/*/jobs/00/0000/$(printf %04d "$JOB_ID").1'
    return machine.script(
        f'file=$(echo {file}); mv "$file" {SPOOL}/aside\n'
        f"{BIN}/gpuclaim-prolog\n"
        f'status=$?; mv {SPOOL}/aside "$file"; exit $status'
    )


@pytest.mark.parametrize("how", ["killed", "stopped"])
@pytest.mark.parametrize("needs_qstat", [False, True])
@pytest.mark.variants
def test_qmaster_down_during_the_prolog(cell, driver, how, needs_qstat):
    configure(wait=0)
    gate = machine.script(': >arrived; while [ ! -e proceed ]; do sleep 0.05; done; "$1"')
    prolog = prolog_without_job_file() if needs_qstat else BIN / "gpuclaim-prolog"
    cell.set_queue(prolog=f"root@{gate} {prolog}")
    job = cell.submit("-l", "gpu=1")
    wait_for((job.folder / "arrived").exists)
    if how == "killed":
        cell.stop_qmaster()
    else:
        os.kill(cell.qmaster, signal.SIGSTOP)
    try:
        (job.folder / "proceed").touch()
        job.wait_for(lambda: job.reports() or "goes back to the queue" in job.output)
    finally:
        if how == "killed":
            cell.start_qmaster()
        else:
            os.kill(cell.qmaster, signal.SIGCONT)
    assert "check that qmaster is up" in job.output if needs_qstat else job.output == ""
    if how == "killed":  # execd would take half a minute to reconnect.
        cell.stop_execd()
        cell.start_execd()
    assert driver.indices(job.finish().bus_ids) == [0]


def test_a_node_that_is_not_a_submit_host(cell):
    configure(**IMPATIENT)
    cell.add_node2()
    run("qconf", "-ds", "node2")
    assert len(cell.submit("-l", "gpu=1,hostname=node2").finish().bus_ids) == 1
    cell.set_queue(prolog=f"root@{prolog_without_job_file()}")
    refusal = cell.submit("-l", "gpu=1,hostname=node2").wait_until_refused()
    assert "make this node a submit host with `qconf -as`" in refusal


def test_a_broken_config_stops_jobs_but_not_the_epilog(cell):
    running = cell.submit("-l", "gpu=1", hold=True)
    running.started()
    configure(exlude=[0])
    waiting = cell.submit("-l", "gpu=1")
    complaint = f"{CONFIG}: unknown key 'exlude'; did you mean 'exclude'?"
    waiting.wait_for(lambda: complaint in waiting.output)
    running.finish()
    assert waiting.reports() == []
    assert_no_claim_or_holder()
    configure(exclude=[0])
    assert len(waiting.finish().bus_ids) == 1


@pytest.mark.parametrize("body", ["exit 0", "exit 1", "kill -SEGV $$", "exec /missing/python"])
@pytest.mark.variants
def test_a_broken_interpreter(cell, body):
    hooks = machine.hooks_with_interpreter(body)
    cell.use_hooks(hooks)
    refusal = cell.submit("-l", "gpu=1").wait_until_refused()
    assert f"the prolog failed: {hooks}/python3 ended with status" in refusal
    assert "the prolog failed" in text_of(LOG)


def test_a_step_that_ignores_its_timeout_is_cut_off(cell):
    configure(deadline=3)
    program = machine.script(
        "import runpy, sys, time; sys.argv = sys.argv[3:]\n"
        "sys.addaudithook(lambda event, _: event == 'os.posix_spawn' and time.sleep(999))\n"
        "runpy.run_module(sys.argv[0], run_name='__main__')"
    )
    cell.use_hooks(machine.hooks_with_interpreter(f'exec {BIN}/python -I {program} "$@"'))
    assert "ran past its deadline" in cell.submit("-l", "gpu=1").wait_until_refused()
