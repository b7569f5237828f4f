import os
import re
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import gpuclaim
from gpuclaim.base import quoting

OPTIONS = {"gpus": 2, "cpus": 4, "time": "90m", "memory": "8G", "queue": "gpu.q", "array": 10}
OPTIONS.update(max_parallel=3, setup=["source env/bin/activate"], consumable="slot")


def test_a_whole_grid_engine_script(monkeypatch):
    monkeypatch.setenv("PATH", "")
    script = gpuclaim.render(
        ["python", "train.py", "a b"], scheduler="sge", directives=["-P ml"], **OPTIONS
    )
    directives, _, rest = script.partition("\n\n")
    assert directives == (
        "#!/bin/bash\n#$ -S /bin/bash\n#$ -N train\n#$ -cwd\n#$ -j y\n"
        "#$ -o train-$JOB_ID.$TASK_ID.log\n#$ -q gpu.q\n#$ -pe smp 4\n#$ -l gpu=0.5\n"
        "#$ -l h_rt=1:30:00\n#$ -l mem_free=8192M\n#$ -t 1-10\n#$ -tc 3\n#$ -P ml"
    )
    assert "\nexec python train.py 'a b'\n" in rest


@settings(max_examples=40)
@given(
    st.lists(
        st.binary().map(lambda raw: raw.replace(b"\0", b""))
        | st.text("a'\\$é\n#~ ").map(str.encode),
        min_size=1,
    )
)
def test_any_bytes_reach_the_program_unchanged(arguments):
    line = quoting.words(["printf", r"%s\0", *map(os.fsdecode, arguments)])
    assert not re.search(r"(?m)^\s*#", line)
    assert subprocess.check_output(["bash", "-c", line]).split(b"\0")[:-1] == arguments


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"name": "x\n#$ -l gpu=9"}, "name: "),
        ({"queue": "a -l gpu=9"}, "queue: "),
        ({"log": "a\nb"}, "log: "),
        ({"log": "$HOME/x"}, "log: Grid Engine gives"),
        ({"log": 'a"b'}, "no directive can hold"),
        ({"log": "x", "array": 2}, "log: it must hold {task}"),
        ({"setup": ["a\n#SBATCH -N9"]}, "would be read as a directive"),
        ({"directives": ["-P a\nrm x"]}, "directives: "),
        ({"time": "30"}, "time: '30' needs a unit"),
        ({"array": "0-3"}, "array: "),
        ({"max_parallel": 2}, "only an array"),
        ({"cpus": 2}, "consumable: say whether"),
        ({"nodes": 0}, "nodes: 0 is not a whole number"),
        ({"nodes": 2}, "parallel_environment: name one"),
        ({"nodes": 2, "parallel_environment": "p", "consumable": "job"}, "counted per job"),
        ({"launcher": "torchrum"}, "did you mean 'torchrun'"),
        ({"launcher": "../sge"}, "is not a launcher's name"),
        ({"launcher": "mpi", "workload": "kmeans"}, "launcher: a workload"),
        ({"gpu": 2}, "did you mean 'gpus'"),
        ({"workload": "a b"}, "a b"),
    ],
)
def test_what_cannot_be_passed_on_is_refused_by_name(monkeypatch, options, complaint):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(gpuclaim.RequestError, match=re.escape(complaint)):
        gpuclaim.render(["true"], scheduler="sge", **options)


def test_a_job_on_several_nodes_can_be_rendered_away_from_the_cell(monkeypatch):
    monkeypatch.setenv("PATH", "")
    options = {"parallel_environment": "eight", "consumable": "slot", "cpus": 8}
    script = gpuclaim.render(["a.py"], scheduler="sge", nodes=3, gpus=4, launcher="mpi", **options)
    assert "#$ -pe eight 24\n#$ -l gpu=0.5\n" in script
    assert "mpirun -n 12 --map-by ppr:4:node" in script


def test_without_a_scheduler_there_is_one_node():
    with pytest.raises(gpuclaim.RequestError, match="nodes: without a scheduler"):
        gpuclaim.render(["true"], scheduler="local", nodes=2)


def render_with(tmp_path, text, name="slurm.sh.j2", **options):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_bytes(text.encode())
    return gpuclaim.render(["true"], scheduler="slurm", templates=tmp_path, **options)


def test_a_launcher_of_ones_own(tmp_path):
    text = "\ufeffon_node() { mine {{ job.command | words }}; }\r\n{% include each_node %}"
    script = render_with(tmp_path, text, "launchers/mine.sh.j2", launcher="mine", nodes=2)
    assert "on_node() { mine true; }\n" in script
    assert "\nsrun --nodes=2 " in script


def test_a_template_that_knows_nothing_of_nodes_does_not_run_on_one(tmp_path):
    with pytest.raises(gpuclaim.ConfigError, match="ignores nodes and launchers"):
        render_with(tmp_path, "#!/bin/bash\n{{ job.command | words }}", nodes=2)


@pytest.mark.parametrize("name", ["slurm.sh.j2", "base.sh.j2"])
def test_a_template_of_ones_own_saved_on_windows(tmp_path, name):
    text = f'\ufeff{{% extends "site/{name}" %}}\r\n'
    text += "{% block setup %}\r\nmodule load cuda\r\n{% endblock %}\r\n"
    script = render_with(tmp_path, text, name)
    assert script.startswith("#!/bin/bash\n#SBATCH --job-name=true\n")
    assert "\nmodule load cuda\n" in script


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("a\n{{ acount }}", "line 2: 'acount' is undefined"),
        (
            '{% extends "gpuclaim/slurm.sh.j2" %}\n{% block run %}\n{{ job.x }}{% endblock %}',
            "line 3: ",
        ),
        ("", "line 1: a script must start with #!"),
        ("\n\n{% if %}", "line 3: Expected an expression"),
        ('{% extends "slurm.sh.j2" %}', "line 1: it extends itself"),
        ('{% include "missing" %}', "line 1: there is no template missing"),
    ],
)
def test_a_mistake_in_a_template_has_its_file_and_line(tmp_path, text, complaint):
    with pytest.raises(
        gpuclaim.ConfigError, match=re.escape(f"{tmp_path}/slurm.sh.j2, {complaint}")
    ):
        render_with(tmp_path, text)


@pytest.mark.parametrize(
    ("scheduler", "wishes", "expected"),
    [
        (
            "sge",
            {"model": "H100|a100", "min_memory": "30G"},
            "#$ -l gpu=1\n#$ -l gpu_model=h100|a100\n#$ -l gpu_mem=30720M\n",
        ),
        ("sge", {"slice": "1g.10gb+me"}, "#$ -l gpu=0\n#$ -l gpu_1g.10gb_me=1\n"),
        ("sge", {"model": "1g.10gb"}, "#$ -l gpu=0\n#$ -l gpu_1g.10gb=1\n"),
        ("sge", {"share": True}, "#$ -l gpu=0\n#$ -l gpu_share=1\n"),
        ("slurm", {"model": "a100", "gpus": 2}, "append\n#SBATCH --gres=gpu:a100:2\n\n"),
        ("slurm", {"share": True}, "append\n#SBATCH --gres=shard:1\n\n"),
        ("local", {"model": "h100|a100", "share": True}, "--model 'h100|a100' --share --wait"),
    ],
)
def test_a_kind_of_gpu_away_from_any_cluster(monkeypatch, scheduler, wishes, expected):
    monkeypatch.setenv("PATH", "")
    assert expected in gpuclaim.render(["true"], scheduler=scheduler, **wishes)


@pytest.mark.parametrize(
    ("wishes", "reason"),
    [
        ({"model": "a100\n#$ -l gpu=8"}, "model: .* is not a model"),
        ({"slice": "1g.10gb", "gpus": 2}, "only one slice"),
        ({"slice": "1g.10gb", "share": True}, "a slice cannot be shared"),
        ({"model": "a100", "gpus": 0}, "needs at least one"),
        ({"share": "no"}, "share: 'no' is not true or false"),
        ({"min_memory": "30G"}, "sinfo cannot list them"),
    ],
)
def test_a_kind_that_cannot_be_asked_for(monkeypatch, wishes, reason):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(gpuclaim.RequestError, match=reason):
        gpuclaim.render(["true"], scheduler="slurm", **wishes)


def test_a_template_that_ignores_the_kind_is_an_error(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")
    (tmp_path / "sge.sh.j2").write_text("#!/bin/sh\n#$ -l gpu={{ job.gpus }}\n")
    with pytest.raises(gpuclaim.ConfigError, match="ignores -l gpu_share=1"):
        gpuclaim.render(["true"], scheduler="sge", share=True, templates=tmp_path)


def test_a_base_template_that_would_lose_the_environment_is_an_error(tmp_path):
    (tmp_path / "base.sh.j2").write_text("#!/bin/bash\n{% block directives %}{% endblock %}")
    with pytest.raises(gpuclaim.ConfigError, match="ignores the block `variables`"):
        gpuclaim.render(["true"], scheduler="sge", templates=tmp_path)
