"""The shepherd hook: every task of a parallel job sees its host's share of the job's GPUs."""

import contextlib
import json
import os
import re
import signal
from pathlib import Path

import pytest

from gpuclaim.base.processes import Process
from tests.lab.rig import machine, upgrades
from tests.lab.rig.cell import SPOOL, shepherds
from tests.lab.rig.helpers import assert_no_claim_or_holder
from tests.lab.rig.machine import ALICE, BOB, LOG, configure, run, text_of, wait_for
from tests.lab.rig.runs import Workload, outsider

pytestmark = pytest.mark.root
SPREAD = ["-pe", "mpi", "4", "-masterq", "all.q@node1"]
WITH_GPUS = [*SPREAD, "-l", "gpu=1"]
FROM_NODE2 = ["-pe", "mpi", "4", "-masterq", "all.q@node2", "-l", "gpu=1"]
ON_NODE2 = 'qrsh -inherit -V node2 "$@"'
ON_BOTH = f'qrsh -inherit -V node1 "$@" & {ON_NODE2}; wait'


@pytest.fixture
def node2(cell):
    """The second host of a cell that counts GPUs per slot."""
    host = cell.add_node2()
    cell.define_consumables(gpu="YES")
    return host


def seen(job, driver, node2):
    drivers = {"node1": driver, "node2": node2.driver}
    return sorted((r.host, drivers[r.host].indices(r.bus_ids)) for r in job.reports())


def status(node2):
    return json.loads(run(*node2.enter, "gpuclaim", "status", "--json").stdout)["gpus"]


def wait_until_all_is_released(node2):
    wait_for(lambda: not machine.find_processes("gpuclaim.lifecycle"), explain=lambda: text_of(LOG))
    wait_for(lambda: not machine.holders())
    assert_no_claim_or_holder(node2.state)
    assert "claimed" not in machine.states()


def task_shepherd(job):
    (pid,) = shepherds(f"{job.id}.1/*")
    return pid


def test_a_task_on_the_master_host_shares_the_jobs_claim(cell, driver):
    cell.submit("-l", "gpu=2", hold=True, user=BOB).started()
    script = 'qrsh -inherit node1 "$@"'
    job = cell.submit("-pe", "smp", "2", "-l", "gpu=1", hold=True, open=True, script=script)
    assert driver.indices(job.started().bus_ids) == [2]
    assert machine.states() == ["claimed", "claimed", "claimed", "free"]


@pytest.mark.no_sensor
def test_each_host_has_one_claim_that_lasts_between_tasks(cell, driver, node2):
    node2.driver.break_up_pair()
    cell.submit("-q", "all.q@node2", "-l", "gpu=1", hold=True, user=BOB).started()
    pause = "touch paused; until [ -e resume ]; do sleep 0.1; done"
    job = cell.submit(*WITH_GPUS, open=True, script=f"{ON_BOTH}; {pause}; {ON_BOTH}")
    job.wait_for((job.folder / "paused").exists)
    job.wait_for(lambda: node2.driver.in_use() == [0, 1, 2])
    assert [gpu["state"] for gpu in status(node2)] == ["claimed", "claimed", "claimed", "free"]
    (job.folder / "resume").touch()
    job.finish()
    assert seen(job, driver, node2) == 2 * [("node1", [0, 1])] + 2 * [("node2", [1, 2])]

    history = Path("/var/lib/gpuclaim/history.jsonl")
    wait_for(lambda: text_of(history).count(ALICE) == 2)
    lines = [json.loads(line) for line in history.read_text().splitlines() if ALICE in line]
    found = sorted((line["host"], line["job"], len(line["gpus"])) for line in lines)
    assert found == [(host, f"{job.id}.1", 2) for host in ("node1", "node2")]
    assert not any(line["end_is_upper_bound"] for line in lines)


@pytest.mark.parametrize(("count", "on_master"), [(0, []), (3, [0, 1, 2])])
@pytest.mark.variants
def test_a_host_that_was_counted_nothing_shows_nothing(cell, driver, node2, count, on_master):
    cell.define_consumables(gpu="JOB")
    job = cell.submit(*SPREAD, "-l", f"gpu={count}", script=ON_BOTH)
    job.finish()
    assert seen(job, driver, node2) == [("node1", on_master), ("node2", [])]


def test_first_tasks_that_start_together_make_one_claim(cell, driver, node2):
    cell.switch_off("prolog")
    job = cell.submit("-pe", "mpi", "8", *WITH_GPUS[3:], script=4 * f"{ON_NODE2} & " + "wait")
    job.finish()
    assert seen(job, driver, node2) == 4 * [("node2", [0, 1, 2, 3])]
    assert text_of(LOG).count("claimed gpus=") == 1


def test_status_names_a_task_that_strays(cell, node2):
    machine.configure(confine=False)
    script = 'qrsh -inherit node2 env CUDA_VISIBLE_DEVICES=3 "$@"'
    job = cell.submit(*WITH_GPUS, hold=True, open=True, script=script)
    job.started()
    assert [process["job"] for process in status(node2)[3]["intruders"]] == [f"{job.id}.1"]


@pytest.mark.parametrize("ending", ["by itself", "qdel", "qdel -f", "shepherd", "task's shepherd"])
@pytest.mark.variants
def test_the_claims_end_with_the_job(cell, node2, ending):
    job = cell.submit(*WITH_GPUS, hold=True, script=ON_NODE2)
    job.started()
    if ending.startswith("qdel"):
        run(*ending.split(), job.id)
    elif ending != "by itself":
        machine.kill(job.shepherd() if ending == "shepherd" else task_shepherd(job))
    if not ending.startswith("qdel"):
        job.let_go()
    job.wait_until_gone()
    wait_until_all_is_released(node2)


def test_a_task_that_is_allowed_to_outlive_its_job_keeps_its_gpus(cell, node2):
    machine.configure(kill_leftovers=False)
    job = cell.submit(*WITH_GPUS, hold=True, script=ON_NODE2)
    orphan = job.started().pid
    machine.kill(task_shepherd(job))
    job.wait_until_gone()
    other = cell.submit("-q", "all.q@node2", "-l", "gpu=2").finish()
    assert machine.alive(orphan)
    assert node2.driver.indices(other.bus_ids) == [2, 3]
    job.let_go()
    wait_until_all_is_released(node2)


@pytest.mark.parametrize("settings", [{}, {"confine": False}], ids=["confined", "unconfined"])
def test_what_a_task_leaves_is_killed_with_the_job(cell, node2, settings):
    configure(**settings)
    leave = 'setsid "$@" </dev/null >/dev/null 2>&1 & until [ -e done ]; do sleep 0.1; done'
    cell.configure_host("node2", execd_params="ENABLE_ADDGRP_KILL=false")
    script = f'qrsh -inherit -cwd -noshell node2 {machine.script(leave)} "$@"'
    job = cell.submit(*WITH_GPUS, hold=True, script=script)
    leftover = job.started().pid
    (job.folder / "done").touch()
    wait_until_all_is_released(node2)
    assert not machine.alive(leftover)
    assert f"pid {leftover} (python, " in text_of(LOG)


@pytest.mark.slow
def test_a_claim_outlasts_a_restart_of_execd_and_deleted_state(cell, node2):
    job = cell.submit(*WITH_GPUS, hold=True)
    job.started()
    # Grid Engine kills a job if its execd dies before it has cleared an ended task away.
    job.wait_for(lambda: not list(SPOOL.glob(f"execd/node2/active_jobs/{job.id}.1/*/pid")))
    cell.stop_execd("node2")
    machine.remove(node2.state)
    cell.start_execd("node2")
    other = cell.submit("-q", "all.q@node2", "-l", "gpu=2").finish()
    assert node2.driver.indices(other.bus_ids) == [2, 3]
    job.finish()
    wait_until_all_is_released(node2)


@pytest.mark.no_sensor
def test_a_job_starts_only_once_every_host_holds_its_gpus(cell, driver, node2):
    configure(wait=0, max_rounds=99)
    for index in (0, 1, 2):
        node2.driver.change(index, ecc_errors=1)
    job = cell.submit(*WITH_GPUS, script=f"touch began; {ON_BOTH}")
    job.wait_for(lambda: "(attempt 2)" in text_of(LOG))
    assert "requeued: on node2, " in text_of(LOG)
    assert not (job.folder / "began").exists()
    node2.driver.change(1, ecc_errors=0)
    job.finish()
    assert seen(job, driver, node2) == [("node1", [0, 1]), ("node2", [1, 3])]
    wait_until_all_is_released(node2)


@pytest.mark.no_sensor
@pytest.mark.slow
def test_a_job_that_the_master_requeues_is_not_barred_from_its_other_host(cell, driver, node2):
    configure(wait=2, max_rounds=99)
    pid = outsider(driver, 0, 1, 2)
    job = cell.submit(*WITH_GPUS, script=ON_BOTH)
    job.wait_for(lambda: "(attempt 2 of 99)" in text_of(LOG))
    machine.kill(pid)
    job.finish()
    assert seen(job, driver, node2) == [("node1", [0, 1]), ("node2", [0, 1])]


@pytest.mark.slow
def test_a_job_waits_out_an_upgrade_on_both_hosts(cell, driver, node2):
    environment = upgrades.Environment()
    with environment.without(""):
        job = cell.submit(*WITH_GPUS, script=ON_BOTH)
        job.wait_for(lambda: "goes back to the queue" in text_of(LOG))
    job.finish()
    assert seen(job, driver, node2) == [("node1", [0, 1]), ("node2", [0, 1])]


@pytest.mark.no_sensor
@pytest.mark.parametrize("short", ["the other host", "the master"])
def test_a_job_waits_out_a_shortage_although_its_master_is_no_admin_host(
    cell, driver, node2, short
):
    configure(wait=2, max_rounds=1 if short == "the other host" else 99)
    broken = driver if short == "the other host" else node2.driver
    for index in (0, 1, 2):
        broken.change(index, ecc_errors=1)
    job = cell.submit(*FROM_NODE2, script=ON_BOTH)
    job.wait_for(lambda: job.output.count("goes back to the queue") > 1)
    broken.change(0, ecc_errors=0)
    job.finish()
    assert [report.environment["RESTARTED"] for report in job.reports()] == ["0", "0"]
    wait_until_all_is_released(node2)


@pytest.mark.no_sensor
@pytest.mark.parametrize(("slow", "seconds"), [("execd", 6), ("task", 25), ("execd", 70)])
@pytest.mark.variants
def test_a_job_waits_out_a_slow_host(cell, driver, node2, slow, seconds):
    configure(deadline=5)
    flag = machine.WORK / "slow"
    flag.touch()
    stop = "kill -STOP $PPID" if slow == "execd" else ":"
    wait = f"while [[ -e {flag} ]]; do sleep 0.1; done"
    pause = f"if [[ $PWD == *.node1 && -e {flag} ]]; then {stop}; {wait}; fi"
    hook = machine.script(f"{pause}; exec {machine.BIN}/gpuclaim-shepherd", "/bin/bash")
    cell.configure_host("node1", shepherd_cmd=hook)
    job = cell.submit(*FROM_NODE2, script=ON_BOTH)
    prolog = Process.find(job.wait_for(lambda: machine.find_processes("lifecycle prolog"))[0])
    # That is past the prolog's deadline, qmaster's patience with a host, or qrsh's.
    wait_for(lambda: prolog.age > seconds, timeout=100)
    flag.unlink()
    os.kill(int(text_of(SPOOL / "execd/node1/execd.pid")), signal.SIGCONT)
    job.finish()
    assert seen(job, driver, node2) == [("node1", [0, 1]), ("node2", [0, 1])]
    wait_until_all_is_released(node2)


@pytest.mark.parametrize("cause", ["shortage", "no Python"])
@pytest.mark.no_sensor
@pytest.mark.variants
def test_a_requeued_job_is_not_sent_again_before_it_has_left_its_hosts(cell, driver, node2, cause):
    configure(wait=0)
    outsider(driver, 0, 1, 2)
    with upgrades.Environment().without("") if cause == "no Python" else contextlib.nullcontext():
        job = cell.submit(*WITH_GPUS)
        job.wait_for(lambda: "goes back to the queue" in job.output)
    record = run("qstat", "-xml", "-j", job.id).stdout
    submitted, start = (
        int(re.search(f"<JB_{name}_time>([0-9]+)", record)[1])
        for name in ("submission", "execution")
    )
    assert start >= submitted + 20


@pytest.mark.slow
def test_a_job_outlasts_an_execd_that_dies_as_its_task_begins(cell, driver, node2):
    (flag := machine.WORK / "die").touch()
    die = f"rm {flag}; sleep 1; kill -9 $PPID $(pgrep -f 'qrsh -inherit'); rm -r $PWD; exit"
    hook = f"if [[ $PWD == *.node1 && -e {flag} ]]; then {die}; fi"
    hook = machine.script(f"{hook}; exec {machine.BIN}/gpuclaim-shepherd", "/bin/bash")
    cell.configure_host("node1", shepherd_cmd=hook)
    job = cell.submit(*FROM_NODE2, script=ON_BOTH)
    job.wait_for(cell.dead_execds)
    cell.start_execd("node1")
    wait_for(lambda: len(job.reports()) == 2, timeout=100, explain=job.explain)
    job.finish()
    assert "goes back to the queue" not in job.output
    wait_until_all_is_released(node2)


@pytest.mark.slow
@pytest.mark.parametrize("qdel", ["qdel", "qdel -f"])
def test_a_job_that_is_deleted_waits_no_longer_for_a_silent_host(cell, node2, qdel):
    is_first = "[[ $PWD == *.node1 ]] && kill -9 $$"
    hook = machine.script(f"{is_first}; exec {machine.BIN}/gpuclaim-shepherd", "/bin/bash")
    cell.configure_host("node1", shepherd_cmd=hook)
    job = cell.submit(*FROM_NODE2, hold=True)
    job.wait_for(lambda: machine.find_processes("qrsh -inherit"))
    run(*qdel.split(), job.id)
    wait_for(lambda: not machine.find_processes("sge_shepherd"), timeout=50, explain=job.explain)
    job.wait_until_gone()
    wait_until_all_is_released(node2)
    assert "goes back to the queue" not in job.output


@pytest.mark.no_sensor
@pytest.mark.slow
def test_a_jsv_that_keeps_a_job_from_being_requeued_is_named(cell, driver, node2):
    configure(wait=0)
    answers = 'START) echo STARTED ;; BEGIN) echo "RESULT STATE ACCEPT" ;; QUIT) exit ;;'
    accept = f"while read -r word _; do case $word in {answers} esac; done"
    cell.reconfigure(jsv_url=machine.script(accept))
    outsider(driver, 0, 1, 2)
    job = cell.submit(*FROM_NODE2)
    assert "add pe to jsv_allowed_mod, or run `qconf -ah node2`" in job.wait_until_refused()
    wait_until_all_is_released(node2)


@pytest.mark.parametrize("split", [None, "node1", "node2"])
def test_every_host_names_its_gpus_in_the_same_way(cell, driver, node2, split):
    configure(confine=split is None)
    if split:
        {"node1": driver, "node2": node2.driver}[split].split(3, "3g.20gb")
    job = cell.submit(*WITH_GPUS, script=f'"$@"; {ON_BOTH}')
    job.finish()
    names = [report.environment["CUDA_VISIBLE_DEVICES"] for report in job.reports()]
    assert [each[:3] for each in names] == 3 * ["GPU" if split else "0,1"]
    assert seen(job, driver, node2) == [*2 * [("node1", [0, 1])], ("node2", [0, 1])]


@pytest.mark.no_sensor
def test_a_task_that_cannot_have_its_gpus_fails_with_the_reason(cell, node2):
    configure(wait=0)
    cell.switch_off("prolog")
    node2.driver.unload()
    job = cell.submit(*WITH_GPUS, script=f"{ON_NODE2}; echo status $?")
    job.wait_until_gone()
    assert job.reports() == []
    assert "gpuclaim: on node2, " in job.output
    assert "status 75" in job.output


def test_a_parallel_environment_that_does_not_control_its_slaves_is_refused(cell, node2):
    cell.offer_parallel_environment("loose", "$round_robin", control_slaves=False)
    job = cell.submit("-pe", "loose", *WITH_GPUS[2:])
    assert "`control_slaves TRUE`" in job.wait_until_refused()


@pytest.mark.slow
@pytest.mark.no_sensor
def test_a_host_without_the_hook_fails_the_job_unless_the_site_allows(cell, driver, node2):
    plain = machine.script("exec /usr/lib/gridengine/sge_shepherd -bg", "/bin/bash")
    cell.configure_host("node2", shepherd_cmd=plain)
    job = cell.submit(*WITH_GPUS)
    assert "node2 has no shepherd hook" in job.wait_until_refused()
    run("qdel", job.id)
    configure(allow_multi_host=True)
    assert driver.indices(cell.submit(*WITH_GPUS).finish().bus_ids) == [0, 1]


@pytest.mark.parametrize("interpreter", ["exit 0", "exit 1", "kill -9 $$"])
@pytest.mark.variants
def test_whatever_python_does_the_shepherd_starts_and_no_gpu_shows(
    cell, driver, node2, interpreter
):
    cell.use_task_hook(machine.hooks_with_interpreter(interpreter))
    cell.use_hooks()
    job = cell.submit(*SPREAD, script=ON_BOTH)
    job.finish()
    assert seen(job, driver, node2) == [("node1", []), ("node2", [])]
    assert "on node2, the shepherd hook failed" in wait_for_requeue(cell.submit(*WITH_GPUS))


def wait_for_requeue(job):
    job.wait_for(lambda: "goes back to the queue" in job.output)
    assert job.reports() == []
    return job.output


def test_a_chained_shepherd_that_is_missing_is_passed_over(cell, driver):
    folder = machine.hooks_with_interpreter("exit 1")
    (folder / "gpuclaim-next-shepherd.node1").write_text("/no/such/program\n")
    cell.use_task_hook(folder)
    cell.use_hooks()
    assert driver.indices(cell.submit("-l", "gpu=1").finish().bus_ids) == [0]


@pytest.mark.slow
def test_qdel_while_the_hook_is_at_work_ends_the_job(cell, node2):
    cell.switch_off("prolog")
    cell.use_task_hook(machine.hooks_with_interpreter("kill -STOP $$"))
    job = cell.submit(*WITH_GPUS, hold=True, script=ON_NODE2)
    (stopped,) = wait_for(lambda: machine.find_processes("lifecycle task", start="/bin/sh"))
    wait_for(lambda: machine.stat_fields(stopped)[0] == b"T")
    run("qdel", job.id)
    os.kill(stopped, signal.SIGCONT)
    job.wait_until_gone()
    wait_for(lambda: not machine.find_processes("shepherd"))


def test_the_shepherd_starts_even_if_execd_has_died_meanwhile(cell, driver):
    hook = f"kill -STOP $$; exec {machine.BIN}/gpuclaim-shepherd"
    cell.reconfigure(shepherd_cmd=(script := machine.script(hook, "/bin/bash")))
    job = cell.submit("-l", "gpu=1", hold=True)
    (stopped,) = wait_for(lambda: machine.find_processes(str(script)))
    wait_for(lambda: machine.stat_fields(stopped)[0] == b"T")
    cell.stop_execd()
    try:
        os.kill(stopped, signal.SIGCONT)
        assert driver.indices(job.started().bus_ids) == [0]
    finally:
        cell.start_execd()


def test_terminals_work_under_debians_admin_user(cell, driver):
    for _ in range(3):
        work = Workload()
        run("qrsh", "-now", "n", "-l", "gpu=1", *work.command, user=ALICE)
        assert len(work.started().bus_ids) == 1
