"""With a count-only GRES, gpuclaim chooses. Here a wrong claim would show, so lifetimes are too."""

import os
import signal

import pytest

from tests.lab.rig import machine
from tests.lab.rig.cluster import COUNT_ONLY, FOLDER
from tests.lab.rig.helpers import assert_no_claim_or_holder, next_job_gets
from tests.lab.rig.hosts import second_host
from tests.lab.rig.machine import ALICE, BIN, LOG, STATE, run, text_of, wait_for
from tests.lab.rig.runs import Workload, outsider, overlaps


def configure(**settings):
    machine.configure(slurm_gres="claim", **settings)


@pytest.fixture(autouse=True)
def _configured(driver):
    configure()


def test_jobs_get_the_first_free_gpus_in_pci_order(cluster, driver):
    driver.break_up_pair()
    cluster.start(**COUNT_ONLY)
    outsider(driver, 0)
    brought = {"CUDA_VISIBLE_DEVICES": "0"}
    job = cluster.submit("--gres=claim:2", script='srun "$@"', hold=True, env=brought)
    assert driver.indices(job.started().bus_ids) == [1, 2]
    assert job.started().environment["CUDA_VISIBLE_DEVICES"] == "1,2"
    wait_for(lambda: driver.in_use() == [0, 1, 2])
    assert next_job_gets(cluster, driver, 1) == [3]
    assert cluster.submit(env=brought).finish().bus_ids == []
    job.finish()
    assert job.output == ""
    assert_no_claim_or_holder()


def test_the_count_is_the_grant_on_each_node_and_not_the_request(cluster, driver):
    second_host().reset()
    typed = {**COUNT_ONLY, "gres": "claim:a100:4,other:2", "GresTypes": "claim,other"}
    cluster.start(**typed, nodes=2)
    assert len(cluster.submit("--exclusive", "--gres=claim:1").finish().bus_ids) == 4
    job = cluster.submit("-N2", "--gres=other:1,claim:a100:3", script='srun "$@"')
    job.finish()
    assert [len(report.bus_ids) for report in job.reports()] == [3, 3]


def test_each_part_of_a_heterogeneous_job_has_its_own_count(cluster):
    second_host().reset()
    cluster.start(**COUNT_ONLY, nodes=2, SchedulerParameters="bf_interval=1,sched_interval=1")
    workload = Workload()
    parts = [["-w", f"node{n}", f"--gres=claim:{n}", *workload.command] for n in (1, 2)]
    run("srun", *parts[0], ":", *parts[1], user=ALICE)
    assert sorted(len(report.bus_ids) for report in workload.reports()) == [1, 2]


def test_array_tasks_never_overlap(cluster):
    cluster.start(**COUNT_ONLY)
    job = cluster.submit("--array=1-8", "--gres=claim:1", hold=True)
    job.started(4)
    job.let_go()
    job.wait_for(lambda: not run("squeue", "-h").stdout)
    assert [len(report.bus_ids) for report in job.reports()] == [1] * 8
    assert overlaps(job.reports()) == []


@pytest.mark.parametrize("option", ["--job-name", "--comment"])
def test_a_jobs_text_cannot_forge_the_count(cluster, option):
    cluster.start(**COUNT_ONLY)
    forged = "x\n     Nodes=node[0-999999999] CPU_IDs=0 Mem=0 GRES=claim(CNT:4)\nx"
    for request in (["--gres=claim:1"], []):
        refusal = cluster.submit(*request, f"{option}={forged}").wait_until_refused()
        assert "imitates Slurm's record" in refusal
    harmless = cluster.submit("--gres=claim:1", f"{option}=Nodes=node1 GRES=claim(CNT:4)\nline")
    assert len(harmless.finish().bus_ids) == 1


def test_too_few_gpus_fail_an_srun(cluster, driver):
    configure(wait=0)
    cluster.start(**COUNT_ONLY)
    outsider(driver, 2)
    done = run("srun", "--gres=claim:4", "echo", "started", user=ALICE, check=False)
    assert done.returncode == 1
    assert done.stdout.startswith("gpuclaim: on node1, 4 GPUs needed, 3 available. GPU 2: in use")


def test_too_few_gpus_requeue_a_batch_job(cluster, driver):
    configure(wait=0)
    cluster.start(**COUNT_ONLY)
    pid = outsider(driver, 2)
    job = cluster.submit("--gres=claim:4")
    job.wait_for(lambda: "requeued" in text_of(LOG))
    machine.kill(pid)
    job.hurry()
    assert len(job.finish().bus_ids) == 4


def test_a_task_does_not_start_on_the_status_file_of_an_earlier_run(cluster):
    broken = machine.WORK / "broken"
    hooks = machine.hooks_with_interpreter(f'[ ! -e {broken} ] && exec {BIN}/python "$@"')
    cluster.start(**COUNT_ONLY, Prolog=hooks / "gpuclaim-prolog", Epilog=None)
    job = cluster.submit("--gres=claim:1", hold=True)
    job.started()
    broken.touch()
    run("scontrol", "requeue", job.id)
    job.hurry()
    job.wait_until("FAILED")
    assert len(job.reports()) == 1
    assert "the prolog failed" in job.output


def test_no_task_starts_without_a_status_file(cluster):
    cluster.start(**COUNT_ONLY, Prolog=None)
    run("gpuclaim", "install", "node")
    assert "left no status for this job" in cluster.submit("--gres=claim:1").wait_until_refused()


def test_no_job_starts_without_its_gpus_where_python_has_never_read_the_settings(cluster):
    hooks = machine.hooks_with_interpreter("exit 1")
    cluster.start(**COUNT_ONLY, Prolog=hooks / "gpuclaim-prolog")
    assert "the prolog failed" in cluster.submit("--gres=claim:1").wait_until_refused()


@pytest.mark.parametrize("flags", ["Alloc", "Contain"])
def test_an_allocation_with_no_step_keeps_its_claim(cluster, driver, flags):
    cluster.start(**{**COUNT_ONLY, "gres": "claim:8"}, PrologFlags=flags)
    configure(wait=0)
    workload = Workload()
    # With no variable to mark it, the waiting shell is no sign of life.
    later = 'unset SLURM_JOB_ID; exec sh -c \'read go; srun --jobid=1 "$@"\' sh "$@"'
    command = ["salloc", "--gres=claim:2", "sh", "-c", later, "sh", *workload.command]
    client = machine.start(*command, user=ALICE, stdin=-1)
    wait_for(lambda: driver.in_use() == [0, 1])

    refusal = cluster.submit("--gres=claim:3", "--no-requeue").wait_until_refused()
    assert f"GPU 0: claimed by job 1 ({ALICE})" in refusal
    assert machine.states() == ["claimed", "claimed", "free", "free"]
    assert machine.finish(client, "go\n").returncode == 0
    assert driver.indices(workload.started().bus_ids) == [0, 1]
    wait_for(lambda: not machine.claim_files() and not machine.holders())


def test_no_answer_from_the_controller_means_alive(cluster, driver):
    configure(holder="none")
    cluster.start(**COUNT_ONLY, Epilog=None)
    cluster.submit("--gres=claim:1").finish()
    assert machine.states() == ["free"] * 4
    os.kill(cluster.pid("slurmctld"), signal.SIGSTOP)
    assert machine.states()[0] == "claimed"
    os.kill(cluster.pid("slurmctld"), signal.SIGCONT)


def test_a_slurmd_restart(cluster, driver):
    cluster.start(**COUNT_ONLY)
    job = cluster.submit("--gres=claim:2", hold=True)
    job.started()
    cluster.stop_daemon("node1")
    cluster.start_slurmd()
    wait_for(lambda: text_of(FOLDER / "slurmd-node1.log").count("slurmd started") == 2)
    assert next_job_gets(cluster, driver, 2) == [2, 3]
    wait_for(lambda: driver.in_use() == [0, 1])
    job.finish()
    assert_no_claim_or_holder()


def test_scancel_during_the_prolog(cluster, driver):
    configure(wait=60, deadline=120)
    cluster.start(**COUNT_ONLY)
    driver.change(0, unlisted_mib=9000)
    job = cluster.submit("--gres=claim:4")
    wait_for((STATE / "lock").exists)
    run("scancel", job.id, user=ALICE)
    driver.change(0, unlisted_mib=0)
    job.wait_until_gone()
    assert job.reports() == []
    assert_no_claim_or_holder()


@pytest.mark.slow
def test_a_time_limit(cluster):
    cluster.start(**COUNT_ONLY)
    job = cluster.submit("--gres=claim:2", "--time=5", hold=True)
    job.started()
    # slurmctld refuses a time that has passed by when it hears of it.
    end_soon = ["scontrol", "update", f"JobId={job.id}", "EndTime=now+1"]
    wait_for(lambda: run(*end_soon, check=False).returncode == 0)
    job.wait_until("TIMEOUT")
    assert_no_claim_or_holder()


def test_a_requeue(cluster, driver):
    cluster.start(**COUNT_ONLY)
    job = cluster.submit("--gres=claim:2", hold=True)
    job.started()
    run("scontrol", "requeue", job.id)
    job.wait_until("PENDING")
    assert_no_claim_or_holder()
    job.hurry()
    assert driver.indices(job.started(2).bus_ids) == [0, 1]


def test_a_killed_slurmstepd(cluster, driver):
    cluster.start(**COUNT_ONLY, PrologFlags="Contain")
    job = cluster.submit("--gres=claim:2", hold=True)
    orphan = job.started().pid
    wait_for(lambda: driver.in_use() == [0, 1])
    machine.kill(*job.stepds())
    assert next_job_gets(cluster, driver, 2) == [2, 3]
    machine.kill(orphan)
    wait_for(lambda: not machine.holders())
    run("scancel", job.id)
    assert next_job_gets(cluster, driver, 4) == [0, 1, 2, 3]


def test_a_missed_epilog(cluster, driver):
    cluster.start(**COUNT_ONLY, Epilog=None, PrologFlags="Contain")
    job = cluster.submit("--gres=claim:3", hold=True)
    wait_for(lambda: driver.in_use() == [0, 1, 2])
    job.finish()
    wait_for(lambda: not machine.holders())
    assert next_job_gets(cluster, driver, 4) == [0, 1, 2, 3]
    assert f"job={job.id} user={ALICE} dropped the claim" in text_of(LOG)


def test_a_holder_that_never_saw_its_job_leaves(cluster):
    # The holder sleeps through the whole job.
    prolog = machine.script(
        f"{BIN}/gpuclaim-prolog; kill -STOP $(cut -d' ' -f1 {STATE}/claims/holder@*)"
    )
    cluster.start(**COUNT_ONLY, Prolog=prolog, Epilog=None, PrologFlags="Contain")
    job = cluster.submit("--gres=claim:1")
    job.finish()
    wait_for(lambda: not job.stepds())
    (holder,) = machine.holders()
    os.kill(holder, signal.SIGCONT)
    wait_for(lambda: not machine.alive(holder))


def test_chaining_with_a_sites_own_hooks(cluster, driver):
    folder, trace = machine.WORK / "prolog.d", machine.WORK / "trace"
    folder.mkdir()
    (folder / "10-gpuclaim").symlink_to(BIN / "gpuclaim-prolog")
    machine.script(f"ls {STATE}/claims >{trace}; exit 0").rename(folder / "50-site")
    task_prolog = machine.script(f"echo export SITE=yes\nexec {BIN}/gpuclaim-task-prolog")
    cluster.start(**COUNT_ONLY, Prolog=f"{folder}/*", TaskProlog=task_prolog)
    report = cluster.submit("--gres=claim:1").finish()
    assert driver.indices(report.bus_ids) == [0]
    assert report.environment["SITE"] == "yes"
    assert trace.read_text() == ""  # The site's check ran before there was a holder to find.
