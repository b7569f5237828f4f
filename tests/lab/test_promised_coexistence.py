"""Today's code meets the claims that an earlier release has made, as it does after an upgrade."""

import os
import signal

import pytest

from tests.lab.rig import machine
from tests.lab.rig.machine import ALICE, BOB, USER_STATE, WORK, wait_for
from tests.lab.rig.programs import Program, claimant, gets, holding, wait_until_queued
from tests.lab.rig.releases import NEW, assert_kept, history, install, on, wait_until_sampled
from tests.lab.rig.runs import Workload
from tests.lab.rig.sensor import Sensor

pytestmark = pytest.mark.slow


@on("sge", "count-only")
def test_the_new_prolog_respects_an_old_job(site, driver):
    site.configure(holder="none")  # Only the claim protects the GPUs.
    assert driver.indices(site.submit(2, hold=True).started().bus_ids) == [0, 1]
    install(NEW)
    assert driver.indices(site.submit(2).started().bus_ids) == [2, 3]


@on("misordered")
@pytest.mark.parametrize("old", ["0.1.0"], indirect=True)
def test_slurms_numbers_are_not_translated_until_the_old_jobs_have_ended(site, driver):
    before = site.submit(2, hold=True)
    assert driver.indices(before.started().bus_ids) == [0, 1]  # It was granted GPUs 2 and 3.
    install(NEW)
    assert driver.indices(site.submit(2).finish().bus_ids) == [2, 3]
    before.finish()
    assert driver.indices(site.submit(1).finish().bus_ids) == [2]


@on("count-only")
def test_an_old_job_starts_a_step_and_a_claim_after_the_upgrade(site, driver):
    upgraded = WORK / "upgraded"
    os.mkfifo(upgraded)
    step = f'srun {NEW.command} run --exclude 0 -- "$@"'
    job = site.submit(2, script=f'"$@"; cat {upgraded}; {step}')
    job.started()
    wait_for(lambda: driver.in_use() == [0, 1])  # Only a nested claim may ignore the holder.
    install(NEW)
    upgraded.write_text("")
    assert driver.indices(job.started(2).bus_ids) == [1]


def assert_whole_history_line(site, job, driver, **expected):
    used = {"uuid": driver.uuids(0), "utilization_percent": 70.0, "peak_memory_mib": 0}
    used.update(sampled_seconds=0.0, energy_joules=0.0)
    expected.update(version=1, host="node1", scheduler=site.scheduler, job=site.name_of(job))
    expected.update(user=ALICE, shared=False, start=0.0, end=0.0, gpus=[used])
    measured = ["start", "end", "sampled_seconds", "energy_joules", "peak_memory_mib"]
    assert_kept([expected], history(), varying=measured)


def start_job_and_freeze_its_holder(site, driver):
    """Returns the job and its holder, which can then no longer leave by itself."""
    driver.change(0, utilization=70)
    job = site.submit(1, hold=True)
    job.started()
    (holder,) = wait_for(lambda: driver.pids(0))
    wait_until_sampled()
    os.kill(holder, signal.SIGSTOP)
    return job, holder


@on("sge", "slurm")
def test_the_epilog_releases_an_old_job(site, driver):
    job, holder = start_job_and_freeze_its_holder(site, driver)
    install(NEW)
    job.finish()
    assert not machine.alive(holder)
    assert machine.claim_files() == []
    assert_whole_history_line(site, job, driver, end_is_upper_bound=False)


def test_the_sensor_finds_an_old_job_dead(site, driver):
    job, holder = start_job_and_freeze_its_holder(site, driver)
    install(NEW)
    machine.kill(job.shepherd(), job.started().pid)
    sensor = Sensor(NEW.bin)
    sensor.comes_to_report(4)
    sensor.quit()
    assert not machine.alive(holder)
    assert_whole_history_line(site, job, driver, end_is_upper_bound=True)


@on("count-only")
def test_the_new_prolog_finds_an_old_job_dead(old, site, driver):
    job, holder = start_job_and_freeze_its_holder(site, driver)
    with machine.mounted("--bind", "/bin/true", old.bin / "gpuclaim-epilog"):
        job.finish()
    install(NEW)
    assert driver.indices(site.submit(4, hold=True).started().bus_ids) == [0, 1, 2, 3]
    assert not machine.alive(holder)
    assert_whole_history_line(site, job, driver, end_is_upper_bound=True)


def test_a_users_claim_is_respected_until_its_owner_has_gone(old):
    first, second = old, NEW
    owner = holding("2, placeholder=None", python=first.python)
    assert owner.indices == [0, 1]
    assert gets("2", python=second.python, user=BOB) == [2, 3]
    owner.end()
    assert gets("4, wait=30", python=second.python, user=BOB) == [0, 1, 2, 3]


def test_an_old_release_respects_a_new_claim_that_only_a_worker_keeps(old):
    worker = Workload("hold")
    launcher = [NEW.python, "-c", "import subprocess, sys; subprocess.Popen(sys.argv[1:])"]
    command = [NEW.command, "run", "--holder", "none", "--", *launcher, *worker.command]
    machine.start(*command, user=ALICE).wait()
    assert gets(python=old.python) == [1]


@pytest.mark.parametrize("old", ["0.2.0"], indirect=True)
def test_each_release_reads_the_others_kernel_copies(old):
    assert holding("placeholder=None", python=old.python).indices == [0]
    assert holding("placeholder=None", python=NEW.python).indices == [1]
    machine.remove(USER_STATE)
    assert gets(python=old.python) == gets(python=NEW.python) == [2]


def test_a_claim_nests_in_an_old_one(old):
    outer, inner = old, NEW
    assert gets(prefix=[outer.command, "run", "--include", "2", "--"], python=inner.python) == [2]


def test_a_place_in_the_queue_keeps_its_turn(old):
    first, second = old, NEW
    owner = holding("2", python=second.python)
    large = claimant("4, wait=True", python=first.python)
    wait_until_queued(large.pid)
    small = claimant("1, wait=True", python=second.python, user=BOB)
    wait_until_queued(small.pid)  # Although two GPUs are free.
    owner.end()
    assert large.hear() == [0, 1, 2, 3]
    large.end()
    assert small.hear() == [0]


def test_a_new_claim_waits_while_an_old_one_is_being_written(old):
    pausing_before_it_writes = """
        sys.addaudithook(lambda event, _: event == "os.link" and (say("chosen"), input()))
        with gpuclaim.claim(1, placeholder=None) as claim: say(claim.indices); input()
    """
    first = Program(pausing_before_it_writes, python=old.python)
    assert first.hear() == "chosen"
    second = claimant("1, placeholder=None", user=BOB)
    wait_for(
        lambda: machine.has_open(second.pid, USER_STATE / "lock") or machine.claim_files(USER_STATE)
    )
    first.go_on()
    assert first.hear() == [0]
    assert second.hear() == [1]


def test_racing_claims_never_get_the_same_gpu(old):
    program = """
        say("ready")
        while True:
            input()
            with gpuclaim.claim(1, placeholder=None) as claim:
                say(claim.indices[0])
                input()
            say("ready")
    """
    racers = [Program(program, python=release.python) for release in (old, NEW, old, NEW)]

    def next_step():
        for racer in racers:
            racer.go_on()
        return [racer.hear() for racer in racers]

    assert [racer.hear() for racer in racers] == ["ready"] * 4
    for _ in range(10):
        assert sorted(next_step()) == [0, 1, 2, 3]
        next_step()
