"""A job at its time limit: it is warned, saves, ends with 124, and runs again if it is to."""

import os
import signal

import pytest

from tests.lab.rig import machine
from tests.lab.rig.hosts import second_host
from tests.lab.rig.machine import ALICE, WORK, run, text_of, wait_for
from tests.lab.rig.researcher import (
    RECORDS,
    TRAINER,
    comes_to,
    diary,
    gpuclaim,
    skip_slurms_delay,
    submitted,
    trainer_behind_a_script,
)

# A Slurm job has at least a minute, so the grace is made to take up most of that.
SHORT = {
    "sge": ["--time=30s", "--grace=18s"],
    "slurm": ["--time=1m", "--grace=48s"],
    "local": ["--time=8s"],
}


def waiting(system, *arguments, **options):
    command = ["gpuclaim", "submit", "--scheduler", system, "--wait", *arguments]
    process = machine.start(*command, user=ALICE, bufsize=0, **options)
    return process, process.stdout.buffer.readline().decode().strip()


@pytest.mark.variants
def test_a_trainer_behind_a_script_saves_and_runs_again(system):
    process, job = waiting(system, *SHORT[system], "--requeue=2", *trainer_behind_a_script("2"))
    if system == "slurm":
        skip_slurms_delay(job)
    done = machine.finish(process)
    assert diary() == ["run 1", "saved", "run 2", "trained"], done
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "the end")
    assert comes_to("succeeded", job)["run"] == 2


@pytest.mark.slow
def test_the_last_run_gives_124_and_its_follower_does_not_run(system):
    options = [*SHORT[system], "--requeue=1", *trainer_behind_a_script()]
    process, job = waiting(system, *options, env={"WARNING": "SIGUSR1"})
    follower = submitted(system, "--after", job, "touch", "ran")
    if system == "slurm":
        skip_slurms_delay(job)
    assert machine.finish(process).returncode == 124
    assert diary() == ["run 1", "saved", "run 2", "saved"]
    assert not machine.find_processes("train.py")
    comes_to("timeout", job)
    comes_to("cancelled", follower)


@pytest.mark.slow
@pytest.mark.parametrize("system", ["sge", "local"], indirect=True)
def test_the_warning_needs_no_option(system):
    done = machine.finish(waiting(system, "--time=24s", *trainer_behind_a_script())[0])
    assert (done.returncode, diary()) == (124, ["run 1", "saved"])
    assert not machine.find_processes("train.py")


@pytest.mark.slow
@pytest.mark.parametrize("confined", [False, pytest.param(True, marks=pytest.mark.cgroups)])
def test_slurms_own_warning_reaches_the_trainer(cluster, confined):
    """With cgroups, Slurm signals only the script. Without, it signals every process."""
    cluster.start(confined=confined, KillWait=30)
    process, job = waiting("slurm", *trainer_behind_a_script())
    wait_for(diary)
    run("scontrol", "update", f"JobId={job}", "EndTime=now+2")
    assert (machine.finish(process).returncode, diary()) == (124, ["run 1", "saved"])


@pytest.mark.slow
def test_a_trainer_saves_though_slurms_signal_has_killed_its_script_first(cluster):
    cluster.start(KillWait=30)
    process, job = waiting("slurm", *trainer_behind_a_script())
    wait_for(diary)
    (script,) = machine.find_processes("", start="bash train.sh")
    os.kill(script, signal.SIGTERM)
    wait_for(lambda: not machine.alive(script))
    run("scancel", job)
    assert (machine.finish(process).returncode, diary()) == (1, ["run 1", "saved"])


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize("launcher", ["each", "mpi"])
def test_the_trainers_on_two_nodes_save_and_run_again(two_nodes, launcher):
    limit = {"sge": ["--time=50s", "--grace=30s"], "slurm": ["--time=1m", "--grace=36s"]}
    options = [*limit[two_nodes.name], "--requeue=1", "--launcher", launcher]
    process = two_nodes.submit(*options, *trainer_behind_a_script())
    if two_nodes.name == "slurm":
        skip_slurms_delay(process.stdout.readline().strip())
    done = machine.finish(process, timeout=250)
    assert diary() == [word for word in ("run 1", "saved", "run 2", "saved") for _ in "12"], done
    assert done.returncode == 124
    wait_for(lambda: not machine.find_processes("train.py"))


@pytest.mark.slow
def test_ranks_on_one_node_save_though_mpirun_would_kill_them(driver):
    second_host()  # Open MPI does not start on a machine that has only a loopback interface.
    options = ["--time=12s", "--gpus=2", "--launcher=mpi", *trainer_behind_a_script()]
    assert machine.finish(waiting("local", *options)[0]).returncode == 124
    assert diary() == ["run 1", "run 1", "saved", "saved"]


@pytest.mark.slow
def test_a_step_of_the_users_own_is_warned(cluster):
    cluster.start()
    trainer_behind_a_script()
    process, job = waiting(
        "slurm", *SHORT["slurm"], "--requeue=1", "srun", "python", "train.py", "2"
    )
    skip_slurms_delay(job)
    assert (machine.finish(process).returncode, diary()) == (0, ["run 1", "saved", "run 2"])


HELPER = "import signal, sys, time; signal.signal(15, lambda *_: sys.exit()); time.sleep(700)"
PLAIN = "import glob, time; print('epoch 1')\nwhile not glob.glob('go'): time.sleep(0.1)"


@pytest.mark.slow
@pytest.mark.parametrize(
    "script",
    [
        "python plain.py",
        "trap 'echo clean-up' EXIT; python plain.py",
        "python helper.py & python plain.py; exit",
        """python -c 'import os; os.spawnlp(1, "python", "python", "helper.py"); import plain'""",
    ],
    ids=["alone", "trap", "monitor", "helper"],
)
def test_a_program_with_no_handler_keeps_its_time_and_its_output(cell, script):
    """It ends within the grace. Only a program that can save has any use for a warning."""
    (WORK / "helper.py").write_text(HELPER)
    (WORK / "plain.py").write_text(PLAIN)
    options, unset = ["--time=1h", "--grace=3590s"], {"PYTHONUNBUFFERED": ""}
    process, _ = waiting("sge", *options, "bash", "-c", script, env=unset)
    assert process.stdout.readline() == "epoch 1\n"
    wait_for(lambda: any("124" in text_of(path) for path in RECORDS.glob("*/run.json")))
    (WORK / "go").touch()
    assert machine.finish(process).returncode == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrapper",
    [
        ["python", "-c", "import os; os.system('python train.py supervise'); print('next step')"],
        ["bash", "-c", "x=$(python train.py); sleep 5; echo next step"],
        ["bash", "-c", "trap 'echo clean-up >>diary' EXIT; python train.py & wait; echo next step"],
    ],
    ids=["python", "reader", "trap"],
)
def test_other_kinds_of_script_wait_for_the_save_and_go_no_further(driver, wrapper):
    (WORK / "train.py").write_text(TRAINER.replace("time.sleep(2)", "print('x' * 100_000)"))
    done = machine.finish(waiting("local", "--time=8s", *wrapper)[0])
    assert (done.returncode, diary()[:2]) == (124, ["run 1", "saved"])
    assert "next step" not in done.stdout


@pytest.mark.slow
def test_a_rendered_script_counts_its_runs_too(cell):
    options = ["--scheduler=sge", "--time=20s", "--grace=12s", "--requeue=1"]
    script = gpuclaim("render", *options, *trainer_behind_a_script()).stdout
    assert run("qsub", "-sync", "y", input=script, user=ALICE, check=False).returncode == 124
    assert diary() == ["run 1", "saved", "run 2", "saved"]
    assert list(RECORDS.glob("*/run.json")) == []


@pytest.mark.slow
def test_a_limit_that_has_been_raised_holds(cell):
    options = ["--time=4s", "--directive=-h", "--requeue=1"]
    job = submitted("sge", *options, "python", "-c", HELPER.replace("700", "6"))
    run("qalter", "-l", "h_rt=3600,gpu=1", "-h", "U", job, user=ALICE)
    assert comes_to("succeeded", job)["run"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("two_nodes", ["sge"], indirect=True)
@pytest.mark.parametrize(("script", "status"), [("exit 0", 0), ("exit 3", 3), ("kill -9 $PPID", 1)])
def test_a_job_on_two_nodes_that_ends_before_its_limit_runs_once(two_nodes, script, status):
    command = ["sh", "-c", f"echo ran >>diary; {script}"]
    done = machine.finish(two_nodes.submit("--time=1h", "--requeue=3", *command))
    assert (done.returncode, diary()) == (status, ["ran"]), done


@pytest.mark.parametrize("array", [[], ["--array=2"]], ids=["plain", "array"])
def test_a_local_job_that_is_sent_sigterm_saves_and_is_no_success(driver, array):
    job = submitted(
        "local", *array, "--max-parallel=2" if array else "-n1", *trainer_behind_a_script()
    )
    wait_for(lambda: len(diary()) == 1 + len(array))
    os.kill(int(job), signal.SIGTERM)
    assert comes_to("failed", job)["status"] == 143
    assert not machine.find_processes("train.py")
    assert diary().count("saved") == 1 + len(array)


@pytest.mark.slow
def test_a_local_jobs_time_begins_with_its_gpus(driver):
    submitted("local", "--gpus=4", "--time=6s", "sh", "-c", "touch began; exec sleep 700")
    wait_for((WORK / "began").exists)
    done = gpuclaim("submit", "--scheduler=local", "--time=4s", "--wait", "true")
    assert done.returncode == 0, done


def test_a_local_job_leaves_nothing_but_the_next_job(driver):
    script = "setsid sleep 700 & gpuclaim submit --scheduler=local -n0 sleep 701 >next"
    done = gpuclaim("submit", "--scheduler=local", "--wait", "sh", "-c", script)
    assert done.returncode == 0
    assert "ending what the job has left running" in done.stdout
    assert not machine.find_processes("sleep 700")
    assert (
        gpuclaim("cancel", comes_to("running", text_of(WORK / "next").strip())["id"]).stderr == ""
    )


def test_cancelling_a_local_job_spares_one_that_it_has_submitted(driver):
    script = "gpuclaim submit --scheduler=local -n0 sleep 701 >id; mv id next; sleep 700"
    job = submitted("local", "-n0", "sh", "-c", script)
    following = wait_for(lambda: text_of(WORK / "next").strip())
    gpuclaim("cancel", job)
    assert not machine.find_processes("sleep 700")
    comes_to("running", following)
    gpuclaim("cancel", following)


@pytest.mark.parametrize("whole_job", [False, True])
def test_a_signal_for_the_job_reaches_the_command_once(cluster, whole_job):
    cluster.start()
    program = f"""
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, awaited := [{signal.SIGUSR1:d}, {signal.SIGUSR2:d}])
print("ready")
while signal.sigwait(awaited) == signal.SIGUSR1: print("got it")
"""
    process, job = waiting("slurm", "python", "-c", program)
    assert process.stdout.readline() == "ready\n"
    run("scancel", "--full" if whole_job else "--batch", "--signal=USR1", job)
    assert process.stdout.readline() == "got it\n"
    run("scancel", "--batch", "--signal=USR2", job)
    done = machine.finish(process)
    assert (done.returncode, done.stdout) == (0, "")
