"""Extending and sampling a sweep, its trials' endings, and a dry run."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gpuclaim import sweep
from gpuclaim.sweep.folder import SweepFolder
from tests.unit.sweep.rig import REPORT, gpuclaim, results, run, seen, snapshot


def test_extending_runs_only_what_is_new_and_keeps_the_old_names(folder):
    run("-p", "a=1,2", "-p", "b=x")
    assert "--extend" in run("-p", "a=1,2", "-p", "b=y").stderr
    listed = run("-p", "a=1,2", "-p", "b=y", "--extend", "--dry-run").stdout
    assert [line.split()[0] for line in listed.splitlines()] == ["a01b0y", "a02b0y"]
    run("-p", "a=1,2", "-p", "b=y", "--extend")
    for _ in range(2):
        done = run("-p", "b=x", "-p", "a=2,3", "--repeats", "2", "--extend")
        assert done.stdout.endswith("7 trials: 7 succeeded\n")
    assert run("-p", "a=1,2", "-p", "b=x").stdout.endswith("7 trials: 7 succeeded\n")
    names = ["a01", "a02", "a01b0y", "a02b0y", "b0xa02-r02", "b0xa03-r01", "b0xa03-r02"]
    assert [trial["name"] for trial in results()] == names
    assert len((folder / "seen").read_text().splitlines()) == 7


@pytest.mark.parametrize(
    ("options", "command", "complaint"),
    [
        (["-p", "a=2"], ["true"], "--extend: the command must stay the same"),
        (["-p", "a=2", "-p", "b=1"], REPORT, "--extend: give the same parameters as before: a"),
    ],
)
def test_another_sweep_is_no_extension(folder, options, command, complaint):
    run("-p", "a=1")
    before = snapshot(folder)
    assert complaint in run("--extend", *options, command=command).stderr
    assert snapshot(folder) == before


def test_sweeps_that_extend_at_once_lose_nothing():
    common = [sys.executable, "-m", "gpuclaim", "sweep", "--gpus-per-trial=0", "--out=runs"]
    run("-pa=0", command=["true"])
    started = [subprocess.Popen([*common, "--extend", f"-pa={n}", "true"]) for n in range(4)]
    assert [process.wait() for process in started] == [0] * 4
    assert sorted(trial["parameters"]["a"] for trial in results()) == ["0", "1", "2", "3"]


def test_sweeps_that_begin_or_retry_at_once_run_each_trial_once():
    common = [sys.executable, "-m", "gpuclaim", "sweep", "--gpus-per-trial=0", "--out=runs"]
    trials = ["-p", "a=1,2,3", "sh", "-c", "echo {a} >>seen; [ -e mended ]"]
    for options, status in [([], 1), (["--retry-failed"], 0)]:
        started = [subprocess.Popen([*common, *options, *trials]) for _ in range(4)]
        assert [process.wait() for process in started] == [status] * 4
        Path("mended").touch()
    assert seen() == ["1", "1", "2", "2", "3", "3"]


def test_samples_come_from_a_grid_of_any_size_and_never_change():
    def draw(samples, seed, repeats=1):
        grid = dict.fromkeys("abcdefghij", range(100))
        trials = sweep.plan(["x"], grid, repeats, samples=samples, seed=seed)
        return [trial.parameters["a"] for trial in trials]

    assert draw(3, 7) == draw(5, 7)[:3] == draw(3, 7, repeats=2)[::2] == ["99", "63", "22"]
    assert draw(3, 8) != draw(3, 7)
    assert len({t.name for t in sweep.plan(["x"], {"a": range(50)}, samples=50)}) == 50


def test_more_samples_extend_a_folder(folder):
    grid = ["-p", "a=1,2,3", "-p", "b=1,2,3", "--seed", "1"]
    run(*grid, "--samples", "2")
    assert "other samples" in run(*grid, "--samples", "5").stderr
    assert run(*grid, "--samples", "5", "--extend").stdout.endswith("5 trials: 5 succeeded\n")
    seen = (folder / "seen").read_text().splitlines()
    assert len(seen) == len(set(seen)) == 5


def test_a_range_is_the_same_after_p_and_in_a_file_and_takes_more_samples(folder):
    run("-p", "lr=loguniform(1e-5, 1e-2)", "-p", "d=uniform(-1,1)", "--samples", "2")
    first = seen()
    text = "[parameters]\nlr = { loguniform = [0.00001, 0.01] }\nd = { uniform = [-1, 1] }"
    (folder / "s.toml").write_text(f"samples = 2\n{text}")
    assert run("--file", "s.toml").stdout.endswith("2 trials: 2 succeeded\n")
    done = gpuclaim("sweep", "--out", "runs", "--samples", "5", "--extend")
    assert done.stdout.endswith("5 trials: 5 succeeded\n")
    assert set(first) < set(seen())
    assert seen() == sorted(" ".join(trial["command"][4:]) for trial in results())


def test_a_failure_shows_its_cause_its_last_lines_and_its_log(folder):
    script = 'seq 100; printf "\\033[2Jlast\\n"; [ {n} = 1 ] && exit 3; kill -SEGV $$'
    for output in (run("-p", "n=1,2", command=["sh", "-c", script]), gpuclaim("results", "runs")):
        assert "\nn01: exit status 3\n  | 97\n" in output.stdout
        assert "\nn02: it was killed by SIGSEGV\n" in output.stdout
        assert f"  | \\x1b[2Jlast\n  {folder}/runs/trials/n02/output.log\n" in output.stdout


def test_a_folder_without_a_sweep(folder):
    assert "it has no sweep.json" in gpuclaim("results", "nowhere").stderr
    assert not list(folder.iterdir())


def test_a_trial_knows_its_folder(folder):
    run("-p", "a=1", command=["touch", "{trial_dir}/made{a}"])
    assert (folder / "runs/trials/trial/made1").exists()


def test_a_trial_that_reaches_its_time_limit_has_failed():
    script = 'trap "exit 0" TERM; sleep 100 & wait'
    done = run("--time", "1s", command=["sh", "-c", script])
    assert done.returncode == 1
    assert "trial: it reached its time limit of 1s" in done.stdout


def test_a_stopped_python_trial_keeps_what_it_has_printed(folder):
    program = "import os; print('epoch 1'); os.kill(os.getpid(), 15)"
    run(command=[sys.executable, "-c", program], env={**os.environ, "PYTHONUNBUFFERED": ""})
    assert (folder / "runs/trials/trial/output.log").read_text() == "epoch 1\n"


def test_a_deleted_trial_is_not_done_although_its_folder_is_there_again(folder):
    run("-p", "a=1")
    shutil.rmtree(folder / "runs/trials/trial")
    (folder / "runs/trials/trial").mkdir()
    run("-p", "a=1")
    assert len((folder / "seen").read_text().splitlines()) == 2


def test_a_sweep_whose_folder_is_deleted_stops_and_can_start_again(folder):
    command = ["sh", "-c", "[ -e once ] || rm -r runs; touch once"]
    options = ["--repeats", "3", "--max-parallel", "1"]
    assert "runs: No such file" in run(*options, command=command).stderr
    assert run(*options, command=command).stdout.endswith("3 trials: 3 succeeded\n")


def test_a_retry_has_neither_the_failed_attempts_result_nor_its_cause(folder):
    script = "[ -e again ] || sleep 100"
    run("--time", "0.1s", command=["sh", "-c", script])
    (folder / "runs/trials/trial/result.json").write_text("{}")
    SweepFolder("runs").reopen("trial")
    assert gpuclaim("results", "runs").stdout.endswith("1 trial: 1 pending\n")
    (folder / "again").touch()
    run(command=["sh", "-c", script])
    assert [(t["status"], t["result"]) for t in results()] == [("succeeded", None)]
    assert (folder / "runs/trials/trial/result.failed.json").exists()


def test_each_failed_attempts_result_is_kept(folder):
    script = 'echo >>seen; wc -l <seen >"$GPUCLAIM_TRIAL/result.json"; false'
    for _ in range(3):
        run("--retry-failed", command=["sh", "-c", script])
    kept = {path.name: path.read_text() for path in folder.glob("runs/trials/trial/result*")}
    assert kept == {
        "result.failed.json": "1\n",
        "result.failed.2.json": "2\n",
        "result.json": "3\n",
    }


def test_an_added_trial_whose_name_is_taken_gets_a_suffix():
    assert "has no sweep; to begin one" in run("-p", "a=1,2", "--extend").stderr
    run("-p", "a=1,2")
    assert "a: 01 repeats 1; if the program tells" in run("-p", "a=01,7", "--extend").stderr
    run("-p", "a=[01],7", "--extend")
    assert [trial["name"] for trial in results()] == ["a01", "a02", "a01+2", "a07+2"]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        (["--per-gpu", "0"], "--per-gpu: 0 is not a whole number"),
        (["--min-memory", "20"], "--min-memory: '20' is not a size with a unit"),
        (["--time", "30"], "--time: '30' needs a unit"),
        (["--time", "1 30m"], "--time: '1 30m' is not a duration"),
        (["--time", "1m30m"], "--time: '1m30m' is not a duration"),
        (["--queue", "q", "--pe", "p"], "--pe, --queue: not available with scheduler local"),
        (["--scheduler", "slurm", "--memory", "4"], "--memory: '4' is not a size"),
        (["--seed", "1"], "--seed: it is for drawing samples"),
        (["--samples", "2"], "--samples: the grid has only 1 combination"),
        (["-p", "h=[1,2"], "a list that is not closed"),
        (["-p", "h=x=[1,2]"], "a list that is not closed"),
        (["--out", "/dev/null/runs"], "Not a directory"),
    ],
)
@pytest.mark.parametrize("dry", [[], ["--dry-run"]], ids=["run", "dry"])
def test_a_dry_run_refuses_what_a_run_refuses(folder, options, complaint, dry):
    done = run(*options, *dry)
    assert done.returncode == 1
    assert complaint in done.stderr
    assert not list(folder.iterdir())


def test_a_dry_run_checks_the_program_and_the_folder():
    assert "there is no program 'nothing'" in run("--dry-run", command=["nothing"]).stderr
    run("-p", "a=1")
    assert "holds a sweep with other parameters" in run("--dry-run", "-p", "a=2").stderr


def test_a_files_keys_are_named_as_they_are_written_there(folder):
    (folder / "s.toml").write_text("per_gpu = 0")
    assert "Error: per_gpu: 0 is not a whole" in run("--file", "s.toml").stderr
