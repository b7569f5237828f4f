"""A job gets the GPUs it asked for, and gives them back."""

import pytest

from tests.lab.rig import machine
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.machine import ALICE, BOB, LOG, configure, run, text_of, wait_for
from tests.lab.rig.runs import outsider, overlaps


def test_two_jobs_get_the_first_gpus_in_pci_order_and_give_them_back(cell, driver):
    first = cell.submit("-l", "gpu=2", hold=True)
    report = first.started()
    second = cell.submit("-l", "gpu=2", hold=True, user=BOB)

    assert driver.indices(report.bus_ids) == [0, 1]
    assert driver.indices(second.started().bus_ids) == [2, 3]
    assert report.environment["CUDA_VISIBLE_DEVICES"] == "0,1"
    assert report.environment["CUDA_DEVICE_ORDER"] == "PCI_BUS_ID"
    assert report.environment["GPUCLAIM_UUIDS"] == driver.uuids(0, 1)
    wait_for(lambda: driver.in_use() == [0, 1, 2, 3])

    first.finish()
    assert machine.states() == ["free", "free", "claimed", "claimed"]
    second.finish()
    assert machine.holders() == []
    assert driver.in_use() == []
    assert list(machine.STATE.glob("*/*")) == []
    assert first.output == second.output == ""
    who, uuids = f"job={first.id}.1 user={ALICE}", driver.uuids(0, 1)
    assert f"{who} claimed gpus=0,1 uuids={uuids}\n" in text_of(LOG)
    assert f"{who} released uuids={uuids}\n" in text_of(LOG)


@pytest.mark.parametrize("options", [["-V"], ["-v", "CUDA_VISIBLE_DEVICES,CUDA_DEVICE_ORDER"]])
def test_the_hook_overrides_what_the_job_brought(cell, driver, options):
    brought = {"CUDA_VISIBLE_DEVICES": "3", "CUDA_DEVICE_ORDER": "FASTEST_FIRST"}
    brought["GPUCLAIM_UUIDS"] = driver.uuids(3)
    with_gpu = cell.submit("-l", "gpu=1", *options, env=brought)
    without = cell.submit(*options, env=brought)

    assert driver.indices(with_gpu.finish().bus_ids) == [0]
    assert with_gpu.started().environment["GPUCLAIM_UUIDS"] == driver.uuids(0)
    assert without.finish().bus_ids == []


def test_a_job_without_gpus_needs_no_driver(cell, driver):
    driver.load(hangs=True)
    job = cell.submit()
    assert job.finish().environment["CUDA_VISIBLE_DEVICES"] == ""
    assert job.output == ""


SPELLINGS = {
    "-l g=2": 2,
    "-l gpu=2 -l gpu=1": 1,
    "-l gpu=1,gpu=3": 3,
    "-l gpu=1 -l g=2": 2,
    "-l gpu=1.0": 1,
    "-l gpu=0x2": 2,
    "-l gpu=010": 8,
    "-l gpu": 1,
    "-l gpu=0": 0,
    "-l ngpu=3": 0,
    "-l gpu=1,ngpu=3,gpu_ram=2": 1,
    "-pe smp 4 -l gpu=1": 1,
}


def test_every_spelling_of_a_request(cell):
    Driver(uniform_node(24))
    configure(holder="none")
    cell.define_consumables(capacity=24, gpu="JOB", ngpu="JOB", gpu_ram="JOB")
    jobs = {spelling: cell.submit(*spelling.split()) for spelling in SPELLINGS}
    assert {spelling: len(job.finish().bus_ids) for spelling, job in jobs.items()} == SPELLINGS


def test_a_per_slot_consumable_counts_every_slot(cell):
    cell.define_consumables(capacity=8, gpu="YES")
    requests = {"-pe smp 3 -l gpu=1": 3, "-pe smp 4 -l gpu=0.5": 2, "-l gpu=2": 2}
    for request, count in requests.items():
        assert len(cell.submit(*request.split()).finish().bus_ids) == count


@pytest.mark.parametrize("amount", ["0.5", "1.5"])
def test_a_fraction_of_a_gpu_is_refused(cell, amount):
    output = cell.submit("-l", f"gpu={amount}").wait_until_refused()
    assert f"comes to {amount} GPUs; ask for whole GPUs" in output
    assert "attempt" not in output


def test_a_request_changed_by_qalter(cell):
    job = cell.submit("-h", "-l", "gpu=1")
    run("qalter", "-l", "gpu=3,h_rt=60", job.id, user=ALICE)
    run("qrls", job.id, user=ALICE)
    assert len(job.finish().bus_ids) == 3


def test_the_complex_may_have_another_name(cell):
    cell.define_consumables(gpu="JOB", cuda="JOB")
    configure(complex="cuda")
    assert len(cell.submit("-l", "gpu=1,cuda=2").finish().bus_ids) == 2


@pytest.mark.parametrize(("kind", "per", "count"), [("JOB", "job", 1), ("YES", "slot", 3)])
def test_the_config_states_the_default_that_qstat_hides(cell, kind, per, count):
    cell.define_consumables(default=1, gpu=kind)
    configure(complex_default=1, complex_default_per=per)
    by_default, declined = cell.submit("-pe", "smp", "3"), cell.submit("-l", "gpu=0")
    assert len(by_default.finish().bus_ids) == count
    assert declined.finish().bus_ids == []


def test_eight_array_tasks_on_four_gpus_never_overlap(cell):
    job = cell.submit("-t", "1-8", "-l", "gpu=1", hold=True, open=True)
    job.started(4)
    job.finish()
    reports = job.reports()
    assert [len(report.bus_ids) for report in reports] == [1] * 8
    assert len({report.bus_ids[0] for report in reports[:4]}) == 4
    assert overlaps(reports) == []


def test_busy_gpus_are_skipped_but_a_desktop_is_not_busy(cell, driver):
    driver.break_up_pair()
    outsider(driver, 0)
    driver.change(1, graphics_pid=1, graphics_mib=900, display=True)
    driver.change(2, unlisted_mib=2000)
    assert driver.indices(cell.submit("-l", "gpu=2").finish().bus_ids) == [1, 3]

    configure(max_unexplained_memory="2G")
    assert driver.indices(cell.submit("-l", "gpu=2").finish().bus_ids) == [1, 2]


def test_excluded_gpus_and_uuids(cell, driver):
    configure(exclude=[0, driver.gpus[1].uuid[:12], "1:05:00.0"], device_ids="uuids")
    report = cell.submit("-l", "gpu=1").finish()
    assert driver.indices(report.bus_ids) == [2]
    assert report.environment["CUDA_VISIBLE_DEVICES"] == driver.uuids(2)
    assert machine.states() == ["unavailable", "unavailable", "free", "unavailable"]


@pytest.mark.no_sensor
def test_too_few_gpus_reschedules_and_then_fails(cell, driver):
    configure(wait=0, max_rounds=2)
    pid = outsider(driver, 1, 2)
    job = cell.submit("-l", "gpu=3")

    first, last = job.wait_until_refused().splitlines()
    assert "3 GPUs needed, 2 available" in first
    assert f"GPU 1: in use by pid {pid} (python, {BOB})" in first
    assert first.endswith("(attempt 1 of 2). The job goes back to the queue.")
    assert "(attempt 2 of 2). The job is in error state" in last
    assert machine.claim_files() == []
    assert f"job={job.id}.1 user={ALICE} failed: on node1, 3 GPUs needed" in text_of(LOG)

    machine.kill(pid)
    run("qmod", "-cj", job.id, user=ALICE, check=False)  # It exits 1 on success.
    assert driver.indices(job.finish().bus_ids) == [0, 1, 2]


@pytest.mark.no_sensor
def test_a_waiting_prolog_holds_no_lock_and_takes_a_gpu_that_comes_free(cell, driver):
    cell.define_consumables(capacity=8, gpu="JOB")
    configure(wait=60, deadline=120)
    pid = outsider(driver, 0, 1)
    large = cell.submit("-l", "gpu=4")
    wait_for((machine.STATE / "lock").exists)

    assert driver.indices(cell.submit("-l", "gpu=1").finish().bus_ids) == [2]
    machine.kill(pid)
    assert len(large.finish().bus_ids) == 4
    assert large.output == ""


def test_an_epilog_without_a_prolog_is_silent(cell):
    cell.switch_off("prolog")
    job = cell.submit("-l", "gpu=1")
    job.finish()
    assert job.output == ""


def error_reason(job):
    return run("qstat", "-j", job.id).stdout.partition("error reason")[2].splitlines()[0]


@pytest.mark.no_sensor
def test_qstat_shows_why_a_job_was_refused_and_what_would_help(cell, driver):
    faulty = cell.submit("-l", "gpu=0.5")
    faulty.wait_until_refused()
    assert "ask for whole GPUs" in error_reason(faulty)
    assert f"`qdel {faulty.id}`" in error_reason(faulty)
    assert "qmod -cj" not in faulty.output

    configure(wait=0, max_rounds=1)
    driver.unload()
    unlucky = cell.submit("-l", "gpu=1")
    unlucky.wait_until_refused()
    assert "the NVIDIA driver is not loaded" in error_reason(unlucky)
    assert f"`qmod -cj {unlucky.id}`" in error_reason(unlucky)
    driver.load()
    run("qmod", "-cj", unlucky.id, check=False)  # It gives 1 even when it succeeds.
    assert len(unlucky.finish().bus_ids) == 1


def test_qstat_shows_why_a_broken_prolog_failed(cell):
    cell.use_hooks(machine.hooks_with_interpreter("exit 7"))
    job = cell.submit("-l", "gpu=1")
    job.wait_until_refused()
    assert "ended with status 7" in error_reason(job)
