"""A node without persistence mode, whose driver takes longer to start than a hook may wait."""

import pytest

from tests.lab.rig import machine
from tests.lab.rig.driver import COLD_STARTS, Driver, SimulatedGpu, cold_driver, uniform_node
from tests.lab.rig.machine import LOG, configure, run, text_of, wait_for
from tests.lab.rig.programs import gets, says
from tests.lab.rig.sensor import Sensor


@pytest.fixture(params=COLD_STARTS)
def cold(request, driver):
    """A hook waits for 10 s."""
    return cold_driver(2, seconds=16, where=request.param)


@pytest.mark.variants
def test_a_grid_engine_job_is_requeued_and_then_runs(cell, cold):
    configure(wait=0)
    job = cell.submit("-l", "gpu=2", open=True)
    assert cold.indices(job.finish().bus_ids) == [0, 1]
    assert "run nvidia-persistenced to avoid the wait" in job.output
    assert "reboot" not in job.output


@pytest.mark.variants
def test_a_slurm_job_is_requeued_and_the_node_is_not_drained(cluster, cold):
    configure(wait=0)
    job = cluster.start("gpu:2", "Name=gpu File=/dev/nvidia[1,0]").submit("--gres=gpu:2")
    job.wait_for(lambda: "requeued" in text_of(LOG))
    (warm_up,) = machine.warm_ups()
    wait_for(lambda: cold.kept_awake_by(warm_up) == [0, 1])
    job.hurry()
    assert cold.indices(job.finish().bus_ids) == [0, 1]


def test_an_unhealthy_gpu_drains_its_node_although_another_may_be_waking(cluster, driver):
    driver = Driver([SimulatedGpu(f"0000:1{n}:00.0", n, no_persistence=True) for n in range(4)])
    driver.change(0, ecc_errors=1)
    driver.change(3, hangs=True)
    configure(wait=0)
    cluster.start(gres_conf="Name=gpu File=/dev/nvidia[0-3]").may_drain = True
    job = cluster.submit("--gres=gpu:1")
    job.wait_for(lambda: cluster.node_states() == ["drained"])


@pytest.mark.variants
def test_a_users_claim_waits_for_the_driver_and_is_left_no_child(cold):
    indices, children = says("""
        say(gpuclaim.claim(2).indices, open("/proc/thread-self/children").read())
    """)
    assert indices == [0, 1]
    assert children == ""


@pytest.mark.slow
def test_a_claim_waits_while_the_driver_wakes_several_gpus_for_others_first(driver):
    with Driver(uniform_node(4, no_persistence=True)).serving_others_first(seconds=20, awake=0):
        assert gets("4") == [0, 1, 2, 3]


@pytest.mark.variants
def test_the_sensor_answers_at_once_and_reports_the_gpus_once_they_are_awake(cold):
    sensor = Sensor()
    assert sensor.ask() == "node1:gpu:0"
    sensor.comes_to_report(2)
    sensor.quit()


@pytest.mark.slow
def test_the_doctor_advises_persistence_and_the_warm_up_leaves_once_it_is_on(cold):
    doctor = run("gpuclaim", "doctor", "--scheduler", "local").stdout
    assert "warning persistence mode: it is off for GPUs 0,1" in doctor
    assert "nvidia-smi -pm 1" in doctor
    assert len(machine.warm_ups()) == 1
    for index in (0, 1):
        cold.change(index, no_persistence=False)
    wait_for(lambda: not machine.warm_ups())


@pytest.mark.slow
def test_a_hung_driver_gets_one_warm_up_however_often_it_is_asked(driver):
    configure(deadline=3)
    driver.load(hangs=True)
    for _ in range(2):
        assert "gave no answer in 9 s" in run("gpuclaim", "status", check=False).stderr
    assert len(machine.warm_ups()) == 1


def test_a_hung_gpu_beside_persistent_ones_gets_no_warm_up_to_block_its_reset(driver):
    Driver(uniform_node(2)).change(0, hangs=True)
    assert gets() == [1]
    assert "does not answer the driver" in run("gpuclaim", "status").stdout
    assert machine.warm_ups() == []


@pytest.mark.root
@pytest.mark.slow
def test_a_driver_that_has_had_its_time_to_start_is_called_hung(driver):
    configure(deadline=3)
    driver.load(hangs=True)
    assert "may still be starting" in run("gpuclaim", "status", check=False).stderr
    later = """
        import time
        clock = time.clock_gettime  # It tells how old the warm_up is.
        time.clock_gettime = lambda which: clock(which) + 100
        say(failure(gpuclaim.claim))
    """
    assert says(later, user=None).endswith("if `nvidia-smi` hangs too, reboot")
