"""Sweeps whose disk is full or whose jobs cannot begin, and what `results` then shows."""

import json
import os
import re
import signal

import pytest

from tests.lab.rig import machine
from tests.lab.rig.helpers import assert_no_claim_or_holder
from tests.lab.rig.machine import ALICE, BOB, WORK, run
from tests.lab.rig.runs import Workload, outsider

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
