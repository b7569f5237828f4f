"""A worker that outlives its launcher keeps the claim, and one that outlives its trial is ended."""

import json
import os
import shlex
import signal

import pytest

from tests.lab.rig import machine
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.machine import ALICE, BIN, BOB, WORK, run, text_of, wait_for
from tests.lab.rig.programs import Program, claimant, gets, gpuclaim_run, says, write_program
from tests.lab.rig.runs import Workload
from tests.lab.rig.terminal import Terminal

pytestmark = pytest.mark.usefixtures("driver")

# Starts its arguments with no parent, session, descriptor or variable of its own, and ends.
DETACH = """
import os, subprocess, sys
if not os.fork():
    nowhere = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.DEVNULL)
    subprocess.Popen(sys.argv[1:], env={}, start_new_session=True, **nowhere)
    os._exit(0)
os.wait()
"""
OWN_PIDS = ["unshare", "-c", "--keep-caps", "-mpf", "--mount-proc"]


def detached(*command):
    return [str(machine.script(DETACH, shell=f"{BIN}/python -IS")), *map(str, command)]


def keepers():
    return machine.find_processes("gpuclaim.user_claims.keeper ")


def assert_keeps_gpu_0_until_killed(worker):
    pid = worker.started().pid
    assert gets(user=BOB) == [1]
    assert gets("placeholder=None", prefix=OWN_PIDS) == [1]  # It cannot see the worker.
    assert machine.status()[0]["claims"][0]["pid"] == pid
    machine.kill(pid)
    assert gets("4", user=BOB) == [0, 1, 2, 3]
    wait_for(lambda: not keepers() and not machine.holders())


@pytest.mark.parametrize(
    "words",
    [
        "run --",
        "run --holder none --",
        "run --summary --",
        "run -- gpuclaim run --",
    ],
)
def test_a_detached_worker_keeps_the_claim(words):
    worker = Workload("hold")
    run("gpuclaim", *words.split(), *detached(*worker.command), user=ALICE)  # No pipe stays open.
    assert_keeps_gpu_0_until_killed(worker)


def test_the_worker_of_a_killed_python_program_keeps_the_claim():
    worker = Workload("hold")
    program = Program(f"""
        import subprocess
        gpuclaim.claim()
        say(subprocess.call({detached(*worker.command)}))
        input()
    """)
    program.hear()
    program.end()
    assert_keeps_gpu_0_until_killed(worker)


def test_a_worker_under_nohup_outlasts_the_terminal():
    worker = Workload("hold")
    launcher = "import subprocess, sys; subprocess.call(['nohup', *sys.argv[1:]])"
    command = ["gpuclaim", "run", "--", "python", "-c", launcher, *worker.command]
    with Terminal(*command, user=ALICE) as terminal:
        worker.started()
        os.killpg(terminal.process.pid, signal.SIGHUP)
    assert_keeps_gpu_0_until_killed(worker)


def test_workers_that_hand_over_to_each_other_keep_the_claim():
    worker = Workload("hold")
    relay = "import os, sys\nfor _ in range(300): os.fork() and os._exit(0)\n"
    relay += "os.execv(sys.argv[1], sys.argv[1:])"
    run("gpuclaim", "run", *detached(BIN / "python", "-c", relay, *worker.command), user=ALICE)
    assert_keeps_gpu_0_until_killed(worker)


def test_a_worker_with_a_claim_of_its_own_keeps_the_enclosing_one():
    worker = Workload("hold")
    launcher = "import subprocess, sys; subprocess.Popen(sys.argv[1:])"
    command = ["python", "-c", launcher, "gpuclaim", "run", *worker.command]
    machine.start("gpuclaim", "run", "-n", "2", "--", *command, user=ALICE).wait()
    worker.started()
    assert gets(user=BOB) == [2]
    worker.let_go()
    wait_for(lambda: machine.states() == ["free"] * 4)


def test_a_release_is_final_and_leaves_the_process_as_it_was():
    worker = Workload("hold")
    before, after = says(f"""
        import subprocess
        before = open("/proc/self/limits").read()
        with gpuclaim.claim():
            subprocess.call({detached(*worker.command)})
        say(before, open("/proc/self/limits").read())
    """)
    assert before == after
    assert not keepers()
    assert gets(user=BOB) == [0]


def test_a_child_from_before_the_claim_keeps_nothing():
    worker = Workload("hold")
    says(
        f"import subprocess; subprocess.call({detached(*worker.command)}); gpuclaim.claim(); say(0)"
    )
    assert gets(user=BOB) == [0]


def test_a_keeper_that_is_late_does_not_cost_the_next_command_its_gpu():
    Driver(uniform_node(1))
    pid = gpuclaim_run().started().pid
    os.kill(*keepers(), signal.SIGSTOP)
    machine.kill(pid)
    assert gets() == [0]


def test_a_waiter_is_served_when_the_last_worker_ends():
    worker = Workload("hold")
    run("gpuclaim", "run", *detached(*worker.command), user=ALICE)
    waiter = claimant("4, wait=True", user=BOB)
    wait_for(lambda: "GPU 0: claimed" in waiter.errors)
    worker.let_go()
    assert waiter.hear() == [0, 1, 2, 3]


def test_a_hard_limit_on_file_locks_stops_no_claim_or_sweep():
    limited = ["prlimit", "--locks=100:100"]
    assert gets(prefix=[*limited, "gpuclaim", "run", "--"]) == [0]
    worker = Workload("hold")
    machine.finish(two_trials(worker, detached(*worker.command), "true", prefix=limited))
    assert outcomes() == ["succeeded", "succeeded"]


def two_trials(worker, start_worker, then, *options, prefix=()):
    """Starts a sweep. Its first trial leaves a worker, and its second fails if that still runs."""
    reports = f"{worker.folder}/*.json"
    first = f"{shlex.join(start_worker)}; until ls {reports}; do sleep 0.05; done; {then}"
    second = f"! grep -qs workload.py /proc/$(basename {reports} .json)/cmdline"
    script = machine.script(f"if [ $1 = 1 ]; then {first}; else {second}; fi")
    options = ["--out", "runs", "--max-parallel", "1", "-p", "n=1,2", *options]
    return machine.start(*prefix, "gpuclaim", "sweep", *options, script, "{n}", user=ALICE)


def outcomes():
    trials = json.loads(run("gpuclaim", "results", "runs", "--json").stdout)["trials"]
    return [trial["status"] for trial in trials]


@pytest.mark.parametrize(
    ("then", "outcome"),
    [("true", "succeeded"), ("false", "failed"), ("kill -9 $PPID; sleep 600", "failed")],
)
def test_what_a_trial_leaves_has_ended_before_the_next_starts(then, outcome):
    worker = Workload("open", "hold")
    machine.finish(two_trials(worker, detached(*worker.command), then))
    assert outcomes() == [outcome, "succeeded"]
    assert not machine.find_processes("gpuclaim.sweep.supervisor")


def test_so_has_a_worker_with_a_claim_of_its_own_when_all_supervision_is_killed():
    worker = Workload("hold")
    claiming = ["sh", "-c", 'setsid -f gpuclaim run -- "$@"', "-", *worker.command]
    sweep = two_trials(worker, claiming, "sleep 600")
    worker.started()
    supervision = machine.find_processes("gpuclaim.sweep.supervisor")
    for pid in supervision:
        os.kill(pid, signal.SIGSTOP)
    machine.kill(*supervision)
    machine.finish(sweep)
    assert outcomes() == ["failed", "succeeded"]


def test_a_trial_ends_with_its_supervisor_although_the_sweep_has_gone():
    worker = Workload("hold")
    sweep = two_trials(worker, detached(*worker.command), "echo $PPID >pid; sleep 600")
    machine.kill(sweep.pid, int(wait_for(lambda: text_of(WORK / "pid"))))
    wait_for(lambda: machine.states() == ["free"] * 4)
    assert not machine.alive(worker.started().pid)


@pytest.mark.parametrize("system", ["sge", "slurm"], indirect=True)
@pytest.mark.parametrize("then", ["true", "kill -9 $PPID; sleep 600"])
@pytest.mark.variants
def test_what_an_array_task_leaves_is_ended(request, system, then):
    if system == "sge":
        request.getfixturevalue("cell").reconfigure(execd_params="ENABLE_ADDGRP_KILL=false")
    worker = Workload("hold")
    options = ["--scheduler", system, "--wait", "--gpus-per-trial", "0"]
    machine.finish(two_trials(worker, detached(*worker.command), then, *options))
    assert outcomes()[1] == "succeeded"


@pytest.mark.parametrize("then", ["true", "sleep 600"], ids=["at its end", "at its time limit"])
def test_a_leftover_is_asked_before_it_is_killed(then):
    saver = write_program("""
        import signal
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        open("ready", "w").close()
        signal.sigwait([signal.SIGTERM])
        open("saved", "w").close()
        signal.pause()
    """)
    script = f'"$@"; until [ -e ready ]; do sleep 0.05; done; {then}'
    command = ["sh", "-c", script, "-", *detached(*saver)]
    run("gpuclaim", "sweep", "--out", "runs", "--time", "5s", *command, user=ALICE, check=False)
    assert (WORK / "saved").exists()
    assert not machine.find_processes("train.py")
    if then == "true":
        assert outcomes() == ["succeeded"]
        assert "has left running: pid " in text_of(WORK / "runs/trials/trial/output.log")


def test_a_filter_of_a_trials_output_gets_to_finish():
    run("gpuclaim", "sweep", "--out", "runs", "bash", "-c", "exec > >(sort); echo b; echo a")
    assert text_of(WORK / "runs/trials/trial/output.log") == "a\nb\n"
