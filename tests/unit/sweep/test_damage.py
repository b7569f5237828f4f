"""Whatever a trial does in its folder, and whichever file is damaged, one run is lost at most."""

import json
import os
import shutil

import pytest

from gpuclaim import sweep
from gpuclaim.sweep.folder import SweepFolder
from tests.unit.sweep.rig import REPORT, gpuclaim, results, run, seen, statuses

COMMAND = [*REPORT, '{"loss": {a}}']
DAMAGE = {
    "empty": lambda path: path.write_text(""),
    "cut": lambda path: path.write_text(path.read_text()[:40]),
    "zeros": lambda path: path.write_bytes(bytes(300)),
    "other": lambda path: path.write_text('{"version": 1, "status": "failed", "exit_status": "x"}'),
    "gone": lambda path: path.unlink(),
}


def three_trials():
    return run("-p", "a=1,2,3", command=COMMAND)


def losses():
    return [trial["result"]["loss"] for trial in results()]


@pytest.mark.parametrize(
    "deed",
    [
        "rm -r $0; mkdir $0",
        "rm -r $0",
        "rm $0/*",
        "mv $0 $0.old",
        "rm -r $0; touch $0",
        "rm $0/trial.json; mkdir $0/trial.json",
        "rm $0/trial.json; mkfifo $0/trial.json",
        "rm $0/output.log; echo mine >$0/output.log",
    ],
)
def test_a_trial_may_do_anything_in_its_folder(deed):
    command = ["sh", "-c", f"echo >>seen; echo before; {deed}; echo after", "{trial_dir}"]
    for _ in range(2):
        assert run(command=command).stdout.endswith("1 trial: 1 succeeded\n")
    (trial,) = results()
    assert (trial["status"], len(seen())) == ("succeeded", 1)
    with open(trial["log"]) as log:
        assert log.read() == "before\nafter\n"


def test_a_trials_own_files_are_left_to_it(folder):
    own = """echo '{"trial_id": 0}' >trial.json; rm output.log; echo mine >output.log"""
    run(command=["sh", "-c", f'cd "$GPUCLAIM_TRIAL"; {own}'])
    assert statuses() == ["succeeded"]
    assert (folder / "runs/trials/trial/trial.json").read_text() == '{"trial_id": 0}\n'
    assert (folder / "runs/trials/trial/output.log").read_text() == "mine\n"


def test_a_finished_trials_folder_has_all_that_it_needs_to_be_copied_alone(folder):
    run(command=["sh", "-c", 'echo hello; cp -L "$GPUCLAIM_TRIAL/output.log" meanwhile'])
    shutil.copytree(folder / "runs/trials/trial", folder / "copy", symlinks=True)
    shutil.rmtree(folder / "runs")
    assert (
        (folder / "copy/output.log").read_text() == (folder / "meanwhile").read_text() == "hello\n"
    )
    assert json.loads((folder / "copy/trial.json").read_text())["status"] == "succeeded"


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("file", ["sweep.json", "sweep.copy.json", "records/a02.json"])
def test_one_damaged_file_costs_nothing(folder, file, damage):
    three_trials()
    DAMAGE[damage](folder / "runs" / file)
    assert (statuses(), losses()) == (["succeeded"] * 3, [1, 2, 3])
    assert gpuclaim("sweep", "--out", "runs").stdout.endswith("3 trials: 3 succeeded\n")
    assert len(seen()) == 3
    assert (folder / "runs/sweep.json").read_text() == (folder / "runs/sweep.copy.json").read_text()


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_trial_that_has_lost_both_records_is_pending_and_runs_again(folder, damage):
    three_trials()
    for file in ("records/a02.json", "trials/a02/trial.json"):
        DAMAGE[damage](folder / "runs" / file)
    assert statuses() == ["succeeded", "pending", "succeeded"]
    assert three_trials().stdout.endswith("3 trials: 3 succeeded\n")
    assert (statuses(), len(seen())) == (["succeeded"] * 3, 4)


@pytest.mark.parametrize("damage", ["cut", "gone"])
def test_without_any_definition_the_results_show_and_the_command_makes_it_again(folder, damage):
    three_trials()
    for file in ("sweep.json", "sweep.copy.json"):
        DAMAGE[damage](folder / "runs" / file)
    shown = gpuclaim("results", "runs", "--sort", "-loss")
    assert (shown.returncode, shown.stdout.splitlines()[1][:3]) == (1, "a03")
    assert "whole command makes it again" in shown.stderr
    assert "whole command makes it again" in gpuclaim("sweep", "--out", "runs").stderr
    assert "not this command's" in run("-p", "a=1,2,3", command=["true"]).stderr
    assert three_trials().returncode == 0
    assert (gpuclaim("results", "runs").returncode, losses(), len(seen())) == (0, [1, 2, 3], 3)


def test_a_sweep_json_of_the_users_own_is_not_overwritten(folder):
    (folder / "sweep.json").write_text('{"method": "grid"}')
    assert "is damaged, or no sweep's" in run(out=".").stderr
    assert (folder / "sweep.json").read_text() == '{"method": "grid"}'


def test_a_result_is_on_the_disk_before_its_trial_counts_as_finished(folder, monkeypatch):
    sweep.run([*REPORT, "{}"], {}, out="runs", gpus_per_trial=0)
    synced, stored = [], SweepFolder("runs")
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.fstat(fd).st_ino))
    stored.update("trial", stored.record("trial"))
    names = ("trials/trial/result.json", "trials/trial/output.log", "records/trial.json")
    assert synced == [(folder / "runs" / name).stat().st_ino for name in names]


def test_a_trial_that_says_that_a_disk_was_full_runs_again_at_the_next_resume(folder):
    command = ["sh", "-c", "[ -e room ] || cp /etc/passwd /dev/full"]
    done = run(command=command, env={**os.environ, "LC_ALL": "C"})
    assert done.returncode == 1
    for text in (done.stdout, gpuclaim("results", "runs").stdout):
        assert "trial: a disk was full\n" in text
        assert text.endswith("1 trial: 1 interrupted\n")
    (folder / "room").touch()
    assert run(command=command).returncode == 0
    assert "cause" not in results()[0]


def test_a_trial_that_always_says_so_has_failed_the_second_time():
    command = ["sh", "-c", "echo /dev/shm: No space left on device; false"]
    for status in ("interrupted", "failed"):
        assert not sweep.run(command, {}, out="runs", gpus_per_trial=0).ok
        assert statuses() == [status]


def test_an_earlier_runs_output_does_not_excuse_a_failure(folder):
    run(command=["false"])
    (folder / "runs/trials/trial/output.log").write_text("No space left on device\n")
    run("--retry-failed", command=["false"])
    assert statuses() == ["failed"]


def test_a_success_stays_one_while_its_result_is_there(folder):
    three_trials()
    (folder / "runs/trials/a02/trial.json").unlink()
    three_trials()
    assert (statuses(), len(seen())) == (["succeeded"] * 3, 3)


def test_a_definition_that_is_made_again_is_extended_again_even_after_a_move(folder):
    command = [*COMMAND, "{trial_dir}"]
    run("-p", "a=1,2", command=command, out="first")
    run("-p", "a=3", "--extend", command=command, out="first")
    for file in (folder / "first").rename("runs").glob("sweep*.json"):
        file.unlink()
    run("-p", "a=1,2", command=command)
    assert "lacks 1 trial of the folder's, such as a03" in gpuclaim("results", "runs").stderr
    run("-p", "a=3", "--extend", command=command)
    assert (losses(), len(seen())) == ([1, 2, 3], 3)
