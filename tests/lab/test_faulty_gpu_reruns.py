"""Submitted jobs and sweeps that fail on a faulty GPU say so, and run again elsewhere."""

import json

import pytest

from tests.lab.rig import machine
from tests.lab.rig.driver import GPU_IS_LOST, RESET, Driver, uniform_node
from tests.lab.rig.hosts import second_host
from tests.lab.rig.machine import ALICE, LAB, WORK, run, wait_for
from tests.lab.rig.researcher import (
    UNTIL_TOLD,
    comes_to,
    gpuclaim,
    listed,
    skip_slurms_delay,
    submitted,
)
from tests.lab.rig.runs import Workload

pytestmark = pytest.mark.root


@pytest.fixture
def _may_drain(request, system):
    if system == "slurm":
        request.getfixturevalue("cluster").may_drain = True


def sweep(work, *options):
    """Each trial runs the workload."""
    words = ["sweep", "--out", WORK / "out", *options, "--", *work.command, "n={n}"]
    return machine.start("gpuclaim", *words, user=ALICE)


def trials():
    return json.loads(gpuclaim("results", WORK / "out", "--json").stdout)["trials"]


@pytest.mark.usefixtures("_may_drain")
def test_wait_and_jobs_say_that_the_gpu_was_faulty(system, driver):
    work = Workload("open", "hold")
    words = ["submit", "--scheduler", system, "--wait", "--", *work.command]
    waiting = machine.start("gpuclaim", *words, user=ALICE)
    pid = work.started().pid
    driver.change(0, error=GPU_IS_LOST)
    machine.kill(pid)
    done = machine.finish(waiting)
    reason = "failed on a faulty GPU: GPU "
    assert done.returncode == 137
    assert reason in done.stderr
    assert "of node1: it has fallen off the bus" in done.stderr
    (job,) = listed().values()
    assert (job["state"], job["reason"].startswith(reason)) == ("failed", True)


@pytest.mark.variants
def test_a_programs_own_failure_is_not_run_again(system, driver):
    work = Workload("open", "hold")
    job = submitted(system, "--time", "1h", "--requeue", "2", "--", *work.command)
    pid = work.started().pid
    driver.xid(0, 31)
    machine.kill(pid)
    assert comes_to("failed", job)["reason"] == "was killed by SIGKILL"
    assert len(work.reports()) == 1


@pytest.mark.parametrize("system", ["sge", "local"], indirect=True)
@pytest.mark.parametrize("fault", [{}, {"recovery_action": RESET}], ids=["silent", "known"])
def test_requeue_runs_the_job_again_on_another_gpu(system, driver, fault):
    work = Workload("open")
    gate = "touch began; until [ -e go ]; do sleep 0.1; done"
    command = ["sh", "-c", f'{gate}; exec "$@"', "sh", *work.command]
    job = submitted(system, "--requeue", "1", "--", *command)
    wait_for((WORK / "began").exists)
    driver.change(0, no_context=True, **fault)
    (WORK / "go").touch()
    assert comes_to("succeeded", job)["run"] == 2
    assert [driver.indices(report.bus_ids) for report in work.reports()] == [[1]]
    assert "requeued after a GPU's fault (1 of 1)" in gpuclaim("logs", job).stdout


def test_a_gpu_that_is_mended_serves_that_users_later_jobs(cell, driver):
    driver.change(0, no_context=True)
    comes_to("failed", submitted("sge", "--", *Workload("open").command))
    driver.change(0, no_context=False)
    wait_for(lambda: machine.states()[0] == "free")
    job = submitted("sge", "--", "sh", "-c", f"{UNTIL_TOLD}; gpuclaim run true")
    wait_for(lambda: driver.pids(0))
    (WORK / "go").touch()
    assert comes_to("succeeded", job)["run"] == 1


def test_a_stub_of_the_cuda_library_is_not_blamed_on_the_gpu(driver):
    (WORK / "stub.c").write_text("int cuInit() { return 34; } int cuGetErrorString() { return 0; }")
    run("gcc", "-shared", "-o", "libcuda.so.1", "stub.c")
    job = submitted("local", "--requeue", "1", "false", env={"LD_LIBRARY_PATH": str(WORK)})
    entry = comes_to("failed", job)
    assert (entry["reason"], entry["run"]) == ("exited with status 1", 1)


def test_under_slurm_it_runs_again_on_another_node(cluster, driver):
    second_host().reset()
    cluster.start(nodes=2).may_drain = True
    driver.change(0, no_context=True)
    work = Workload("open")
    job = submitted("slurm", "--requeue", "1", "--time", "1h", "--", *work.command)
    skip_slurms_delay(job)
    assert comes_to("succeeded", job)["run"] == 2
    assert [report.host for report in work.reports()] == ["node2"]


def test_a_local_job_with_no_other_gpu_keeps_the_fault_as_its_reason(driver):
    Driver(uniform_node(1, no_context=True))
    job = submitted("local", "--requeue", "3", "--time", "1h", "--", *Workload("open").command)
    assert "CUDA can make no context" in comes_to("failed", job)["reason"]


def test_a_fault_on_another_node_is_the_jobs_reason(two_nodes):
    two_nodes.scheduler.may_drain = True
    work = Workload("open", "hold")
    waiting = two_nodes.submit("--launcher", "each", "--", *work.command)
    work.started(2)
    (other,) = (r for r in work.reports() if r.environment["GPUCLAIM_NODE_RANK"] == "1")
    index = two_nodes.opened(other)[0]
    two_nodes.drivers[other.host].change(index, recovery_action=RESET)
    machine.kill(other.pid)
    said = machine.finish(waiting).stderr
    assert f"faulty GPU: GPU {index} of {other.host}: the driver wants it reset" in said


def test_a_sweep_loses_no_trial_to_a_gpu_that_gives_no_context(driver):
    driver.change(0, no_context=True)
    work = Workload("open")
    done = machine.finish(sweep(work, "-p", "n=1,2,3,4,5,6,7,8"))
    assert done.returncode == 0, done.stderr
    assert [trial["status"] for trial in trials()] == ["succeeded"] * 8
    logs = [path.read_text() for path in WORK.glob("out/trials/*/output.log")]
    assert sum(log.count("locked out") for log in logs) == 1

    # It is this user's finding alone, and lasts only as long as the fault.
    assert machine.states() == ["free"] * 4
    assert "CUDA can make no context" in gpuclaim("run", "--include", "0", "true").stderr
    driver.change(0, no_context=False)
    assert gpuclaim("run", "--include", "0", "true").returncode == 0
    assert list(LAB.glob("home/*/.local/state/gpuclaim/withheld/*")) == []


def test_after_one_failure_a_users_claims_avoid_the_gpu(driver):
    driver.change(0, no_context=True)
    program = ["python", "-c", "import gpuclaim; print(gpuclaim.claim().indices)"]
    assert [run(*program, user=ALICE, check=False).stdout for _ in range(2)] == ["", "(1,)\n"]

    driver.change(1, no_context=True)
    work = Workload("hold")
    command = machine.start("gpuclaim", "run", *work.command, user=ALICE)
    wait_for(lambda: len(list(LAB.glob("home/*/.local/state/gpuclaim/withheld/GPU-*"))) == 2)
    work.let_go()
    machine.finish(command)
    assert "no context" in gpuclaim("run", "--include", "1", "true").stderr


def test_the_faulty_gpu_has_its_own_index_though_another_is_slow_to_answer(driver):
    work = Workload("open", "hold")
    running = sweep(work, "-p", "n=1", "--include", "2")
    pid = work.started().pid
    driver.change(2, recovery_action=RESET)
    for other in (0, 1, 3):
        driver.change(other, no_persistence=True, wake_ms=500)
    machine.kill(pid)
    cause = wait_for(lambda: trials()[0].get("cause"))
    running.terminate()
    machine.finish(running)
    assert cause.startswith("it failed on a faulty GPU: GPU 2 of node1")


def test_a_trial_that_breaks_every_gpu_it_gets_is_given_up(driver):
    work = Workload("open", "hold")
    running = sweep(work, "-p", "n=1")
    for number in (1, 2, 3):
        report = work.started(number)
        (index,) = driver.indices(report.bus_ids)
        driver.change(index, recovery_action=RESET)
        machine.kill(report.pid)
    assert machine.finish(running).returncode == 1
    (trial,) = trials()
    assert trial["status"] == "failed"
    assert trial["cause"].startswith(f"it failed on a faulty GPU: GPU {index} of node1")


def test_an_array_sweep_runs_the_trial_again_elsewhere(cell, driver):
    driver.change(0, no_context=True)
    work = Workload("open")
    done = machine.finish(sweep(work, "-p", "n=1,2", "--scheduler", "sge", "--wait"))
    assert done.returncode == 0, done.stdout + done.stderr
    assert [trial["status"] for trial in trials()] == ["succeeded"] * 2
    assert "locked out" in run("sh", "-c", "cat out/trials/*/output.log").stdout
