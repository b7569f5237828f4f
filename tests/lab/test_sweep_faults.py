"""Sweeps whose disk is full or whose jobs cannot begin, and what `results` then shows."""

import json
import os
import re
import signal

import pytest

from tests.lab.rig import machine
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.helpers import assert_no_claim_or_holder
from tests.lab.rig.machine import ALICE, BOB, WORK, run, text_of
from tests.lab.rig.programs import write_program
from tests.lab.rig.runs import Workload, outsider
from tests.lab.rig.terminal import Terminal

pytestmark = pytest.mark.usefixtures("driver")
batch = pytest.mark.parametrize("system", ["sge", "slurm"], indirect=True)


def start(*options, out="runs"):
    return machine.start("gpuclaim", "sweep", "--out", out, *options, user=ALICE)


def results(out="runs"):
    return json.loads(run("gpuclaim", "results", out, "--json", user=BOB).stdout)["trials"]


def statuses(out="runs"):
    return [trial["status"] for trial in results(out)]


@pytest.fixture
def disk():
    (WORK / "disk").mkdir()
    with machine.mounted("-t", "tmpfs", "-o", "size=1m,mode=777", "x", WORK / "disk"):
        yield WORK / "disk"


@pytest.mark.parametrize("is_freed", [True, False], ids=["freed", "stays full"])
def test_a_full_disk_stops_new_trials_and_kills_none(disk, is_freed):
    short, long, later = Workload("hold"), Workload("hold"), Workload()
    options = ["--max-parallel", "2", "--", "sh", "-c", "{run}"]
    commands = ",".join(" ".join(each.command) for each in (short, long, later))
    options = ["-p", f"run={commands}", *options]
    sweep = start(*options, out="disk/runs")
    short.started(), long.started()
    run("sh", "-c", "cat /dev/zero >disk/fill", check=False)
    short.let_go()
    assert "No space left on device" in sweep.stderr.readline()
    assert statuses("disk/runs") == ["succeeded", "running", "pending"]
    if is_freed:
        (disk / "fill").unlink()
        later.started()
    long.let_go()
    done = machine.finish(sweep)
    if not is_freed:
        assert done.returncode == 1
        assert "No space left on device; the same command resumes" in done.stderr
        assert_no_claim_or_holder(machine.USER_STATE)
        (disk / "fill").unlink()
        done = machine.finish(start(*options, out="disk/runs"))
    assert done.stdout.endswith("3 trials: 3 succeeded\n")
    assert [len(each.reports()) for each in (short, long, later)] == [1, 1, 1]


@pytest.mark.parametrize("ending", ["exit 1", "exit 0"], ids=["fails", "loses its result"])
def test_a_trial_that_meets_a_full_disk_runs_again_at_the_next_resume(disk, ending):
    report = 'echo {n} >>seen; echo \'{"loss": {n}}\' >"$GPUCLAIM_TRIAL/result.json"'
    fill = f"touch filled; cat /dev/zero >disk/fill 2>&-; {report}; {ending}"
    line = f"if [ {{n}} = 2 ] && ! [ -e filled ]; then {fill}; fi 2>&-; {report}"
    options = ["--max-parallel=1", "-p", "n=1,2,3", "sh", "-c", line]
    assert "No space left on device" in machine.finish(start(*options, out="disk/runs")).stderr
    assert statuses("disk/runs") == ["succeeded", "interrupted", "pending"]
    assert results("disk/runs")[1]["cause"] == "a disk was full"
    (disk / "fill").unlink()
    assert machine.finish(start(out="disk/runs")).returncode == 0
    assert [trial["result"]["loss"] for trial in results("disk/runs")] == [1, 2, 3]
    assert text_of(WORK / "seen").split() == ["1", "2", "2", "3"]


def hungry(*sizes):
    """Options for trials that take so many GiB, one after another, and keep them until `go`."""
    program = write_program("""
        import time, workload
        gib, before = sys.argv[1], int(sys.argv[2])
        while not os.path.exists("go") and len(open("tried").readlines()) < before:
            time.sleep(0.02)
        visible_gpus(True)
        try:
            workload.allocate(int(gib) * 1024)
        finally:
            print(gib, file=open("tried", "a"))
        while not os.path.exists("go"):
            time.sleep(0.02)
    """)
    (WORK / "tried").touch()
    (WORK / "tried").chmod(0o666)
    values = ",".join(f"[{gib},{n}]" for n, gib in enumerate(sizes))
    return ["-p", f"v={values}", *program, "{v}"]


@pytest.mark.parametrize("is_killed", [False, True], ids=["in the same run", "after kill -9"])
def test_a_trial_that_runs_out_of_memory_beside_others_runs_again_alone(is_killed):
    Driver(uniform_node(1))  # It has 16 GiB.
    sweep = start("--per-gpu", "3", *hungry(9, 10, 20))
    machine.wait_for(lambda: statuses_so_far() == ["running", "interrupted", "interrupted"])
    assert "ran out of memory beside other trials" in results()[1]["cause"]
    if is_killed:
        machine.kill(sweep.pid)
        sweep = start()
    (WORK / "go").touch()
    assert machine.finish(sweep).stdout.endswith("3 trials: 2 succeeded, 1 failed\n")
    assert sorted(map(int, text_of(WORK / "tried").split())) == [9, 10, 10, 20, 20]
    _, second, third = sorted(results(), key=lambda trial: trial["started"])
    assert second["started"] + second["duration_seconds"] <= third["started"]


def statuses_so_far():
    return statuses() if (WORK / "runs/sweep.json").exists() else []


def test_a_trial_that_runs_out_of_memory_by_itself_has_failed():
    assert "exit status 1" in machine.finish(start("--per-gpu", "3", *hungry(200))).stdout
    assert (statuses(), text_of(WORK / "tried")) == (["failed"], "200\n")


def test_per_gpu_packs_no_more_trials_than_min_memory_allows():
    Driver(uniform_node(1))
    options = ["--out=runs", "--per-gpu=4", "--min-memory=6G", *hungry(6, 6, 6, 6)]
    with Terminal("gpuclaim", "sweep", *options, user=ALICE) as terminal:
        terminal.expect("2 running")
        (WORK / "go").touch()
        terminal.expect("4 trials: 4 succeeded")
    assert text_of(WORK / "tried") == "6\n" * 4


@batch
@pytest.mark.variants
def test_a_trial_that_saves_and_exits_with_0_when_its_job_is_stopped_has_not_succeeded(system):
    program = write_program("""
        import signal
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        open("ready", "w").close()
        signal.pause()
    """)
    options = ["--time", "40s"] if system == "sge" else []  # Its warning comes before the limit.
    sweep = start("--scheduler", system, "--wait", *options, *program)
    machine.wait_for((WORK / "ready").exists)
    if system == "slurm":
        run("scancel", "-u", ALICE)
    assert (machine.finish(sweep).returncode, statuses()) == (1, ["interrupted"])


@pytest.mark.slow
@pytest.mark.parametrize("system", ["slurm"], indirect=True)
def test_a_trial_that_exits_with_0_just_before_its_supervisor_is_signalled(system):
    program = write_program("""
        import signal, time
        trial, supervisor = os.getpid(), os.getppid()
        if not os.fork():  # It stands for Slurm, which has reached the trial first.
            os.setsid()
            while os.path.exists(f"/proc/{trial}"):
                time.sleep(0.01)
            os.kill(supervisor, signal.SIGTERM)
    """)
    machine.finish(start("--scheduler", system, "--wait", *program))
    assert statuses() == ["interrupted"]


@batch
@pytest.mark.variants
def test_a_failed_setup_shows_its_cause_and_leaves_the_trials_to_be_resumed(system):
    options = ["--scheduler", system, "--wait", "-p", "n=1,2"]
    done = machine.finish(start(*options, "--setup", "ls no-such-module", "true"))
    assert done.returncode == 1
    for text in (done.stdout, run("gpuclaim", "results", "runs").stdout):
        assert "n02: its job did not begin it\n  | ls: cannot access" in text
        said = "  | gpuclaim: the setup failed with status 2 at: ls no-such-module\n"
        assert f"{said}  {WORK}/runs/batches/" in text
    assert machine.finish(start(*options, "--setup", "true", "true")).returncode == 0
    assert [trial.get("cause") for trial in results()] == [None, None]


@batch
def test_trials_whose_job_is_cancelled_say_so(system):
    workload = Workload("hold")
    options = ["--scheduler", system, "--wait", "--max-parallel=1", "--repeats=2"]
    sweep = start(*options, *workload.command)
    workload.started()
    run({"sge": "qdel", "slurm": "scancel"}[system], "-u", ALICE)
    done = machine.finish(sweep)
    assert done.returncode == 1
    assert "r01: its job was stopped" in done.stdout
    assert "r02: its job did not begin it; it was cancelled or refused" in done.stdout


def test_a_trial_that_is_signalled_just_before_its_supervisor_has_not_failed():
    workload = Workload("hold")
    sweep = start(*workload.command)
    trial = workload.started().pid
    supervisor = machine.parent_of(trial)
    os.kill(trial, signal.SIGTERM)
    machine.wait_for(lambda: not os.path.exists(f"/proc/{trial}"))
    os.kill(supervisor, signal.SIGTERM)
    machine.finish(sweep)
    assert statuses() == ["interrupted"]


@batch
@pytest.mark.variants
def test_an_array_sweep_is_extended_while_it_runs_and_looked_at_without_a_new_job(system):
    workload = Workload("hold")
    options, command = ["--scheduler", system, "--max-parallel", "1"], [*workload.command, "n={n}"]
    machine.finish(start(*options, "-p", "n=1,2", *command))
    workload.started()
    machine.finish(start(*options, "-p", "n=0,1,2", "--extend", *command))
    assert sorted(statuses()) == ["pending", "pending", "running"]
    workload.let_go()
    machine.wait_for(lambda: statuses() == ["succeeded"] * 3)
    assert [trial["parameters"]["n"] for trial in results()] == ["1", "2", "0"]
    assert len(workload.reports()) == 3
    assert len(list(WORK.glob("runs/batches/*.json"))) == 2


def test_a_dry_run_refuses_gpus_that_cannot_be_had(system):
    done = machine.finish(start("--scheduler", system, "--dry-run", "--model", "h900", "true"))
    assert done.returncode == 1
    assert re.search("h900|can never be met", done.stderr)
    assert not (WORK / "runs").exists()


def test_a_dry_run_without_a_driver_only_warns(driver):
    driver.uninstall()
    done = machine.finish(start("--dry-run", "true"))
    assert (done.returncode, done.stdout) == (0, "trial  true\n")
    assert "the GPUs were not checked" in done.stderr


def test_a_sweep_that_shares_runs_beside_other_work(driver):
    outsider(driver, 0, 1, 2, 3)
    workload = Workload("hold")
    sweep = start("--share", "--repeats", "5", *workload.command)
    workload.started(4)
    assert sorted(driver.indices(r.bus_ids) for r in workload.reports()) == [[0], [1], [2], [3]]
    workload.let_go()
    assert machine.finish(sweep).stdout.endswith("5 trials: 5 succeeded\n")
