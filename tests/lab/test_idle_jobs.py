"""Jobs whose GPUs do nothing are warned and, if the site wishes, ended.

A job is shown to be spared by another, which began later and has been ended meanwhile.
"""

import os
import re
import signal

import pytest

from tests.lab.rig import machine
from tests.lab.rig.batch import Batch, alive, history, logged, samples, wait_for_samples
from tests.lab.rig.cell import added_queue, qconf
from tests.lab.rig.machine import ALICE, BOB, LOG, WORK, configure, run, text_of, wait_for
from tests.lab.rig.programs import gpuclaim_run
from tests.lab.rig.researcher import comes_to, diary, listed, submitted, trainer_behind_a_script

pytestmark = pytest.mark.root
LIMIT = "6s"


def outlives_an_idle_job(batch, *jobs):
    """Whether the jobs run on unwarned, once a later one has been ended."""
    idle = batch.submit(hold=True, user=BOB)
    idle.started()
    idle.wait_until_gone()
    assert "being ended" in idle.output
    return all(alive(job) and "will be ended" not in job.output for job in jobs)


def test_the_owner_is_warned_once_of_each_idle_gpu(batch, driver):
    configure(idle_warning="2s")
    driver.change(1, utilization=1)
    job = batch.running(3)
    job.wait_for(lambda: "idle" in job.output)
    assert re.match(r"gpuclaim: GPUs 0,2 of node1 have been idle for \ds\. ", job.output)

    driver.change(0, utilization=50)
    wait_for_samples(job)
    driver.change(0, utilization=0)
    driver.change(1, utilization=0)
    job.wait_for(lambda: "GPU 1 of node1 has been idle" in job.output)
    wait_for_samples(job)
    job.finish()
    assert len(job.output.splitlines()) == len(logged(job, "idle warning")) == 2


def test_the_limit_ends_a_job_after_a_warning_and_for_good(batch, driver):
    configure(idle_limit=LIMIT)
    rerun = ["-r", "y"] if batch.name == "sge" else ["--requeue"]
    job = batch.running(2, *rerun, script='trap "exit 99" TERM; "$@" & wait')
    job.wait_until_gone()

    warning, end = (line for line in job.output.splitlines() if line.startswith("gpuclaim"))
    assert warning.endswith("Unless it uses a GPU, the job will be ended in 3s.")
    assert "GPUs 0,1 of node1 have been idle" in end
    assert re.findall(r"idle (\w+):", "".join(logged(job))) == ["last_warning", "end"]
    (line,) = history()
    assert line["ended_as_idle_seconds"] >= 6
    assert (len(job.reports()), machine.states()) == (1, ["free"] * 4)


def test_a_job_cannot_escape_by_killing_what_it_can(batch):
    job = batch.running()
    wait_for(machine.holders)
    run("kill", "-9", *map(str, machine.holders()), user=ALICE)
    assert run("kill", "-9", *map(str, machine.monitors()), user=ALICE, check=False).returncode
    configure(idle_limit=LIMIT)  # It reaches a job that is running already.
    job.wait_until_gone()
    assert logged(job, "idle end")


def test_nor_by_stopping_its_own_script(batch):
    configure(idle_limit=LIMIT)
    job = batch.submit(hold=True, script='"$@" & kill -STOP $$; wait')
    job.wait_for(lambda: logged(job, "idle end"))


def test_a_submitted_job_cannot_have_itself_run_again(cell):
    command = ["sh", "-c", 'trap "exit 99" TERM; echo run >>diary; sleep 600 & wait']
    job = submitted("sge", "--", *command)
    wait_for(diary)
    configure(idle_limit=LIMIT)
    assert "were idle" in comes_to("failed", job)["reason"]
    assert (diary(), cell.has_jobs()) == (["run"], False)


def test_jobs_that_work_or_have_no_figure_are_spared(batch, driver):
    driver.change(1, utilization=1)
    driver.change(2, failing_call="GetUtilizationRates")
    half, unknown, plain = batch.running(2), batch.running(), batch.running(0)
    configure(idle_limit=LIMIT)
    assert outlives_an_idle_job(batch, half, unknown, plain)


def test_work_between_two_samples_counts_and_so_does_video(cell, driver):
    batch = Batch("sge", cell)
    driver.change(1, video=30)
    bursty, coding, idle = batch.running(), batch.running(), batch.running()
    configure(idle_limit="20s")
    idle.wait_for(lambda: driver.burst(0) or not alive(idle))
    assert [(alive(job), job.output) for job in (bursty, coding)] == [(True, "")] * 2


def test_work_after_the_last_warning_saves_the_job(cell, driver):
    batch = Batch("sge", cell)
    configure(idle_warning="1s", idle_limit="20s")
    job, idle = batch.running(), batch.running()
    job.wait_for(lambda: "will be ended in 19s" in job.output)
    driver.change(0, utilization=9)
    idle.wait_until_gone()
    assert alive(job)


def check_suspension(batch, driver):
    driver.change(0, utilization=50)
    job = batch.running()
    batch.suspend(job)
    wait_for(lambda: machine.stat_fields(job.started().pid)[0] in b"TD")
    driver.change(0, utilization=0)
    configure(idle_after="1s", idle_warning="2s", idle_limit=LIMIT)
    assert outlives_an_idle_job(batch, job)
    assert (machine.status()[0]["idle"], job.output) == (False, "")
    batch.resume(job)
    job.wait_until_gone()
    assert "will be ended" in job.output


def test_time_spent_suspended_is_not_idle(batch, driver):
    check_suspension(batch, driver)


@pytest.mark.cgroups
@pytest.mark.slow
def test_nor_is_time_in_slurms_freezer(cluster, driver):
    check_suspension(Batch("slurm", cluster.start(confined=True)), driver)


def test_grid_engine_exempts_users_queues_and_projects(cell):
    batch = Batch("sge", cell)
    (WORK / "project").write_text("name big\noticket 0\nfshare 0\nacl NONE\nxacl NONE\n")
    qconf("-Aprj", WORK / "project")
    try:
        with added_queue("debug.q"):
            spared = [
                batch.running(1, "-q", "all.q", user=machine.CAROL),
                batch.running(1, "-q", "debug.q"),
                batch.running(1, "-q", "all.q", "-P", "big"),
            ]
            configure(
                idle_limit=LIMIT,
                idle_exempt_users=[machine.CAROL],
                idle_exempt_queues=["debug.q"],
                idle_exempt_projects=["big"],
            )
            batch.running(1, "-q", "all.q").wait_until_gone()
            assert [(alive(job), job.output) for job in spared] == [(True, "")] * 3
            cell.end_jobs()
    finally:
        cell.end_jobs()
        run("qconf", "-dprj", "big", check=False)


def test_slurm_exempts_partitions_and_accounts(cluster):
    batch = Batch(
        "slurm", cluster.start(partitions=("main Nodes=ALL Default=YES", "debug Nodes=ALL"))
    )
    spared = [batch.running(1, "-p", "debug"), batch.running(1, "-A", "big")]
    configure(idle_limit=LIMIT, idle_exempt_queues=["debug"], idle_exempt_projects=["big"])
    assert outlives_an_idle_job(batch, *spared)


def test_only_the_idle_task_of_an_array_is_ended(batch, driver):
    driver.change(0, utilization=50)
    array = batch.submit(1, *(["-t", "1-2"] if batch.name == "sge" else ["-a", "1-2"]), hold=True)
    array.started(2)
    working, idle = sorted(array.reports(), key=lambda report: driver.indices(report.bus_ids))
    configure(idle_limit=LIMIT)
    array.wait_for(lambda: not machine.alive(idle.pid) and history())
    assert machine.alive(working.pid)


def test_the_sites_command_runs_at_each_step(cell, driver):
    (folder := machine.CONFIG.parent).mkdir(exist_ok=True)
    line = "$1 $GPUCLAIM_EVENT $GPUCLAIM_JOB $GPUCLAIM_USER $GPUCLAIM_HOST $GPUCLAIM_GPUS $(id -u)"
    (folder / "mail").write_text(f'#!/bin/sh\necho "{line}" >>{WORK}/mail\necho no >&2; exit 3\n')
    (folder / "mail").chmod(0o755)
    configure(idle_warning="2s", idle_limit=LIMIT, idle_command=f"{folder}/mail 'a b'")
    driver.change(1, utilization=50)
    job = Batch("sge", cell).running(2)
    job.wait_for(lambda: text_of(WORK / "mail"))
    driver.change(1, utilization=0)
    job.wait_until_gone()
    assert text_of(WORK / "mail").splitlines() == [
        f"a b {event} {job.id} {ALICE} node1 {gpus} 0"
        for event, gpus in [("warning", "0"), ("last_warning", "0,1"), ("end", "0,1")]
    ]
    assert len(logged(job, "idle_command failed: status 3: no")) == 3


def test_a_command_that_a_user_could_replace_is_not_run(cell):
    (WORK / "mail").write_text(f"#!/bin/sh\ntouch {WORK}/ran\n")
    (WORK / "mail").chmod(0o755)
    configure(idle_warning="1s", idle_command=f"{WORK}/mail")
    job = Batch("sge", cell).running()
    job.wait_for(lambda: logged(job, "idle_command failed: an ordinary user could replace"))
    assert not (WORK / "ran").exists()
    assert "could replace" in " ".join(run("gpuclaim", "doctor", check=False).stdout.split())


def test_no_job_is_ended_while_the_configuration_has_a_mistake(cell):
    configure(idle_limit="1h")
    job = Batch("sge", cell).running()
    configure(idle_limit="2s", idle_exempt_user=[ALICE])
    job.wait_for(lambda: re.search(r'"idle_seconds": (1\d|[89])', samples(job)))
    assert (alive(job), job.output) == (True, "")


def test_a_job_outlasts_its_schedulers_absence_and_is_warned_first(cluster):
    job = Batch("slurm", cluster.start()).running()
    os.kill(cluster.pid("slurmctld"), signal.SIGSTOP)
    configure(idle_limit="4s")
    job.wait_for(lambda: logged(job, "cannot apply idle_limit"))
    os.kill(cluster.pid("slurmctld"), signal.SIGCONT)
    job.wait_until_gone()
    assert re.findall(r"idle (\w+):", "".join(logged(job))) == ["last_warning", "end"]


@pytest.mark.parametrize("system", ["sge", "slurm"], indirect=True)
def test_a_submitted_job_may_save_and_says_why_it_ended(system):
    words = ["submit", "--scheduler", system, "--wait", "--time", "1h", "--requeue", "2", "--"]
    waiting = machine.start("gpuclaim", *words, *trainer_behind_a_script(), user=ALICE)
    wait_for(diary)
    configure(idle_limit=LIMIT)
    done = machine.finish(waiting)
    assert done.returncode == 1
    assert "was ended because its GPUs were idle for" in done.stderr
    assert diary() == ["run 1", "saved"]
    (job,) = listed()
    assert "were idle" in comes_to("failed", job)["reason"]


@pytest.mark.parametrize("working", ["other", "first"])
def test_a_job_on_two_nodes_is_idle_only_if_both_are(two_nodes, working):
    two_nodes.drivers["node2"].change(0, utilization=50)  # That is the other user's job.
    sge = ["-pe", "two-each", "4", "-l", "gpu=1"]
    options = sge if two_nodes.name == "sge" else ["-N2", "--gres=gpu:2"]
    job = two_nodes.scheduler.submit(*options, hold=True)
    first = job.started().host
    host = first if working == "first" else {"node1": "node2", "node2": "node1"}[first]
    two_nodes.drivers[host].change(1, utilization=50)
    configure(idle_limit=LIMIT)
    assert outlives_an_idle_job(Batch(two_nodes.name, two_nodes.scheduler), job)

    two_nodes.drivers[host].change(1, utilization=0)
    job.wait_until_gone()
    assert "all this job's GPUs have been idle" in job.output
    for state in two_nodes.states.values():
        wait_for(lambda state=state: not samples(job, state))


def test_a_workstations_command_is_warned_but_never_ended(driver):
    configure(idle_warning="1s", idle_limit="2s")
    with (WORK / "errors").open("w") as errors:
        (WORK / "errors").chmod(0o666)
        work = gpuclaim_run(stderr=errors)
    wait_for(lambda: (machine.status()[0]["idle_seconds"] or 0) > 4)
    assert text_of(WORK / "errors").count("has been idle") == 1
    assert alive(work)
    assert not LOG.exists()
