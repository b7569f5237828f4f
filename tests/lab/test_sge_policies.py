"""A site's queues, quotas and running jobs mean the same after the install as before it."""

import pytest

from tests.lab.rig import machine, sites
from tests.lab.rig.cell import COMMON, add_queue, add_quota, edited, load, qconf
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.kinds import A100
from tests.lab.rig.machine import BOB, LOG, WORK, configure, run, text_of, wait_for
from tests.lab.rig.runs import outsider
from tests.lab.rig.sensor import Sensor
from tests.lab.rig.sites import add_gpu_complex, amiss, has_been_passed_over, install

pytestmark = pytest.mark.root


def held(cell, *options, **settings):
    job = cell.submit(*options, hold=True, **settings)
    job.started()
    return job


def waits(cell, *options, **settings):
    """Returns the job, once the scheduler has passed over it."""
    job = cell.submit(*options, **settings)
    cell.submit("-q", "all.q", "-p", "-1000").finish()
    assert (job.states(), job.output) == (["qw"], "")
    return job


@pytest.fixture
def parts(driver):
    """GPUs 0 and 1 are whole, GPU 2 has two slices, and GPU 3 two shares."""
    driver = Driver(uniform_node(4, **A100))
    driver.split(2, "3g.20gb", "3g.20gb")
    configure(shared_gpus=[3], shares_per_gpu=2, confine=False)
    return driver


@pytest.mark.parametrize("columns", ["FORCED JOB 0", "YES JOB 1", "YES JOB 0"])
def test_a_cpu_queue_stays_one(bare, driver, columns):
    add_gpu_complex(columns)
    add_queue("gpu.q", complex_values="gpu=4")
    add_queue("long.q", complex_values="gpu=3")
    before = sites.everything()
    install()
    assert bare.submit("-q", "all.q").finish().bus_ids == []
    waits(bare, "-q", "all.q", "-l", "gpu=1")
    waits(bare, "-q", "long.q", "-l", "gpu=4")
    first = held(bare, "-q", "long.q", "-l", "gpu=3")
    second = waits(bare, "-q", "gpu.q", "-l", "gpu=2")
    first.finish()
    assert len(second.finish().bus_ids) == 2
    if columns.endswith("1"):
        assert len(bare.submit("-q", "gpu.q").finish().bus_ids) == 1
    assert (amiss(), "Nothing to change" in install().stdout) == ([], True)
    bare.end_jobs()
    bare.uninstall()
    assert sites.everything() == before


def test_the_sensor_holds_jobs_back_where_a_quota_counts(bare, driver):
    add_gpu_complex("FORCED JOB 0")
    add_queue("gpu.q", complex_values="gpu=4")
    install()
    pid = outsider(driver, 0, 1)
    sites.comes_to_report("gpu_limit_1=2")
    held(bare, "-l", "gpu=1")
    job = waits(bare, "-l", "gpu=2")
    machine.kill(pid)
    job.finish()
    add_queue("new.q", complex_values="gpu=4")
    assert any("out of date" in finding for finding in amiss())


def test_a_forced_complex_that_no_queue_has_stops_the_install(bare):
    add_gpu_complex("FORCED JOB 0")
    assert "gpu is forced, which would now apply" in " ".join(install(check=False).stderr.split())


def test_slices_and_shares_count_against_a_quota_on_gpus(bare, parts):
    add_gpu_complex()
    add_queue("cpu.q", complex_values="gpu=0")
    add_quota("one_each", "users bob to gpu=9", "users {*} to gpu=1")
    before = sites.everything()
    install()
    assert "users {*} to gpu=1,gpu_3g.20gb=2,gpu_share=2" in " ".join(qconf("-srqs").split())
    waits(bare, "-q", "cpu.q", "-l", "gpu_share=1", user=BOB)
    whole = held(bare, "-l", "gpu=1")
    share, piece = (bare.submit("-l", f"{r}=1", hold=True) for r in ("gpu_share", "gpu_3g.20gb"))
    for job in (share, piece):
        job.wait_for(lambda job=job: "together exceed the quota one_each/2" in job.output)
    assert not share.reports() + piece.reports()
    held(bare, "-l", "gpu=1", user=BOB)
    assert bare.submit("-q", "all.q", "-l", "gpu_share=1", user=BOB).finish().uuids

    whole.finish()
    assert [job.started().environment["RESTARTED"] for job in (share, piece)] == ["0", "0"]
    again = bare.submit("-l", "gpu=1")
    again.wait_for(lambda: "exceed the quota" in again.output)
    assert amiss() == []
    bare.end_jobs()
    bare.uninstall()
    assert sites.everything() == before


def test_shares_count_against_a_queues_own_limit(bare, parts):
    add_gpu_complex()
    qconf("-mattr", "exechost", "complex_values", "gpu=2", "node1")
    add_queue("short.q", complex_values="gpu=1")
    install()
    held(bare, "-q", "short.q", "-l", "gpu=1")
    share = bare.submit("-q", "short.q", "-l", "gpu_share=1")
    share.wait_for(lambda: "exceed the quota gpuclaim_queues" in share.output)
    assert (share.reports(), amiss()) == ([], [])


def test_a_rule_that_no_longer_limits_gpus_loses_our_limits(bare, parts):
    add_gpu_complex()
    add_quota("each", "users {*} to gpu=2,slots=9")
    install()
    load("-Mrqs", qconf("-srqs").replace("gpu=2,", ""))
    install()
    assert "users {*} to slots=9\n" in qconf("-srqs")


def test_a_parallel_job_is_counted_in_the_queue_of_each_model(bare, driver):
    add_queue("long.q")
    install("--queue-per-model", "--consumable", "slot")
    held(bare, "-q", "all.q*", "-pe", "mpi", "3", "-l", "gpu=1")
    sensor = Sensor()
    sensor.comes_to_report(2, "gpu_limit_1")
    sensor.comes_to_report(2, "gpu_limit_2")
    sensor.quit()
    assert len(bare.submit("-l", "gpu=1").finish().bus_ids) == 1


def test_the_doctor_names_a_quota_that_is_escaped_and_the_sites_edits_last(bare, parts):
    add_gpu_complex()
    add_quota("early", "users {*} to gpu=2")
    install()
    load("-Mrqs", qconf("-srqs").replace("gpu=2", "gpu=1"))
    add_quota("late", "users {*} to gpu=2")
    assert [finding.split("; ")[0] for finding in amiss()] == [
        f"warning: jobs escape the quota {name} with gpu_3g.20gb and gpu_share"
        for name in ("early", "late")
    ]
    install()
    assert amiss() == []
    add_quota("formula", "hosts {*} to gpu=$num_proc")
    assert "the quota formula has a formula" in " ".join(install(check=False).stderr.split())
    bare.uninstall()
    limits = [line.split(" to ")[1] for line in qconf("-srqs").splitlines() if " to " in line]
    assert sorted(limits) == ["gpu=$num_proc", "gpu=1", "gpu=2"]


@pytest.mark.parametrize("has_journal", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_a_node_with_two_models_is_counted_exactly_in_two_queues(bare, driver, has_journal):
    add_queue("long.q")
    before = qconf("-sq", "all.q") + qconf("-sq", "long.q")
    install("--queue-per-model")
    first, second = (
        held(bare, "-q", queue, "-l", "gpu=1,gpu_model=a100") for queue in ("all.q*", "long.q*")
    )
    assert sorted(driver.indices(job.started().bus_ids) for job in (first, second)) == [[2], [3]]
    third = waits(bare, "-q", "long.q*", "-l", "gpu=1,gpu_model=a100")
    assert driver.indices(bare.submit("-q", "long.q*", "-l", "gpu=2").finish().bus_ids) == [0, 1]
    first.finish()
    assert third.finish().bus_ids == first.started().bus_ids
    assert (amiss(), " requeued: " in text_of(LOG)) == ([], False)
    bare.end_jobs()
    if not has_journal:
        (COMMON / "gpuclaim-install.json").unlink()
    bare.uninstall()
    assert qconf("-sq", "all.q") + qconf("-sq", "long.q") == before
    assert (qconf("-sql").split(), run("qconf", "-srqsl", check=False).stdout) == (
        ["all.q", "long.q"],
        "",
    )


@pytest.mark.parametrize(
    "limit", ["queues long.q to gpu=1", "queues {*} to gpu=1", "queues !all.q to gpu=1", None]
)
@pytest.mark.variants
def test_a_queues_limit_holds_for_its_copies(bare, limit):
    add_gpu_complex()
    qconf("-mattr", "exechost", "complex_values", "gpu=4", "node1")
    add_queue("long.q", complex_values="NONE" if limit else "gpu=1")
    if limit:
        add_quota("long", limit)
    install("--queue-per-model")
    held(bare, "-q", "long.q*", "-l", "gpu=1,gpu_model=a100")
    assert has_been_passed_over(bare, bare.submit("-q", "long.q*", "-l", "gpu=1,gpu_model=v100"))
    bare.submit("-q", "all.q*", "-l", "gpu=1").finish()
    assert (amiss(), "Nothing to change" in install().stdout) == ([], True)


def test_copies_are_refused_where_a_threshold_of_slots_would_be_split(bare):
    add_queue("low.q")
    bare.set_queue(subordinate_list="low.q=8")
    said = install("--queue-per-model", check=False).stderr
    assert "the subordinate_list of all.q counts slots" in " ".join(said.split())


def test_running_jobs_keep_their_gpus(bare):
    driver = Driver(uniform_node(6))
    add_gpu_complex()
    qconf("-mattr", "exechost", "complex_values", "gpu=6", "node1")
    by_script = 'CUDA_VISIBLE_DEVICES=3 exec "$@"'
    earlier = [
        held(bare, "-l", "gpu=1", "-v", "CUDA_VISIBLE_DEVICES=1", user=BOB),
        held(bare, open=True, script=by_script, user=BOB),
        held(bare, "-l", "gpu=1", user=BOB),
        held(bare, user=BOB),
    ]
    said = " ".join(install().stdout.split())
    for job, index in zip(earlier, (1, 3, 0), strict=False):
        assert f"The running job {job.id} ({BOB}) keeps GPU {index}." in said
    assert "kill" not in run("gpuclaim", "status").stdout + " ".join(sites.findings())
    sites.comes_to_report("gpu=3")
    assert driver.indices(bare.submit("-l", "gpu=3").finish().bus_ids) == [2, 4, 5]
    for job in earlier:
        job.finish()
    assert len(bare.submit("-l", "gpu=6").finish().bus_ids) == 6


def test_nobody_is_advised_to_kill_an_earlier_job_that_opens_a_gpu_late(bare, driver):
    late = "touch began; until [ -e open ]; do sleep 0.1; done"
    late += f'; CUDA_VISIBLE_DEVICES={driver.uuids(3)} exec "$@"'
    job = bare.submit(hold=True, open=True, script=late)
    job.wait_for((job.folder / "began").exists)
    install()
    bare.submit("-l", "gpu=1").finish()
    (job.folder / "open").touch()
    job.started()
    assert "started before gpuclaim's hooks" in machine.status()[3]["advice"]


def test_the_doctor_says_why_a_queue_takes_no_job(cell):
    cell.set_queue(prolog=machine.script(f"test ! -e {WORK}/broken"))
    (WORK / "broken").touch()
    job = cell.submit("-l", "gpu=1")
    wait_for(cell.queue_errors)
    load("-Aq", edited(qconf("-sq", "all.q"), qname="closed.q", initial_state="disabled"))
    in_error, disabled = amiss()
    assert (
        f"all.q@node1 is in error: queue all.q marked QERROR as result of job {job.id}" in in_error
    )
    assert "exit_status of prolog = 1" in in_error
    assert "closed.q@node1 was disabled with `qmod -d`" in disabled
    (WORK / "broken").unlink()
    run("qmod", "-cq", "all.q@node1")
    job.finish()


@pytest.mark.no_sensor
def test_a_job_is_restarted_only_once_it_has_run(cell, driver):
    configure(wait=0, max_rounds=99)
    pid = outsider(driver, 0)
    job = cell.submit("-r", "y", "-l", "gpu=4", hold=True)
    job.wait_for(lambda: job.output.count("goes back to the queue") > 1)
    machine.kill(pid)
    assert job.started().environment["RESTARTED"] == "0"

    job.wait_for(lambda: job.states() == ["Rr"])
    pid, earlier = outsider(driver, 0), job.output
    run("qmod", "-rj", job.id)
    job.wait_for(lambda: "goes back to the queue" in job.output.removeprefix(earlier))
    machine.kill(pid)
    assert job.started(2).environment["RESTARTED"] == "1"


def test_several_gpus_are_of_one_model_if_they_can_be(cell, driver):
    held(cell, "-l", "gpu=1", user=BOB)
    assert driver.indices(cell.submit("-l", "gpu=2").finish().bus_ids) == [2, 3]
    assert driver.indices(cell.submit("-l", "gpu=3").finish().bus_ids) == [1, 2, 3]
