"""Options, directives, templates and defaults, set beside each other away from any cluster."""

import re

import pytest

import gpuclaim
from gpuclaim.jobs import setup_lines


@pytest.fixture(autouse=True)
def _no_cluster(monkeypatch):
    monkeypatch.setenv("PATH", "")


def render(scheduler, *directives, **options):
    return gpuclaim.render(["true"], scheduler=scheduler, directives=directives, **options)


@pytest.mark.parametrize(
    ("scheduler", "option", "directive"),
    [
        ("slurm", {"gpus": 2}, "--gres=gpu:1"),
        ("slurm", {"gpus": 2}, "--gres=scratch:9,gpu"),
        ("slurm", {"gpus": 2}, "-G1"),
        ("slurm", {"gpus": 1}, "--ntasks=4 --gpus-per-task=1"),
        ("slurm", {"gpus": 0}, "--gpus-per-node 1"),
        ("slurm", {"launcher": "torchrun"}, "--gpus-per-node=4"),
        ("slurm", {"model": "a100"}, "--gres=gpu:v100:1"),
        ("slurm", {"model": "a100"}, "--gres=gpu:1"),
        ("slurm", {"time": "8h"}, "-t 8"),
        ("slurm", {"time": "8h"}, "--account=a --time=UNLIMITED"),
        ("slurm", {"queue": "long"}, "--part=short"),
        ("slurm", {"memory": "2G"}, "--mem-per-cpu=2G"),
        ("slurm", {"cpus": 2}, "-c4"),
        ("slurm", {"nodes": 2}, "-N 1-2"),
        ("slurm", {"nodes": 1}, "-N2"),
        ("slurm", {"array": 2}, "--array=1-9"),
        ("slurm", {"log": "mine"}, "-o other"),
        ("slurm", {"requeue": 1, "time": "1h"}, "--no-requeue"),
        ("sge", {"gpus": 2}, "-l arch=x,gpu=1"),
        ("sge", {"gpus": 0}, "-l gpu=1"),
        ("sge", {"gpus": 2}, "-clear"),
        ("sge", {"model": "a100"}, "-l gpu_model=v100"),
        ("sge", {"time": "8h"}, "-l h_rt=8"),
        ("sge", {"queue": "long"}, "-q short"),
        ("sge", {"memory": "2G"}, "-l mf=1G"),
        ("sge", {"cpus": 2, "consumable": "job"}, "-pe smp 8"),
    ],
)
def test_a_directive_that_would_replace_an_option_is_refused(scheduler, option, directive):
    with pytest.raises(gpuclaim.RequestError, match=f"^{next(iter(option))}: a directive has `-"):
        render(scheduler, directive, **option)


@pytest.mark.parametrize(
    ("scheduler", "option", "directive"),
    [
        ("slurm", {"gpus": 2}, "--gres=gpu:a100:2"),
        ("slurm", {"time": "90m"}, "--time=0-1:30 --time-min=30"),
        ("slurm", {"memory": "2G"}, "--mem=2048 --mem-bind=local"),
        ("sge", {"time": "90m"}, "-l h_rt=5400"),
        ("sge", {"queue": "long"}, "-soft -q long@node1"),
        ("sge", {"memory": "2G"}, "-l h_vmem=90G"),
    ],
)
def test_a_directive_that_agrees_is_kept(scheduler, option, directive):
    assert f" {directive}\n" in render(scheduler, directive, **option)


def test_nothing_is_written_that_was_not_asked_for():
    assert re.findall(r"(?m)^#SBATCH (--[\w-]+)", render("slurm")) == [
        *("--job-name", "--output", "--open-mode", "--gres")
    ]
    assert "--gres" not in render("slurm", "--gpus-per-node=2")


def test_the_limit_may_come_from_a_directive_or_a_default(monkeypatch, tmp_path):
    with pytest.raises(gpuclaim.RequestError, match="grace: it is for a job that has a time"):
        render("slurm", grace="1m")
    assert " --requeue=1" in render("slurm", requeue=1)
    monkeypatch.setenv("SBATCH_TIMELIMIT", "30")
    assert " --time=1800 " in render("slurm", requeue=1)
    assert " --time=600 " in render("slurm", "-t10", requeue=1)
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".sge_request").write_text("-l h_rt=::90 # Short jobs first\n")
    assert " --time=90 " in render("sge", requeue=1)
    with pytest.raises(gpuclaim.RequestError, match="grace: it comes out of the time limit"):
        render("sge", grace="2m")


def with_directives(folder, text, **options):
    start = '{% extends "gpuclaim/slurm.sh.j2" %}\n{% block directives %}\n'
    (folder / "slurm.sh.j2").write_text(start + text + "\n{% endblock %}")
    return render("slurm", templates=folder, **options)


def test_a_template_may_have_defaults_and_words_of_its_own(tmp_path):
    assert "=8:00:00\n" in with_directives(tmp_path, "#SBATCH -t 30\n{{ super() }}", time="8h")
    assert "-t 30\n" in with_directives(tmp_path, "{{ super() }}#SBATCH -t 30")
    own = "#SBATCH --mem-per-cpu={{ job.memory // job.cpus }} --gpus={{ job.gpus }}"
    assert "=2048 --gpus=2\n" in with_directives(tmp_path, own, memory="2G", gpus=2)


def test_a_template_that_replaces_or_drops_an_option_is_refused(tmp_path):
    with pytest.raises(gpuclaim.RequestError, match="time: the template has `--time=30`"):
        with_directives(tmp_path, "{{ super() }}#SBATCH -t 30", time="8h")
    for option in ({"time": "8h"}, {"queue": "long"}, {"gpus": 2}, {"memory": "1G"}):
        with pytest.raises(gpuclaim.ConfigError, match=f"no directive for `{next(iter(option))}`"):
            with_directives(tmp_path, "#SBATCH -t 30 --gres=gpu:1", **option)


@pytest.mark.parametrize("option", [{"queue": "long"}, {"directives": ["-P ml"]}])
def test_a_local_job_refuses_what_only_a_scheduler_can_give(option):
    with pytest.raises(gpuclaim.RequestError, match="it is for a scheduler"):
        gpuclaim.render(["true"], scheduler="local", **option)


@pytest.mark.parametrize(
    ("text", "clock"),
    [
        ("2-12:00:00", "60:00:00"),
        ("2-12", "60:00:00"),
        ("1-0:30", "24:30:00"),
        ("2:12:00:00", "60:00:00"),
        ("0:90:0", "1:30:00"),
        ("::90", "0:01:30"),
    ],
)
def test_times_as_the_schedulers_spell_them(text, clock):
    assert f"h_rt={clock}\n" in render("sge", time=text)


def test_a_time_that_the_schedulers_read_differently_is_refused():
    with pytest.raises(gpuclaim.RequestError, match="write '12:30:00' or '0:12:30'"):
        render("slurm", time="12:30")


@pytest.mark.parametrize(
    ("lines", "commands"),
    [
        (["a && b; c", "", "d |", "e"], ["a && b", "c", "d |\ne"]),
        (["echo 'a;b' \\; # c; d"], ["echo 'a;b' \\; # c; d"]),
        (["if a; then", "b", "fi; c"], ["if a; then\nb\nfi", "c"]),
        (["cat <<E; a\n;\nE", "b \\", "c"], ["cat <<E; a\n;\nE", "b \\\nc"]),
        (["case a in b) c;; esac;"], ["case a in b) c;; esac"]),
    ],
)
def test_a_setup_is_divided_where_bash_would(lines, commands):
    assert list(setup_lines.commands(lines)) == commands


def test_a_setup_that_bash_cannot_read_is_refused_and_never_run(tmp_path):
    with pytest.raises(gpuclaim.RequestError, match="setup: bash cannot read 'echo \"a'"):
        render("slurm", setup=[f">{tmp_path}/ran", 'echo "a'])
    assert not (tmp_path / "ran").exists()
