"""The load sensor: its protocol, and when it reports all the GPUs or only the free ones."""

import os
import signal

import pytest

from tests.lab.rig import machine
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.machine import LOG, configure, run, text_of, wait_for
from tests.lab.rig.runs import outsider
from tests.lab.rig.sensor import Sensor


@pytest.fixture
def sensor(driver):
    started = Sensor()
    yield started
    started.quit()


@pytest.mark.no_sensor
def test_only_what_the_scheduler_cannot_count_lowers_the_report(cell, driver, sensor):
    cell.submit("-l", "gpu=2", hold=True, open=True).started()
    sensor.comes_to_report(4)

    pid = outsider(driver, 3)
    sensor.comes_to_report(1)
    machine.kill(pid)
    sensor.comes_to_report(4)

    run("gpuclaim", "drain", "0", "--reason", "fan")
    sensor.comes_to_report(2)
    run("gpuclaim", "resume", "0")
    driver.change(2, ecc_errors=1)
    sensor.comes_to_report(1)

    configure(exclude=[2])
    sensor.comes_to_report(3)


@pytest.mark.root
@pytest.mark.no_sensor
def test_an_orphan_counts_until_it_ends_and_its_claim_is_cleared(cell, driver, sensor):
    machine.configure(kill_leftovers=False)
    job = cell.submit("-l", "gpu=3", hold=True)
    (holder,) = wait_for(lambda: driver.pids(2))
    os.kill(holder, signal.SIGSTOP)
    orphan = job.started().pid
    machine.kill(job.shepherd())
    sensor.comes_to_report(1)
    machine.kill(orphan)
    sensor.comes_to_report(4)
    assert machine.holders() == []


def test_it_answers_and_quits_while_the_driver_hangs(driver):
    configure(deadline=3600)
    sensor = Sensor()
    sensor.comes_to_report(4)
    driver.load(hangs=True)
    assert [sensor.ask() for _ in range(3)] == ["node1:gpu:4"] * 3
    (probe,) = (
        pid
        for pid in machine.find_processes("probe_child")
        if machine.parent_of(pid) == sensor.process.pid
    )
    sensor.quit()
    wait_for(lambda: not machine.alive(probe))


def test_a_driver_that_never_answers_gives_no_gpu(driver, sensor):
    configure(deadline=3)
    sensor.comes_to_report(4)
    driver.load(hangs=True)
    sensor.comes_to_report(0)
    assert "sensor: reports no free GPU: the NVIDIA driver gave no answer" in text_of(LOG)
    driver.load()
    sensor.comes_to_report(4)


def test_a_broken_configuration_gives_none_of_the_sites_own_complex(sensor):
    configure(complex="ngpu", polcy="pci")
    sensor.comes_to_report(0, "ngpu")


@pytest.mark.no_sensor
def test_a_capacity_that_is_too_high_makes_it_report_the_free_gpus(cell, sensor):
    Driver(uniform_node(2))
    configure(wait=0, max_rounds=1)
    running = cell.submit("-l", "gpu=2", hold=True)
    running.started()
    extra = cell.submit("-l", "gpu=1")
    extra.wait_for(lambda: "goes back to the queue" in extra.output)
    sensor.comes_to_report(0)
    running.finish()
    assert len(extra.finish().bus_ids) == 1


def test_the_scheduler_still_counts_running_jobs_itself(cell):
    wait_for(lambda: "gpu=4" in run("qconf", "-se", "node1").stdout.partition("load_values")[2])
    cell.submit("-l", "gpu=3", hold=True).started()
    assert "hc:gpu=1." in run("qhost", "-F", "gpu").stdout
