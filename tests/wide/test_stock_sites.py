"""The main jobs with every interval as it is shipped, and with Slurm's real accounting database."""

import pytest

from tests.lab.rig import machine
from tests.lab.rig.cell import BARE, INSTALL
from tests.lab.rig.cluster import WITH_SLURMDBD
from tests.lab.rig.helpers import assert_no_claim_or_holder
from tests.lab.rig.machine import ALICE, BOB, run, wait_for
from tests.lab.rig.programs import Program, says
from tests.lab.rig.runs import Workload

pytestmark = [pytest.mark.root, pytest.mark.timeout(900)]
ENDINGS = {"true": 0, "exit 3": 3, "kill -SEGV $$": 139}


def run_the_main_jobs(system, name, request, driver):
    """Two jobs fill the node, a third waits for its turn, and `submit` tells how each job ends."""
    jobs = [system.submit(*request, hold=True, user=user) for user in (ALICE, BOB)]
    assert sorted(driver.indices(job.started().bus_ids) for job in jobs) == [[0, 1], [2, 3]]
    wait_for(lambda: driver.in_use() == [0, 1, 2, 3])
    third = system.submit(*request)
    assert third.reports() == []
    freed = jobs[0].finish().bus_ids
    assert third.finish().bus_ids == freed
    jobs[1].finish()

    work = Workload()
    submit = ["gpuclaim", "submit", "--scheduler", name, "--gpus", "2", "--cpus", "2", "--wait"]
    run(*submit, "--", *work.command, user=ALICE)
    assert driver.indices(work.started().bus_ids) == [0, 1]
    body = f"""
        jobs = [gpuclaim.submit(["sh", "-c", line], scheduler={name!r}) for line in {[*ENDINGS]}]
        say([job.wait() for job in jobs])
    """
    assert says(body) == [*ENDINGS.values()]
    assert_no_claim_or_holder()
    run("gpuclaim", "doctor", "--scheduler", name, "--submit", timeout=200)


def test_grid_engine_with_its_shipped_intervals(new_cell, driver):
    cell = new_cell(set_up=BARE, short_intervals=False)
    cell.offer_parallel_environment(
        "smp", "$pe_slots", control_slaves=False, job_is_first_task=True
    )
    run(*INSTALL, timeout=200)
    run_the_main_jobs(cell, "sge", ["-l", "gpu=2"], driver)
    assert cell.queue_errors() == []


def test_slurm_with_its_shipped_intervals_and_a_database(cluster, driver):
    cluster.start(short_intervals=False, **WITH_SLURMDBD)
    run_the_main_jobs(cluster, "slurm", ["--gres=gpu:2"], driver)


# Only Slurm can then tell how a job has ended.
NO_RECORDS = {"XDG_STATE_HOME": "/proc/none"}


def forgotten(cluster, lines, **settings):
    """A program that has submitted these shell lines, once slurmctld has forgotten them all."""
    cluster.start(MinJobAge=2, **settings)
    program = Program(
        f"""
        jobs = [gpuclaim.submit(["sh", "-c", line], scheduler="slurm") for line in {lines}]
        jobs.append(gpuclaim.submit(["true"], scheduler="slurm", array=2))
        last_fails = ["sh", "-c", "exit $((SLURM_ARRAY_TASK_ID - 1))"]
        jobs.append(gpuclaim.submit(last_fails, scheduler="slurm", directives=["--array=1-3"]))
        say(); input()
        say([failure(job.wait) or job.wait() for job in jobs])
    """,
        env=NO_RECORDS,
    )
    program.hear()
    wait_for(lambda: not run("squeue", "-h", "--states=all").stdout, timeout=200)
    return program


def test_forgotten_jobs_are_found_in_the_database_also_after_its_restart(cluster):
    endings = {**ENDINGS, "scancel $SLURM_JOB_ID; sleep 60": 1, "exit 137": 9}
    program = forgotten(cluster, [*endings], **WITH_SLURMDBD)
    cluster.stop_daemon("slurmdbd")
    program.go_on()
    machine.wait_for(lambda: "trying again" in program.errors)
    cluster.start_slurmdbd()
    assert program.hear() == [*endings.values(), 0, 2]
    assert "exited with status 9 or 137" in program.errors


def test_without_a_database_a_forgotten_job_or_array_is_unknown(cluster):
    program = forgotten(cluster, ["true"])
    program.go_on()
    assert [error.partition(":")[0] for error in program.hear()] == 3 * ["UnknownEndingError"]


@pytest.mark.parametrize(
    ("settings", "result"), [({}, "UnknownEndingError"), (WITH_SLURMDBD, "3")], ids=["bare", "dbd"]
)
def test_a_task_that_was_forgotten_before_the_first_look_still_counts(cluster, settings, result):
    """A directive makes the array, so gpuclaim does not know its size."""
    cluster.start(MinJobAge=2, **settings)
    go_on = machine.WORK / "go-on"
    line = f"[ $SLURM_ARRAY_TASK_ID != 1 ] || exit 3; until [ -e {go_on} ]; do sleep 0.1; done"
    program = Program(
        f"""
        job = gpuclaim.submit(["sh", "-c", {line!r}], scheduler="slurm", directives=["-a 1-2"])
        say(job.id); input()
        say(str(failure(job.wait) or job.wait()))
    """,
        env=NO_RECORDS,
    )
    job = program.hear()
    listing = ["squeue", "-hr", "--states=all", "--format=%i"]
    wait_for(lambda: run(*listing).stdout.split() == [f"{job}_2"], timeout=200)
    go_on.touch()
    program.go_on()
    assert result in program.hear()
