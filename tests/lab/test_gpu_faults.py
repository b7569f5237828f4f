"""What goes wrong on a GPU while a job has it, and what becomes of that GPU."""

import re
from pathlib import Path

import pytest

from tests.lab.rig import machine
from tests.lab.rig.batch import Batch, history, logged, wait_for_samples
from tests.lab.rig.device_files import kernel_module
from tests.lab.rig.driver import EXCLUSIVE_PROCESS, GPU_IS_LOST, REBOOT, RESET, Driver, uniform_node
from tests.lab.rig.helpers import without_package
from tests.lab.rig.kinds import A100, install
from tests.lab.rig.machine import ALICE, BOB, LOG, WORK, configure, run, text_of, wait_for
from tests.lab.rig.programs import gpuclaim_run
from tests.lab.rig.runs import outsider

pytestmark = pytest.mark.root
HARDWARE, PROGRAM = "not of your program", "a bug in your program"


def metrics():
    return run("gpuclaim", "status", "--prometheus", user=BOB).stdout


def table():
    return run("gpuclaim", "status", user=BOB).stdout


def faults_in_history(job):
    (line,) = (line for line in history() if line["job"].partition(".")[0] == job.id)
    return [fault for gpu in line["gpus"] for fault in gpu.get("faults", [])]


def die_at_once(job):
    machine.kill(job.started().pid)
    job.wait_until_gone()


def test_an_xid_is_told_everywhere_while_the_job_runs_and_costs_no_gpu(batch, driver):
    job, neighbour = batch.running(), batch.running()
    for _ in range(3):
        driver.xid(0, 31)
    job.wait_for(lambda: "Xid 31" in job.output)
    assert PROGRAM in job.output
    assert len(logged(job, "fault on gpu=0 .* blame=program: Xid 31")) == 1
    wait_for(lambda: [fault["count"] for fault in machine.status()[0]["faults"]] == [3])
    assert f"in job {job.id}: Xid 31" in table()
    assert re.search(r'gpu_faults\{blame="program",index="0",kind="xid".*xid="31"\} 3.0', metrics())
    die_at_once(job)
    neighbour.finish()

    assert job.output.count("Xid 31") == 1
    assert [(f["xid"], f["count"], f["blame"]) for f in faults_in_history(job)] == [
        (31, 3, "program")
    ]
    assert (neighbour.output, faults_in_history(neighbour)) == ("", [])
    assert machine.states() == ["free"] * 4


FAULTS = {
    "Xid 48": lambda driver: driver.xid(0, 48),
    "fallen off the bus": lambda driver: driver.change(0, error=GPU_IS_LOST),
    "uncorrected ECC errors (2)": lambda driver: driver.change(0, ecc_errors=2),
    "wants the node rebooted": lambda driver: driver.change(0, recovery_action=REBOOT),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_job_that_dies_at_once_still_hears_of_the_fault(batch, driver, fault):
    batch.expect_drain()
    job = batch.running()
    FAULTS[fault](driver)
    die_at_once(job)

    assert job.output.count(fault) == 1
    assert HARDWARE in job.output
    assert len(logged(job, re.escape(fault))) in (1, 2)  # The other is for Slurm's drain.
    assert [fault in each["cause"] for each in faults_in_history(job)] == [True]
    gpu = next(gpu for gpu in machine.status() if gpu["uuid"] == driver.uuids(0))
    assert [(f["user"], f["blame"]) for f in gpu["faults"]] == [(ALICE, "hardware")]
    assert fault in table()
    assert re.search(r'gpu_faults\{blame="hardware".*\} 1.0', metrics())
    assert gpu["state"] == ("free" if fault == "Xid 48" else "unavailable")


@pytest.mark.variants
def test_the_epilog_finds_a_fault_that_no_monitor_has_seen(batch, driver):
    batch.expect_drain()
    configure(record_usage=False)
    job = batch.submit(hold=True)
    job.started()
    assert machine.monitors() == []
    driver.change(0, error=GPU_IS_LOST)
    die_at_once(job)
    assert "GPU 0 of node1: it has fallen off the bus" in job.output
    assert [each["kind"] for each in faults_in_history(job)] == ["lost"]


def test_a_fault_on_another_host_reaches_the_jobs_output(two_nodes):
    sge = ["-pe", "two-each", "4", "-l", "gpu=1"]
    job = two_nodes.scheduler.submit(
        *(sge if two_nodes.name == "sge" else ["-N2", "--gres=gpu:2"]), hold=True
    )
    master = job.started().host
    other = "node2" if master == "node1" else "node1"
    wait_for_samples(job, 1, two_nodes.states[other])
    two_nodes.drivers[other].xid(1, 48)
    job.finish()
    job.wait_for(lambda: f"GPU 1 of {other}: Xid 48" in job.output)


def test_lost_gpus_still_show_their_jobs(cell):
    driver = Driver(uniform_node(4))
    jobs = [Batch("sge", cell).running(user=user) for user in (ALICE, BOB)]
    for index in (1, 3):
        driver.change(index, error=GPU_IS_LOST)
    shown = [(gpu["state"], gpu["job"]) for gpu in machine.status()]
    assert shown == [
        ("claimed", f"{jobs[0].id}.1"),
        ("unavailable", f"{jobs[1].id}.1"),
        ("free", None),
        ("unavailable", None),
    ]


def test_a_gpu_that_the_driver_no_longer_counts_still_shows_its_job(cell):
    driver = Driver(uniform_node(2))
    with kernel_module(driver):
        job = Batch("sge", cell).running(2)
        (driver.folder / "gpus/1").unlink()
        assert [(g["state"], g["user"]) for g in machine.status()][1] == ("unavailable", ALICE)
        die_at_once(job)
    assert "GPU 1 of node1: it has fallen off the bus" in job.output


@pytest.mark.parametrize(
    ("version", "settings", "state"),
    [
        (580, {"recovery_action": RESET}, "unavailable"),
        (580, {"recovery_action": 99}, "unavailable"),
        (580, {"ecc_errors": 1, "ecc_contained": True}, "free"),
        (550, {"ecc_errors": 1, "ecc_contained": True}, "unavailable"),
        (550, {}, "free"),
    ],
)
def test_the_recovery_action_decides_where_the_driver_has_one(driver, version, settings, state):
    driver.load(version=version)
    driver.change(0, **settings)
    gpu = machine.status()[0]
    assert gpu["state"] == state
    assert bool(gpu["warnings"]) == (state == "free" and bool(settings))


def test_a_contained_error_is_told_only_to_the_job_that_met_it(cell, driver):
    batch = Batch("sge", cell)
    first = batch.running()
    driver.change(0, ecc_errors=1, ecc_contained=True)
    first.finish()
    second = batch.running()
    assert driver.indices(second.finish().bus_ids) == [0]
    assert "ECC errors (1)" in first.output
    assert second.output == ""


def test_an_error_that_gets_worse_is_told_again(cell, driver):
    job = Batch("sge", cell).running()
    driver.change(0, ecc_errors=1, ecc_contained=True)
    job.wait_for(lambda: "(1), which the driver has contained" in job.output)
    driver.change(0, ecc_errors=2, ecc_contained=False)
    job.wait_for(lambda: "ECC errors (2). " in job.output)


def test_a_driver_that_is_silent_at_a_jobs_end_is_not_blamed(cluster, driver):
    batch = Batch("slurm", cluster.start())
    job = batch.running()
    driver.change(0, hangs=True)
    job.finish()
    assert (job.output, faults_in_history(job), batch.drain_reason()) == ("", [], "")


def test_a_job_that_sends_its_errors_elsewhere_is_told_in_its_own_file(batch, driver):
    job = batch.running(script='exec "$@" >own.log 2>&1')
    driver.xid(0, 13)
    job.wait_for(lambda: "Xid 13" in job.output)


def test_a_driver_without_events_still_has_its_lost_gpu_told(cell, driver):
    driver.change(0, no_events=True)
    job = Batch("sge", cell).running()
    driver.change(0, error=GPU_IS_LOST)
    job.wait_for(lambda: "fallen off the bus" in job.output)


@pytest.mark.bare
@pytest.mark.slow
def test_a_slice_hears_of_its_own_xids_and_its_gpus_only(bare):
    driver = Driver(uniform_node(1, **A100))
    first, _ = driver.split(0, "3g.20gb", "3g.20gb")
    install()
    jobs = []
    for _ in range(2):
        jobs.append(bare.submit("-l", "gpu_3g.20gb=1", hold=True))
        wait_for_samples(jobs[-1], 1)
    driver.xid(0, 31, first)
    driver.xid(0, 119)
    for job in jobs:
        job.finish()
    heard = [re.findall(r"Xid (\d+)", job.output) for job in jobs]
    assert heard == [["31", "119"], ["119"]]


@pytest.mark.parametrize(
    "settings",
    [{}, {"compute_mode": EXCLUSIVE_PROCESS}],
    ids=["with a holder", "with none"],
)
def test_a_gpu_that_gives_no_context_fails_one_job_and_returns_when_mended(batch, driver, settings):
    batch.expect_drain()
    driver.change(0, no_context=True, **settings)
    failed = batch.submit(open=True)
    failed.wait_until_gone()
    assert "locked out" in failed.output
    assert "CUDA can make no context on it" in failed.output
    assert machine.states() == ["unavailable", "free", "free", "free"]
    if batch.name == "sge":
        assert driver.indices(batch.submit(open=True).finish().bus_ids) == [1]
    else:
        assert "GPU 0: CUDA can make no context" in batch.drain_reason()

    driver.change(0, no_context=False)
    batch.wait_until_in_service(0)
    assert driver.indices(batch.submit(open=True).finish().bus_ids) == [0]


def test_a_script_that_hides_its_failure_still_has_the_gpu_withheld(cell, driver):
    driver.change(0, no_context=True)
    notes = 'until grep -qs "made no context" /run/gpuclaim/claims/notes@*; do sleep 0.1; done'
    cell.submit("-l", "gpu=1", script=notes).wait_until_gone()
    assert machine.states()[0] == "unavailable"


@pytest.mark.no_sensor
def test_without_a_sensor_a_prolog_that_needs_the_gpu_puts_it_back(cell, driver):
    driver.change(0, no_context=True)
    cell.submit("-l", "gpu=1", open=True).wait_until_gone()
    assert machine.states()[0] == "unavailable"
    driver.change(0, no_context=False)
    assert driver.indices(cell.submit("-l", "gpu=4", open=True).finish().bus_ids) == [0, 1, 2, 3]
    assert "GPU 0 is back in service" in text_of(LOG)


def test_neither_a_sites_daemon_nor_a_stale_mps_socket_hides_the_state(cell, driver):
    configure(ignore_processes=["python"])
    outsider(driver, 0)
    (mps := Path("/tmp/nvidia-mps")).mkdir()
    try:
        (mps / "control").touch()
        driver.change(0, no_context=True)
        cell.submit("-l", "gpu=1", open=True).wait_until_gone()
        assert machine.states()[0] == "unavailable"
        driver.change(0, no_context=False)
        wait_for(lambda: machine.states()[0] == "free")
    finally:
        machine.remove(mps)


def test_the_holders_word_alone_withholds_nothing(cell):
    configure(holder="torch")
    with without_package("torch"):
        notes = 'until grep -qs "made no context" /run/gpuclaim/claims/notes@*; do sleep 0.1; done'
        job = cell.submit("-l", "gpu=1", script=f"{notes}; exit 1")
        job.wait_until_gone()
    assert logged(job, "made no context")
    assert (machine.states(), job.output) == (["free"] * 4, "")


def test_a_gpu_that_is_only_full_is_not_withheld(cell, driver):
    job = Batch("sge", cell).running()
    driver.change(0, context_mib=1 << 20)
    die_at_once(job)
    assert (machine.states(), job.output) == (["free"] * 4, "")


def test_slurm_keeps_an_admins_own_drain(cluster, driver):
    batch = Batch("slurm", cluster.start())
    batch.expect_drain()
    job = batch.running()
    run("scontrol", "update", "NodeName=node1", "State=DRAIN", "Reason=new fans")
    driver.change(0, recovery_action=RESET)
    die_at_once(job)
    assert (batch.drain_reason(), machine.node_monitors("recovery")) == ("new fans", [])


def test_a_node_that_an_admin_takes_over_does_not_return_by_itself(cluster, driver):
    batch = Batch("slurm", cluster.start())
    batch.expect_drain()
    job = batch.running()
    driver.change(0, recovery_action=RESET)
    die_at_once(job)
    wait_for(lambda: machine.node_monitors("recovery"))
    run("scontrol", "update", "NodeName=node1", "State=DRAIN", "Reason=swapping it")
    driver.change(0, recovery_action=0)
    wait_for(lambda: not machine.node_monitors("recovery"))
    assert batch.drain_reason() == "swapping it"


def test_a_message_is_written_only_where_the_jobs_user_may_write(cluster, driver):
    (secret := WORK / "roots").write_text("")
    secret.chmod(0o644)
    job = Batch("slurm", cluster.start()).running()
    (log := job.folder / f"{job.id}.out").rename(job.folder / "moved.out")
    log.symlink_to(secret)
    driver.xid(0, 13)
    job.wait_for(lambda: "Xid 13" in text_of(job.folder / "moved.out"))
    assert secret.read_text() == ""


def test_a_bare_srun_is_told(cluster, driver):
    cluster.start()
    with (WORK / "errors").open("w") as errors:
        machine.start("srun", "--gres=gpu:1", "sleep", "600", user=ALICE, stderr=errors)
    wait_for(lambda: "".join(map(text_of, machine.STATE.glob("claims/usage@*"))))
    wait_for(lambda: machine.find_processes("", start="/usr/bin/sleep 600"))
    driver.xid(0, 13)
    wait_for(lambda: "Xid 13" in text_of(WORK / "errors"))


def test_a_command_on_a_workstation_that_dies_at_once_is_told(driver):
    with (WORK / "errors").open("w") as errors:
        (WORK / "errors").chmod(0o666)
        work = gpuclaim_run(work=("hold", "open"), stderr=errors)
    wait_for(lambda: "".join(map(text_of, machine.USER_STATE.glob("claims/usage@*"))))
    driver.xid(0, 13)
    machine.kill(work.started().pid)
    wait_for(lambda: "Xid 13" in text_of(WORK / "errors"))
