import itertools
import json
import re

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from gpuclaim import ConfigError, RequestError, StateError, sweep
from gpuclaim.cli import main
from gpuclaim.sweep import grid
from gpuclaim.sweep.folder import SweepFolder


def names(parameters, repeats=1):
    return [trial.name for trial in sweep.plan(["x"], parameters, repeats)]


def test_the_references_names_and_order():
    parameters = {"use_gpu": [1], "dim_z": {"values": [5, 10], "label": "z"}, "lr": [0.1, 0.001]}
    trials = list(sweep.plan(["python3", "main.py"], parameters))
    assert [trial.name for trial in trials] == ["z05lr0.1", "z05lr0.001", "z10lr0.1", "z10lr0.001"]
    assert trials[1].command == "python3 main.py --use_gpu 1 --dim_z 5 --lr 0.001".split()


def test_names_that_would_collide_are_numbered():
    assert names({"a": [1, "01"]}) == ["a01-0", "a01-1"]
    assert names({"a": [1, 2]}, repeats=2) == ["a01-r01", "a01-r02", "a02-r01", "a02-r02"]
    assert names({}) == ["trial"]


TEXT = st.text("aAb0-./_ é", max_size=4) | st.just("x" * 300) | st.just("trial")
PARAMETER = st.fixed_dictionaries(
    {"values": st.lists(TEXT, min_size=1, max_size=4), "label": st.none() | TEXT}
)


@given(st.dictionaries(st.sampled_from("abc"), PARAMETER), st.integers(1, 2))
def test_names_never_collide_and_are_safe_folders(parameters, repeats):
    found = names(parameters, repeats)
    assert found == list(grid.parse(["x"], parameters, repeats).names())
    assert len({name.lower() for name in found}) == len(found)
    assert all(re.fullmatch(r"[A-Za-z0-9][\w.+=-]{0,240}", name) for name in found)


def test_placeholders():
    command = ["x", "{h}", "--h={h}", "{s}/{repeat}", '{"json": {other}}']
    (trial,) = sweep.plan(command, {"h": [[1, 2]], "s": "a {h}"})
    assert trial.command == ["x", "1", "2", "--h=1,2", "a {h}/1", '{"json": {other}}']


@pytest.mark.parametrize(
    ("command", "values", "arguments"),
    [
        (["{v}"], [[], ["--amp"]], ["", "--amp"]),
        ([], [[], ["--amp"], ["-O", 2]], ["", "--amp", "-O 2"]),
        ([], [[]], ["--v"]),
        ([], [[], [-1, 2]], ["--v", "--v -1 2"]),
        (
            [],
            [-1, -0.5, "-1e-3", "-inf", "-"],
            ["--v -1", "--v -0.5", "--v=-1e-3", "--v=-inf", "--v -"],
        ),
        (["v={v}", "o=${v}/${a.{v}}"], [1], ["v=1 o=${v}/${a.1}"]),
    ],
)
def test_values_reach_the_program_as_meant(command, values, arguments):
    trials = sweep.plan(["x", *command], {"v": values})
    assert [" ".join(trial.command[1:]) for trial in trials] == arguments


@pytest.mark.parametrize(
    ("text", "values"),
    [
        (r"a b,c\,d", ["a b", "c,d"]),
        ("[1,2],[3]", [["1", "2"], ["3"]]),
        ("x=1,a[0]", ["x=1", "a[0]"]),
        (r"[],\[],\[a", [[], "[]", "[a"]),
    ],
)
def test_values_on_the_command_line(text, values):
    options = ["--dry-run", "--json", "--gpus-per-trial", "0", "-p", f"v={text}"]
    listing = CliRunner().invoke(main, ["sweep", *options, "true"])
    assert [trial["parameters"]["v"] for trial in json.loads(listing.output)["trials"]] == values


@pytest.mark.parametrize(
    ("parameters", "complaint"),
    [
        ({"a": []}, "a: it has no values"),
        ({"a": {1, 2}}, "a set has no order"),
        ({"a": {"valeus": [1]}}, "takes `values` and `label`"),
        ({"a": [{"b": 1}]}, "neither a plain value nor a list"),
        ({"name": [1]}, "cannot name a parameter"),
        ({"a": range(1001), "b": itertools.count()}, "more than 1,000,000 trials"),
    ],
)
def test_bad_definitions(parameters, complaint):
    with pytest.raises(RequestError, match=complaint):
        sweep.plan(["x"], parameters)


def test_an_unknown_key_in_a_file(tmp_path):
    (tmp_path / "s.toml").write_text("per-gpu = 2")
    with pytest.raises(
        ConfigError, match=r"s\.toml: unknown key 'per-gpu'; did you mean 'per_gpu'"
    ):
        sweep.load(tmp_path / "s.toml")


def test_a_version_1_folder_opens_whole_and_a_later_one_is_left_alone(tmp_path):
    definition = '"command": ["false"], "repeats": 1, "parameters": '
    definition += '[{"name": "a", "values": ["1", ["2", "3"]], "label": null}]'
    (tmp_path / "sweep.json").write_text(f'{{"version": 1, {definition}}}')
    for name in ("a01", "a2-3"):
        (tmp_path / "trials" / name).mkdir(parents=True)
        (tmp_path / "trials" / name / "trial.json").write_text(
            '{"version": 1, "status": "succeeded"}'
        )
    assert sweep.run(["false"], {"a": [1, [2, 3]]}, out=tmp_path, gpus_per_trial=0).counts == {
        "succeeded": 2
    }

    for version in (2, 3):  # Version 2 is known only with `extensions`.
        (tmp_path / "sweep.json").write_text(f'{{"version": {version}, {definition}}}')
        with pytest.raises(StateError, match="upgrade gpuclaim"):
            SweepFolder(tmp_path).trials()
