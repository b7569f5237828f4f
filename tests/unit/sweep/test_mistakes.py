"""What is refused before a trial runs, and that each refusal's way to mean it works."""

import json
import shlex

import pytest

from gpuclaim import ConfigError, RequestError, sweep
from tests.unit.sweep.rig import REPORT, gpuclaim, run, seen


def planned(line):
    """Returns the commands of a dry run, or its error."""
    done = gpuclaim("sweep", "--dry-run", "--json", "--gpus-per-trial=0", *shlex.split(line))
    return (
        done.stderr
        if done.returncode
        else [t["command"] for t in json.loads(done.stdout)["trials"]]
    )


def from_file(folder, text, encoding="utf-8"):
    (folder / "s.toml").write_text(text, encoding=encoding)
    given = {"command": ["echo"], **sweep.load("s.toml")}
    return [trial.command[1:] for trial in sweep.plan(given["command"], given["parameters"])]


@pytest.mark.parametrize(
    ("slip", "complaint", "meant", "last_command"),
    [
        ("-p lr=1 echo {lrr}", "did you mean 'lr'", "-p lr=1 echo {{lrr}}", "echo {lrr} --lr 1"),
        ("-p v=1 echo {v:.2f}", "only {v}", "-p v=1 echo {{v:.2f}} {v}", "echo {v:.2f} 1"),
        ("-p v=1 echo {rate:.0e}", "names no", "-p v=1 echo o={v:{v},a:1}", "echo o={v:1,a:1}"),
        ("-p 'a=1 2' echo", "or several", "-p 'a=x 2' echo {a}", "echo 'x 2'"),
        ("echo ~root/a", "the ~ in", "echo ~trainer/logger", "echo ~trainer/logger"),
        ("echo run_$USER", "no shell runs it", "echo 'print $NF'", "echo 'print $NF'"),
        ("echo >log", "no shell runs it", "echo >=2", "echo >=2"),
        ("-p a=[] echo", "a: it has nothing to try", "-p a=[--x],[] echo", "echo"),
        ("-p a=1,,2 echo {a}", "an empty value", "-p a=1,[] echo x{a}", "echo x"),
        ("-p a=1,2,1 echo", "'1' is repeated", "-p a=2,1 --repeats 2 echo", "echo --a 1"),
        ("-p a=1e-3,0.001 echo", "0.001 repeats 1e-3", "-p a=1e-3,[0.001] echo", "echo --a 0.001"),
        ("-p a=0.1,0.10 echo", "0.10 repeats 0.1", "-p a=3.1,3.10 echo", "echo --a 3.10"),
        ("-p a=--x,--y echo", "would be added after --a", "-p a=--x,--y echo {a}", "echo --y"),
        ("-p a=[-1e-3,2] echo", "after --a", "-p a=[-1e-3,2] echo --a {a}", "echo --a -1e-3 2"),
        ("-p a=(1,2) echo", "a piece of a value", r"-p 'a=(1\,2)' echo {a}", "echo (1,2)"),
        ("-p 'a=1, 2' echo", "a piece of a value", r"-p 'a=1\, 2' echo {a}", "echo '1, 2'"),
        ("-p 'a=x\ny' echo", "a piece of a value", "-p a=x,y echo {a}", "echo y"),
        ("-p a=/b,~/c echo", "the ~ in '~/c'", "-p a=./~/c echo {a}", "echo ./~/c"),
        ("echo --to=~/c", "the ~ in '--to=~/c'", "echo ~db x=~", "echo ~db x=~"),
        ("-p a=$HOME/c echo", "has not been expanded", "-p a=[$HOME/c] echo {a}", "echo $HOME/c"),
        ("echo $GPUCLAIM_TRIAL/m", "no shell runs it", "echo ${db.x} ${x}", "echo ${db.x} ${x}"),
        ("echo && ls", "'&&' would be passed on", "-p s=[&&] echo {s}", "echo &&"),
        ("echo 2>&1", "'2>&1' would be passed on", "sh -c 'ls 2>&1 ~/c'", "sh -c 'ls 2>&1 ~/c'"),
    ],
)
def test_a_slip_and_the_way_to_mean_it(slip, complaint, meant, last_command):
    assert complaint in planned(slip)
    assert planned(meant)[-1] == shlex.split(last_command)


@pytest.mark.parametrize(
    ("command", "arrives"),
    [
        ("sh -c train", False),
        ("env A=1 /bin/bash -o pipefail -lc 'train $v'", False),
        ("sh -c train sh {v}", False),
        ("""sh -c 'train "$@"'""", False),  # --v would be $0.
        ("""sh -c 'train "$@"' --rate {v}""", False),
        ("""sh -c 'train "$@"' {v}""", False),
        ("""sh -c 'train "$@"' sh""", True),
        ("sh -c 'train $0' {v}", True),
        ("sh -c 'train ${1}' - {v}", True),
        ("sh -c 'train {v}'", True),
        ("sh -c 'train $GPUCLAIM_TRIAL/trial.json'", True),
        ("sh -c 'train $1' sh", False),  # That is only --v.
        ("sh -c 'train $1' sh x {v}", False),
        ("sh -c 'train $1 $2' sh", True),
        ("python train.py --shell sh -c x", True),
        ("python -c train", True),
    ],
)
def test_parameters_have_to_get_through_a_shells_line(command, arrives):
    if arrives:
        assert len(list(sweep.plan(shlex.split(command), {"v": [1, 2]}))) == 2
    else:
        with pytest.raises(RequestError, match="v would go to the shell"):
            sweep.plan(shlex.split(command), {"v": [1, 2]})


@pytest.mark.parametrize(
    "command", ["bash -e train.sh", "./train.sh", "env A=1 ./train.sh", "nice sh train.sh --x={v}"]
)
def test_parameters_have_to_get_through_a_script(folder, command):
    script = folder / "train.sh"
    script.touch(0o755)
    script.write_text("#!/usr/bin/env bash\n# Takes $1.\necho >>seen\n")
    assert "train.sh does not use all its arguments" in run("-pv=1", command=command.split()).stderr
    assert not (folder / "runs").exists()
    script.write_text('#!/usr/bin/env bash\necho "$@" >>seen\n')
    assert run("-pv=1", command=command.split()).returncode == 0
    assert seen()[0].endswith("1")


def test_a_script_may_leave_its_options_to_a_file_that_it_sources(folder):
    (folder / "train.sh").write_text(". utils/parse_options.sh\n")
    assert planned("-p v=1 bash train.sh") == [["bash", "train.sh", "--v", "1"]]
    (folder / "train.sh").write_text('. venv/bin/activate\nlog() { echo "$1"; }\n')
    assert "does not use all its arguments" in planned("-p v=1 bash train.sh")


@pytest.mark.parametrize(
    ("line", "value", "is_text"),
    [
        ("echo {v}", "a b", False),
        ("echo {v}", "a;b", False),
        ("echo {v}", "*", False),
        ("echo {v}", "[--a,1]", False),
        ("# don't\necho {v}", "a b", False),
        ('echo "{v}"', "a b;'", True),
        ('echo "{v}"', "a$b", False),
        ("echo '{v}'", 'a$b"', True),
        ("echo '{v}'", "it's", False),
        ("echo \\'{v}", "a b", False),
    ],
)
def test_a_value_in_a_shells_line_stays_text_or_is_refused(line, value, is_text):
    done = run("-p", f"v={value}", command=["sh", "-c", f"{line} >seen"])
    assert seen() == ([value] if is_text else [])
    assert is_text or "as one piece of text; pass v beside the line" in done.stderr


def test_a_trials_folder_with_a_space_needs_quotes_in_a_shells_line(folder):
    (folder / "my").mkdir()
    refused = run(out="my runs", command=["sh", "-c", "rm -r {trial_dir}"])
    assert "pass trial_dir beside the line" in refused.stderr
    assert (folder / "my").exists()


@pytest.mark.parametrize(
    "line",
    [
        "a && b",
        "a|b",
        "a >log",
        "a $HOME",
        'a "${HOME}"',
        "a ~/x",
        "a # b",
        "a\nb",
        "A=1 a",
        "a *.pt",
    ],
)
def test_shell_syntax_in_a_files_command(folder, line):
    with pytest.raises(RequestError, match=r"s\.toml: command: no shell runs it"):
        from_file(folder, f"command = {json.dumps(line)}")
    assert from_file(folder, f"command = {json.dumps(shlex.join(['sh', '-c', line]))}") == [
        ["-c", line]
    ]


def test_a_files_command_may_be_continued_and_have_hydras_syntax(folder):
    text = "command = '''\necho a#b \\\n  x=${db.x} 'p q'\n'''"
    assert from_file(folder, text) == [["a#b", "x=${db.x}", "p q"]]


@pytest.mark.parametrize(
    ("slip", "complaint", "meant", "last"),
    [
        ("max_parallel = 1", "stands below", "max_parallel = [1]", "1"),
        ("per-gpu = 2", "stands below", "per-gpu = { values = [2] }", "2"),
        ('setup = ["x"]', "stands below", 'setup = { values = ["x"] }', "x"),
        ('lr = "0.1,0.01"', "is one value", 'lr = ["0.1,0.01"]', "0.1,0.01"),
        ('lr = "0.1 0.01"', "is one value", 'lr = "a, b"', "a, b"),
        ('lr = "uniform(0, 1)"', "for a range, write", 'lr = ["uniform(0, 1)"]', "uniform(0, 1)"),
        ('tag = ["a", ""]', "an empty value", 'tag = ["a", [""]]', ""),
        ("opt.lr = [1]", "a name with a dot needs quotes", '"opt.lr" = [1]', "1"),
    ],
)
def test_a_slip_in_a_files_parameters(folder, slip, complaint, meant, last):
    with pytest.raises(RequestError, match=complaint):
        from_file(folder, f"[parameters]\n{slip}")
    assert from_file(folder, f"[parameters]\n{meant}")[-1][-1] == last


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_files_values_reach_the_program_as_they_were_typed(folder, encoding):
    typed = ["3.10", "3.1", "1e4", "1E-3", "true", "0x10", "1_000", "+5", "2026-01-02T03:04:05Z"]
    text = f'command = ["echo", 1.50]\r\n[parameters]\r\nv = [{" , ".join(typed)}, # more\r\n]\r\n'
    text += "b = false # off\r\n[parameters.w]\r\nvalues = [[2.0, true]]"
    rest = ["--b", "false", "--w", "2.0", "true"]
    assert from_file(folder, text, encoding) == [["1.50", "--v", each, *rest] for each in typed]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ('time = 30\nscheduler = "sge"', "time: 30 needs a unit"),
        ("[parameters]\nlr = [\u201c1\u201d]", "not valid TOML: .*\u201c.* line 2"),
        ("[parameters]\nlr = [1]\nlr = [2]", 'not valid TOML: Key "lr" already exists'),
    ],
)
def test_a_file_that_cannot_be_used(folder, text, complaint):
    with pytest.raises(ConfigError, match=complaint):
        from_file(folder, text)


def test_a_refusal_runs_nothing_and_leaves_nothing(folder):
    assert run("-p", "a=1,2", command=[*REPORT, "{b}"]).returncode == 1
    assert not list(folder.iterdir())
