"""With gres/gpu, gpuclaim adopts Slurm's choice and checks it."""

import os
import signal
from subprocess import PIPE

import pytest

from tests.lab.rig import machine
from tests.lab.rig.batch import history
from tests.lab.rig.cluster import IN_PCI_ORDER
from tests.lab.rig.driver import GPU_IS_LOST
from tests.lab.rig.hosts import second_host
from tests.lab.rig.machine import ALICE, BOB, LOG, configure, run, text_of, wait_for
from tests.lab.rig.runs import Workload, outsider

# In PCI order the minors are 2, 3, 0, 1, so this list is in neither order.
SHUFFLED = "\n".join(f"Name=gpu File=/dev/nvidia{minor}" for minor in (1, 3, 0, 2))


def srun(*options, hold=False, **start):
    workload = Workload("hold") if hold else Workload()
    return workload, machine.start("srun", *options, *workload.command, user=ALICE, **start)


def views(driver, *options, **start):
    """The GPUs that each task of an srun sees."""
    workload, client = srun(*options, **start)
    done = machine.finish(client)
    assert (done.returncode, done.stdout) == (0, ""), done.stderr
    return sorted(driver.indices(report.bus_ids) for report in workload.reports())


def claimed():
    return [gpu["index"] for gpu in machine.status() if gpu["state"] == "claimed"]


@pytest.mark.parametrize("confined", [False, pytest.param(True, marks=pytest.mark.cgroups)])
def test_claim_and_holder_are_where_the_jobs_cuda_really_goes(cluster, driver, confined):
    cluster.start(gres_conf=SHUFFLED, confined=confined, PrologFlags="Contain")
    jobs, taken = [], []
    for indices in ([3], [1, 2]):
        jobs.append(cluster.submit(f"--gres=gpu:{len(indices)}", hold=True))
        report = jobs[-1].started()
        taken = sorted(taken + indices)
        assert driver.indices(report.bus_ids) == indices
        assert report.environment["GPUCLAIM_UUIDS"] == driver.uuids(*indices)
        assert claimed() == taken
        wait_for(lambda taken=taken: driver.in_use() == taken)
    for job in jobs:
        job.finish()
        assert job.output == ""
    assert [*machine.STATE.glob("claims/*"), *machine.STATE.glob("jobs/*")] == []
    assert machine.holders() == []


def test_subsets_for_steps_and_tasks_stay_as_slurm_made_them(cluster, driver):
    cluster.start()
    assert views(driver, "-n2", "--gpus-per-task=2") == [[0, 1], [2, 3]]
    assert views(driver, "-n2", "--gres=gpu:4", "--gpu-bind=map_gpu:3,1") == [[1], [3]]
    assert views(driver, "--gpus=3", "--export=NONE") == [[0, 1, 2]]

    steps = 'srun --gres=gpu:1 "$@"; srun --gres=none "$@"; "$@"'
    job = cluster.submit("--gres=gpu:2", script=steps)
    job.finish()
    assert [driver.indices(report.bus_ids) for report in job.reports()] == [[0], [], [0, 1]]


def test_a_job_without_gpus_sees_none_and_needs_no_driver(cluster, driver):
    cluster.start()
    assert views(driver, env={"CUDA_VISIBLE_DEVICES": "0", "SLURM_JOB_GPUS": "0"}) == [[]]
    driver.load(hangs=True)
    assert cluster.submit().finish().bus_ids == []


def test_each_node_of_a_job_claims_its_own_share(cluster, driver):
    node2 = second_host().reset()
    cluster.start(nodes=2)
    cluster.submit("-w", "node2", "--gres=gpu:3", hold=True).started()
    workload, client = srun("-N2", "--gres=gpu:1", hold=True)
    workload.started(2)
    seen = {r.environment["SLURMD_NODENAME"]: driver.indices(r.bus_ids) for r in workload.reports()}
    assert seen == {"node1": [0], "node2": [3]}
    wait_for(lambda: (driver.in_use(), node2.driver.in_use()) == ([0], [0, 1, 2, 3]))
    workload.let_go()
    assert machine.finish(client).returncode == 0
    wait_for(lambda: (machine.claim_files(), len(machine.claim_files(node2.state))) == ([], 3))


def test_the_prolog_asks_the_controller_nothing_and_the_epilog_needs_no_answer(cluster):
    calls = machine.WORK / "calls"
    spy = machine.script(f"echo $0 >>{calls}; exit 1")
    cluster.start()
    with (
        machine.mounted("--bind", spy, "/usr/bin/scontrol"),
        machine.mounted("--bind", spy, "/usr/bin/squeue"),
    ):
        run("srun", "--gres=gpu:2", "test", "!", "-e", calls, user=ALICE)
        wait_for(lambda: "released" in text_of(LOG) and not machine.find_processes("gpuclaim-"))
    assert text_of(calls) == "/usr/bin/squeue\n"
    assert [(line["user"], line["queue"]) for line in history()] == [(ALICE, "main")]


@pytest.mark.parametrize(("kind", "total", "share"), [("shard", 8, 1), ("mps", 400, 50)])
@pytest.mark.variants
def test_shard_and_mps_jobs_may_name_one_gpu_and_get_no_context(
    cluster, driver, kind, total, share
):
    gres_conf = f"{IN_PCI_ORDER}\nName={kind} Count={total}"
    cluster.start(gres=f"gpu:4,{kind}:{total}", gres_conf=gres_conf, GresTypes=f"gpu,{kind}")
    first = cluster.submit(f"--gres={kind}:{share}", hold=True, open=True)
    first.started()
    second = cluster.submit(f"--gres={kind}:{share}", hold=True)
    assert driver.indices(second.started().bus_ids) == [0]
    assert [claim["job"] for claim in machine.status()[0]["claims"]] == [first.id, second.id]
    wait_for(lambda: sum(bool(text_of(p)) for p in machine.STATE.glob("claims/usage@*")) == 2)
    assert driver.pids(0) == [first.started().pid]
    for job in (first, second):
        job.finish()
        assert job.output == ""

    cluster.submit("--gres=gpu:1", hold=True).started()
    wait_for(lambda: driver.pids(0) == machine.holders() != [])


def test_slurms_word_outranks_a_stale_claim(cluster, driver):
    cluster.start(Epilog=None)
    stale = cluster.submit("--gres=gpu:2", hold=True)
    (holder,) = wait_for(lambda: driver.pids(1))
    os.kill(holder, signal.SIGSTOP)
    stale.finish()

    job = cluster.submit("--gres=gpu:1", hold=True)
    job.started()
    assert [gpu["job"] for gpu in machine.status()] == [job.id, None, None, None]
    assert not machine.alive(holder)
    assert job.output == ""


def test_a_busy_gpu_is_a_warning_by_default(cluster, driver):
    cluster.start()
    process = f"pid {outsider(driver, 1)} (python, {BOB})"
    warning = f"warning: GPU 1: in use by {process}"
    intrusion = f"{process} is using a GPU of this job's, but is not part of it"
    job = cluster.submit("--gres=gpu:2", hold=True)
    job.started()
    job.wait_for(lambda: intrusion in job.output)
    assert driver.indices(job.finish().bus_ids) == [0, 1]
    assert sorted(job.output.splitlines()) == [f"gpuclaim: {intrusion}", f"gpuclaim: {warning}"]
    assert f"slurm job={job.id} user={ALICE} {warning}" in text_of(LOG)


def test_a_refusal_reaches_srun_salloc_and_no_requeue(cluster, driver):
    configure(slurm_on_busy="refuse", wait=0)
    cluster.start()
    reason = f"GPU 0: in use by pid {outsider(driver, 0)} (python, {BOB}). The job does not start."
    assert reason in cluster.submit("--gres=gpu:1", "--no-requeue").wait_until_refused()
    for client in (["srun", "--gres=gpu:4"], ["salloc", "--gres=gpu:4", "srun"]):
        workload = Workload()
        done = run(*client, *workload.command, user=ALICE, check=False)
        assert done.returncode == 1
        assert workload.reports() == []
        assert reason in done.stdout
    assert machine.claim_files() == []


def test_a_batch_job_is_requeued_a_bounded_number_of_times(cluster, driver):
    configure(wait=0, max_rounds=2, slurm_on_unhealthy="refuse")
    cluster.start()
    driver.change(0, ecc_errors=1)
    job = cluster.submit("--gres=gpu:1")
    job.wait_for(lambda: "uncorrected ECC errors (1)" in job.field("admin_comment"))
    job.wait_for(lambda: job.field("restartcnt") == "1")
    assert job.delay() >= 130
    job.hurry()
    assert "(attempt 2 of 2). The job does not start." in job.wait_until_refused()


def test_a_requeued_job_runs_once_the_fault_has_gone(cluster, driver):
    configure(slurm_on_unhealthy="refuse")
    cluster.start()
    driver.unload()
    job = cluster.submit("--gres=gpu:1")
    job.wait_for(lambda: "requeued" in text_of(LOG))
    driver.load()
    job.hurry()
    assert driver.indices(job.finish().bus_ids) == [0]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"error": GPU_IS_LOST}, "fallen off the bus"),
        ({"ecc_errors": 4}, "GPU 0: it has uncorrected ECC errors (4)"),
        ({"unlisted_mib": 4096}, "GPU 0: 4.0 GiB in use by no listed process"),
    ],
)
@pytest.mark.variants
def test_a_node_is_drained_with_the_reason(cluster, driver, fault, reason):
    configure(slurm_on_busy="drain", wait=0)
    cluster.start()
    cluster.may_drain = True
    driver.change(0, **fault)
    job = cluster.submit("--gres=gpu:4")
    job.wait_for(lambda: cluster.node_states() == ["drained"])
    shown = run("sinfo", "-h", "-o", "%E").stdout
    assert shown.startswith("gpuclaim: ")
    assert reason in shown
    assert (job.field("state"), job.reports()) == ("PENDING", [])


def test_a_site_may_only_warn_of_a_missing_driver(cluster, driver):
    configure(slurm_on_unhealthy="warn")
    cluster.start()
    driver.unload()
    job = cluster.submit("--gres=gpu:1")
    assert job.finish().environment["CUDA_VISIBLE_DEVICES"] == "0"
    assert "warning: the NVIDIA driver is not loaded" in job.output


def test_without_gpuclaims_python_or_state_jobs_run_as_slurm_chose(cluster, driver):
    hooks = machine.hooks_with_interpreter(
        f'[ -e {machine.WORK}/mended ] && exec {machine.BIN}/python "$@"'
    )
    cluster.start(Prolog=hooks / "gpuclaim-prolog", Epilog=hooks / "gpuclaim-epilog")
    assert views(driver, "--gres=gpu:2") == [[0, 1]]
    assert views(driver) == [[]]

    (machine.WORK / "mended").touch()
    machine.remove(machine.STATE)
    machine.STATE.touch()
    assert views(driver, "--gres=gpu:2") == [[0, 1]]
    assert views(driver) == [[]]
    assert "starts without a claim: cannot use /run/gpuclaim" in text_of(LOG)


@pytest.mark.parametrize("kill", [False, True])
def test_a_jobs_leftovers_are_killed_or_else_named_and_a_stranger_is_spared(cluster, driver, kill):
    if not kill:
        configure(kill_leftovers=False)
    cluster.start()
    stray = '(setsid "$@" &); (CUDA_VISIBLE_DEVICES=3 setsid "$@" &)'
    script = f"{stray}; while [ ! -e leave ]; do sleep 0.05; done"
    job = cluster.submit("--gres=gpu:1", script=script, hold=True, open=True)
    job.started(2)
    own, elsewhere = (r.pid for r in sorted(job.reports(), key=lambda r: driver.indices(r.bus_ids)))
    stranger = outsider(driver, 0, user=ALICE)
    (job.folder / "leave").touch()
    job.wait_until_gone()

    assert [machine.alive(pid) for pid in (own, elsewhere, stranger)] == [not kill, not kill, True]
    assert ("killed what it left: " if kill else f"left on {driver.uuids(0)}: ") in text_of(LOG)
    assert f"pid {own} (python, {ALICE})" in text_of(LOG)
    assert (f"pid {elsewhere} " in text_of(LOG)) == kill


def test_the_shell_of_salloc_outlives_its_allocation(cluster, driver):
    cluster.start()
    script = (
        'trap "" HUP TERM; srun true; scancel $SLURM_JOB_ID; echo cancelled; read -r _; echo alive'
    )
    shell = machine.start("salloc", "--gres=gpu:1", "sh", "-c", script, user=ALICE, stdin=PIPE)
    assert shell.stdout.readline() == "cancelled\n"
    wait_for(lambda: "released" in text_of(LOG))
    assert machine.finish(shell, "\n").stdout == "alive\n"
