"""A fault of one node does not fail job after job."""

import pytest

from tests.lab.rig import machine
from tests.lab.rig.cluster import COUNT_ONLY
from tests.lab.rig.machine import CONFIG, LOG, configure, text_of
from tests.lab.rig.runs import outsider


def misconfigure(text):
    configure()
    CONFIG.write_text(text)


@pytest.mark.parametrize(
    "text", ['complex = "ngpu"\npolcy = "pci"', 'complx = "ngpu"', "complex: ngpu"]
)
@pytest.mark.no_sensor
@pytest.mark.variants
def test_a_mistake_stops_only_the_grid_engine_jobs_that_need_gpus(cell, text):
    cell.define_consumables(ngpu="JOB", licence="JOB")
    misconfigure(text)
    with_gpu, without = cell.submit("-l", "ngpu=1"), cell.submit("-l", "licence=1")
    assert without.finish().environment["CUDA_VISIBLE_DEVICES"] == ""
    assert without.output == ""
    assert f"asked for no GPU, and starts despite {CONFIG}" in text_of(LOG)
    with_gpu.wait_for(lambda: str(CONFIG) in with_gpu.output)
    assert with_gpu.reports() == []


@pytest.mark.parametrize("gres", ["gpu", "claim"])
def test_a_mistake_stops_only_the_slurm_jobs_that_need_gpus(cluster, gres):
    cluster.start(**(COUNT_ONLY if gres == "claim" else {}))
    misconfigure("slurm_gres = claim" if gres == "claim" else "polcy = 1")
    assert cluster.submit().finish().bus_ids == []
    assert str(CONFIG) in cluster.submit(f"--gres={gres}:1", "--no-requeue").wait_until_refused()


@pytest.mark.parametrize("sensor", [pytest.param("off", marks=pytest.mark.no_sensor), "on"])
@pytest.mark.variants
def test_an_array_gets_through_a_node_that_is_short_of_gpus(cell, driver, sensor):
    configure(wait=0, max_rounds=1)
    outsider(driver, 0, 1)
    job = cell.submit("-l", "gpu=1", "-t", "1-6", hold=True)
    job.started(2)
    job.wait_for(lambda: "(attempt 1). The job goes back" in job.output)
    job.finish()
    assert [driver.indices(report.bus_ids) in ([2], [3]) for report in job.reports()] == [True] * 6


@pytest.mark.no_sensor
def test_an_array_waits_for_a_node_that_has_no_gpu_at_all(cell, driver):
    configure(wait=0, max_rounds=1)
    driver.unload()
    job = cell.submit("-l", "gpu=2", "-t", "1-4")
    job.wait_for(lambda: "(attempt 2)" in job.output)
    driver.load()
    job.finish()
    assert len(job.reports()) == 4


def test_a_slurm_array_waits_too(cluster, driver):
    configure(slurm_gres="claim", wait=0, max_rounds=1)
    cluster.start(**COUNT_ONLY)
    pid = outsider(driver, 0)
    job = cluster.submit("--gres=claim:4", "--array=1-1")
    job.wait_for(lambda: "requeued" in text_of(LOG))
    machine.kill(pid)
    job.hurry()
    assert len(job.finish().bus_ids) == 4
