"""Whenever Ctrl-C comes, what has been started is either stopped or known to its user."""

import json
import os
import select
import signal

import pytest

from tests.lab.rig import machine
from tests.lab.rig.hosts import start_ssh
from tests.lab.rig.machine import ALICE, run, wait_for, wrapped
from tests.lab.rig.programs import Program, says
from tests.lab.rig.runs import Workload

CLIENTS = {"sge": "qsub", "slurm": "sbatch"}
CTRL_C_FIRST = 'kill -INT $PPID; exec "$@"'
on_a_scheduler = pytest.mark.parametrize("system", CLIENTS, indirect=True)


def at_handover(program, body):
    """Variables under which `body` stands in for the program, unless that only checks a job."""
    return wrapped(program, f'case "$*" in *"-w v"*) exec "$@" ;; esac\n{body}')


def submit_and_wait(system, workload, **start):
    command = ["gpuclaim", "submit", "--scheduler", system, "--wait", "--", *workload.command]
    return machine.start(*command, user=ALICE, **start)


def assert_goes_on(workload, job, done):
    assert done.returncode == 130
    assert done.stderr.startswith(f"gpuclaim: job {int(job)} goes on; its output is in ")
    workload.let_go()
    workload.wait_for(lambda: workload.started().ended)


def test_ctrl_c_stops_following_but_not_the_job(system):
    workload = Workload("hold")
    client = submit_and_wait(system, workload)
    job = client.stdout.readline()
    workload.started()
    os.kill(client.pid, signal.SIGINT)
    assert_goes_on(workload, job, machine.finish(client))


@on_a_scheduler
def test_ctrl_c_during_the_handover_still_names_the_job(system):
    workload = Workload("hold")
    env = at_handover(CLIENTS[system], CTRL_C_FIRST)
    done = machine.finish(submit_and_wait(system, workload, env=env))
    assert_goes_on(workload, done.stdout, done)


def test_ctrl_c_during_a_submit_from_python_still_names_the_job(cell):
    program = Program(
        "gpuclaim.submit(['true'], scheduler='sge', wait=True)",
        env=at_handover("qsub", CTRL_C_FIRST),
    )
    assert machine.finish(program.process).returncode == -signal.SIGINT
    assert " goes on; its output is in " in program.errors


def test_a_second_ctrl_c_does_not_wait_for_a_scheduler_that_hangs(driver):
    env = at_handover("qsub", ": >asked; exec sleep infinity")
    client = submit_and_wait("sge", Workload(), env=env)
    wait_for((machine.WORK / "asked").exists)

    def answers_another_ctrl_c():
        client.send_signal(signal.SIGINT)
        return select.select([client.stderr], [], [], 1)[0]

    wait_for(answers_another_ctrl_c)  # Two in quick succession can arrive as one.
    assert "qsub was cut short, and may have submitted the job" in machine.finish(client).stderr


@on_a_scheduler
@pytest.mark.parametrize(
    ("interruption", "status"), [(CTRL_C_FIRST, 130), ('"$@" >/dev/null; kill -9 $PPID', -9)]
)
@pytest.mark.variants
def test_a_sweep_stopped_during_the_handover_does_not_send_its_trials_again(
    system, interruption, status
):
    workload = Workload("hold")
    sweep = ["gpuclaim", "sweep", "--scheduler", system, "--json", "--out", "runs", "--repeats=2"]
    sweep += workload.command
    stopped = run(*sweep, user=ALICE, env=at_handover(CLIENTS[system], interruption), check=False)
    assert stopped.returncode == status
    if interruption == CTRL_C_FIRST:
        assert "submitted jobs go on" in stopped.stderr

    resumed = run(*sweep, user=ALICE, env=at_handover(CLIENTS[system], "exit 1"))
    environment = workload.started().environment
    job = environment["JOB_ID" if system == "sge" else "SLURM_ARRAY_JOB_ID"]
    assert json.loads(resumed.stdout)["jobs"] == [job]


def test_an_interrupted_doctor_takes_its_job_back(cell):
    env = at_handover("qsub", 'job=$("$@" -h); kill -INT $PPID; echo "$job"')
    command = ["gpuclaim", "doctor", "--scheduler", "sge", "--submit"]
    assert "Aborted" in run(*command, user=ALICE, env=env, check=False).stderr
    assert not cell.has_jobs()


def test_a_librarys_own_signal_handler_is_left_alone(driver):
    assert says("""
        import faulthandler, signal
        from gpuclaim import sweep
        faulthandler.register(signal.SIGTERM)
        sweep.run(["true"], {}, out="runs")
        gpuclaim.claim(1).release()
        signal.raise_signal(signal.SIGTERM)
        say(True)
    """)


def test_ctrl_c_does_not_wait_for_a_silent_host(driver):
    start_ssh()
    client = machine.start("gpuclaim", "check", "silent", "--timeout", "1h", user=ALICE)
    (ssh,) = wait_for(lambda: machine.find_processes(" silent ", start="/usr/bin/ssh "))
    os.kill(client.pid, signal.SIGINT)
    assert "Aborted" in machine.finish(client).stderr
    wait_for(lambda: not machine.alive(ssh))
