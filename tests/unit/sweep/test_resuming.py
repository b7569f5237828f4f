"""Coming back to a sweep: from another folder, with no command, or after the code has changed."""

import json
import os
import shutil
import subprocess
from importlib.metadata import version

import pytest

from gpuclaim import sweep
from tests.unit.sweep.rig import REPORT, gpuclaim, results, run, seen, snapshot, statuses

BOTH = ["--a 1", "--a 2"]


def project(path):
    path.mkdir()
    (path / "train").write_text('#!/bin/sh\necho "$@" >>seen\n[ "$PWD" -ef . ]\n')
    (path / "train").chmod(0o755)
    return path


def train(*options, cwd, out="runs"):
    return run("-p", "a=1,2", *options, command=["./train"], out=out, cwd=cwd)


@pytest.fixture
def half_done(folder):
    """A project whose sweep, in its folder `runs`, has still to run its second trial."""
    assert train(cwd=project(folder / "project")).returncode == 0
    shutil.rmtree(folder / "project/runs/trials/a02")
    (folder / "project/seen").write_text("--a 1\n")
    return folder / "project"


def test_out_alone_resumes_from_any_folder(half_done):
    listed = gpuclaim("sweep", "--out", half_done / "runs", "--dry-run", cwd="/")
    assert listed.stdout == "a01  ./train --a 1\na02  ./train --a 2\n"
    done = gpuclaim("sweep", "--out", half_done / "runs", cwd="/")
    assert (done.returncode, seen(half_done)) == (0, BOTH)
    assert done.stderr == f"gpuclaim: the sweep's trials run in {half_done}\n"


def test_python_resumes_and_stays_in_its_own_folder(half_done, folder):
    assert sweep.resume("project/runs").counts == {"succeeded": 2}
    assert (seen(half_done), os.getcwd()) == (BOTH, str(folder))


def test_the_whole_command_runs_the_first_folders_program_too(half_done, folder):
    other = project(folder / "other")
    assert train(cwd=other, out=half_done / "runs").returncode == 0
    assert (seen(half_done), seen(other)) == (BOTH, [])


def test_a_project_that_has_moved_goes_on_where_it_is(half_done, folder):
    moved = half_done.rename(folder / "moved")
    assert (
        "that folder has gone; say with --workdir" in gpuclaim("sweep", "--out=moved/runs").stderr
    )
    assert (train(cwd=moved).returncode, seen(moved)) == (0, BOTH)


def test_a_copy_of_a_project_has_to_say_whose_program_runs(half_done, folder):
    copy = shutil.copytree(half_done, folder / "copy")
    assert "has moved, or been copied" in train(cwd=copy).stderr
    assert train("--workdir", ".", cwd=copy).returncode == 0
    shutil.rmtree(copy / "runs/trials/a02")
    assert gpuclaim("sweep", "--out", copy / "runs").returncode == 0
    assert (seen(copy), seen(half_done)) == ([*BOTH, "--a 2"], ["--a 1"])


def test_options_are_remembered_but_not_a_retry(folder):
    command = ["sh", "-c", "echo >>seen; [ -e quick ] || sleep 100"]
    run("--time", "0.1s", command=command)
    assert "time limit of 0s" in gpuclaim("sweep", "--out=runs", "--retry-failed").stdout
    gpuclaim("sweep", "--out=runs")
    assert len(seen()) == 2
    (folder / "quick").touch()
    assert gpuclaim("sweep", "--out=runs", "--retry-failed", "--time=1h").returncode == 0
    assert json.loads((folder / "runs/options.json").read_text())["options"]["time"] == "1h"


def test_out_and_one_parameter_extend_a_sweep():
    run("-p", "a=1,2", "-p", "b=x")
    assert gpuclaim("sweep", "--out=runs", "-p", "b=y", "--extend").returncode == 0
    assert seen() == [f"--a {a} --b {b}" for a in "12" for b in "xy"]
    assert gpuclaim("sweep", "--out=runs", "-p", "a=3", "--extend").returncode == 0
    assert seen() == [f"--a {a} --b {b}" for a in "123" for b in "xy"]


def test_out_alone_does_not_run_another_environments_program(folder):
    first, second = ({"PATH": f"{project(folder / name)}:/usr/bin:/bin"} for name in "ab")
    run(command=["train"], env=first)
    shutil.rmtree(folder / "runs/trials/trial")
    refused = gpuclaim("sweep", "--out=runs", env=second).stderr
    assert f"its train was {folder}/a/train, and here it is {folder}/b/train" in refused
    assert gpuclaim("sweep", "--out=runs", env=first).returncode == 0


def test_out_alone_needs_a_sweep(folder):
    assert "give a program to run, since" in gpuclaim("sweep", "--out=runs").stderr
    assert not list(folder.iterdir())


def test_a_finished_sweep_is_only_looked_at(folder):
    run("-p", "a=1")
    before = snapshot(folder)
    assert run("-p", "a=1", "--time=1h").returncode == 0
    assert snapshot(folder) == before


def git(*words):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    return subprocess.check_output(["git", *identity, *words], text=True).strip()


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_each_trial_has_its_commit_and_results_says_when_they_differ(folder):
    (code := folder / "train.py").write_text("first")
    git("init", "-q"), git("add", "."), git("commit", "-qm", "first")
    first = git("rev-parse", "HEAD")
    os.utime(code, (0, 0))  # Neither this nor an untracked file is a change.
    run("-p", "a=1,2", command=[*REPORT, '{"loss": {a}}'])
    shown = gpuclaim("results", "runs", "--json")
    about = json.loads(shown.stdout)["sweep"]
    assert about["git"] == {"commit": first, "changed": False, "changes": None}
    assert (about["workdir"], about["gpuclaim"]) == (str(folder), version("gpuclaim"))
    assert (about["command"][:2], shown.stderr) == (["sh", "-c"], "")

    for value, text in [("3", "second"), ("4", "third")]:
        code.write_text(text)
        gpuclaim("sweep", "--out=runs", "-p", f"a={value}", "--extend")
    git("commit", "-qam", "third")
    gpuclaim("sweep", "--out=runs", "-p", "a=5", "--extend")
    states = [(trial["git"]["commit"], trial["git"]["changed"]) for trial in results()]
    assert states == [
        *[(first, False)] * 2,
        *[(first, True)] * 2,
        (git("rev-parse", "HEAD"), False),
    ]
    shown = gpuclaim("results", "runs")
    assert f"have run different code: 2 at {first[:7]}, 1 at {first[:7]}+changes." in shown.stderr
    assert shown.stderr.count(" at ") == 4
    assert f" {first[:7]} " in shown.stdout


def test_a_sweep_needs_no_git(folder):
    run(command=["/bin/true"], env={"PATH": str(folder)})
    assert (statuses(), results()[0]["git"]) == (["succeeded"], None)
