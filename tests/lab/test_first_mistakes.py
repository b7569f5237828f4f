"""What a newcomer gets wrong is refused or explained at once."""

import json
import re
from pathlib import Path

import pytest

from tests.lab.rig import machine, sites
from tests.lab.rig.machine import ALICE, WORK, run
from tests.lab.rig.runs import Workload


def gpuclaim(*arguments):
    return run("gpuclaim", *arguments, user=ALICE, check=False)


@pytest.mark.parametrize("command", [["submit", "--scheduler=local"], ["run"]], ids="{0[0]}".format)
def test_a_command_that_cannot_start_is_refused_with_the_way_to_write_it(driver, command):
    (WORK / "train.py").touch()
    remedies = {"train.py": "`python train.py`", "python train.py": "quotes", "SEED=1": "`env`"}
    for program, remedy in remedies.items():
        done = gpuclaim(*command, "--", program)
        assert (done.stdout, bool(done.returncode)) == ("", True)
        assert remedy in done.stderr


def test_run_names_forever_when_its_wait_has_no_value(driver):
    assert "nor 'forever'" in gpuclaim("run", "--wait", "python", "train.py").stderr


def test_a_job_scripts_own_request_is_not_dropped_in_silence(batch):
    script = machine.script("#$ -l gpu=2\n#SBATCH --gres=gpu:2\necho has $CUDA_VISIBLE_DEVICES")
    submit = ["submit", "--scheduler", batch.name, "--wait"]
    for command in ([script], ["sh", script]):
        assert "would be ignored; give it as --gpus" in gpuclaim(*submit, *command).stderr
    assert "has 0,1\n" in gpuclaim(*submit, "--gpus=2", script).stdout


def test_a_mixed_host_is_named_as_the_reason_for_a_refusal(cell):
    assert "--queue-per-model" in gpuclaim("submit", "--min-memory=30G", "true").stderr


def test_logs_says_that_a_job_was_cut_short(driver):
    work = Workload("hold")
    job = gpuclaim("submit", "--scheduler=local", "--", *work.command).stdout.strip()
    work.started()
    assert gpuclaim("logs", job).stderr == ""
    gpuclaim("cancel", job)
    assert gpuclaim("logs", job).stderr == f"gpuclaim: job {job} was cancelled\n"


def test_a_finished_sweep_says_how_to_run_its_failures_again(driver):
    sweep = ["sweep", "--out=runs", "--gpus-per-trial=0"]
    assert "--retry-failed" not in gpuclaim(*sweep, "-p", "a_b=1", "false").stderr
    assert "--retry-failed" in gpuclaim(*sweep, "-p", "a_b=1", "false").stderr
    assert "--extend" not in gpuclaim(*sweep, "-p", "a-b=1", "false").stderr


def test_an_arrays_command_does_not_pass_for_having_the_logs_placeholder(driver):
    submit = ["submit", "--scheduler=local", "--array=1", "--wait", "--"]
    assert "$GPUCLAIM_TASK" in gpuclaim(*submit, "echo", "--seed={task}").stderr
    assert "{task}\n" in gpuclaim(*submit, "sh", "-c", "echo '{task}'").stdout


def test_the_log_of_a_sweeps_job_leads_to_the_trials_output(batch):
    sweep = ["sweep", "--out=runs", "--scheduler", batch.name, "--wait", "--json", "-p", "n=7,8"]
    (job,) = json.loads(gpuclaim(*sweep, "echo").stdout)["jobs"]
    paths = re.findall(r"goes to (.*)", gpuclaim("logs", job).stdout)
    assert [machine.text_of(Path(path)) for path in paths] == ["--n 7\n", "--n 8\n"]


def test_a_typo_in_the_configuration_hides_no_job(cell):
    job = cell.submit("-h")
    machine.configure(idle_limt="2h")
    assert job.id in gpuclaim("jobs").stdout


def test_the_doctor_checks_who_can_read_the_settings_and_whom_they_exempt(cell):
    machine.configure(idle_limit="2h", idle_exempt_users=["bobb"])
    machine.CONFIG.chmod(0o600)
    said = "\n".join(sites.findings())
    assert f"fault: users cannot read {machine.CONFIG}" in said
    assert "ok: idle jobs are ended after 2h00m, except for bobb" in said
    assert "warning: there is no user bobb" in said


def test_the_doctor_names_an_exempt_queue_or_project_that_does_not_exist(batch):
    real = {"sge": "all.q", "slurm": "main"}[batch.name]
    machine.configure(
        idle_limit="2h", idle_exempt_queues=[real, "debgu"], idle_exempt_projects=["vison"]
    )
    said = gpuclaim("doctor", "--json", "--scheduler", batch.name).stdout
    # Without slurmdbd, a job may name any account.
    expected = ["queue debgu", *["project vison"] * (batch.name == "sge")]
    assert re.findall(r"there is no (\w+ \S+) here", said) == expected
