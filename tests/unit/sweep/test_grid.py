import itertools
import json
import math
import re
from collections import Counter
from decimal import Decimal

import pytest
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

from gpuclaim import ConfigError, RequestError, StateError, sweep
from gpuclaim.cli import main
from gpuclaim.sweep import definition, settings
from gpuclaim.sweep.folder import SweepFolder
from gpuclaim.sweep.trials import Trials


def unchecked(command, parameters, repeats=1):
    """Returns trials that may be refused as new ones, but that an old folder can have."""
    return Trials([settings.wanted_trials(command, parameters, repeats)])


def names(parameters, repeats=1):
    return [trial.name for trial in unchecked(["x"], parameters, repeats)]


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
    assert found == list(unchecked(["x"], parameters, repeats).names())
    assert len({name.lower() for name in found}) == len(found)
    assert all(re.fullmatch(r"[A-Za-z0-9][\w.+=-]{0,240}", name) for name in found)


def test_placeholders():
    command = ["x", "{h}", "--h={h}", "{s}/{repeat}", '{"a": {"b": {repeat}}}']
    (trial,) = sweep.plan(command, {"h": [[1, 2]], "s": "a {h}"})
    assert trial.command == ["x", "1", "2", "--h=1,2", "a {h}/1", '{"a": {"b": 1}}']


@pytest.mark.parametrize(
    ("word", "argument"),
    [
        ("{{print}}", "{print}"),
        ("{{print $1}} {v}", "{print $1} 7"),
        ("f'{{v:.2f}} {{v}}'", "f'{v:.2f} {v}'"),
        ("{{{v}}}", "{7}"),
        ("{print $1}", "{print $1}"),
        ("{{.Id}} {a: 1} %{x} {}", "{{.Id}} {a: 1} %{x} {}"),
    ],
)
def test_doubled_braces_are_text(word, argument):
    (trial,) = sweep.plan(["x", word], {"v": 7})
    assert trial.command[1] == argument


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
    trials = unchecked(["x", *command], {"v": values})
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
    listing = CliRunner().invoke(main, ["sweep", *options, "true", "{v}"])
    assert [trial["parameters"]["v"] for trial in json.loads(listing.output)["trials"]] == values


@pytest.mark.parametrize(
    ("parameters", "complaint"),
    [
        ({"a": []}, "a: it has no values"),
        ({"a": {1, 2}}, "a set has no order"),
        ({"a": {"valeus": [1]}}, "takes one of `values`, `uniform`"),
        ({"a": {"uniform": [0, 1]}}, "samples: say how many to draw, since a is a range"),
        ({"a": {"uniform": [1, 1]}}, "takes the lower number first"),
        ({"a": {"uniform": [0, 1, 2]}}, "takes two numbers"),
        ({"a": {"uniform": [0, "inf"]}}, "'inf' is not a number"),
        ({"a": {"loguniform": [-5, -2]}}, "takes the ends themselves, above 0"),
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


def drawn(kind, low, high, samples, seed=0):
    trials = sweep.plan(["x"], {"a": {kind: [low, high]}}, samples=samples, seed=seed)
    return [trial.parameters["a"] for trial in trials]


def test_ranges_are_spread_evenly_or_over_each_power_of_ten():
    tenths = Counter(math.floor(float(value)) for value in drawn("uniform", -5, 5, 5000))
    decades = Counter(Decimal(value).adjusted() for value in drawn("loguniform", 1e-9, 10, 5000))
    assert sorted(tenths)[:10] == list(range(-5, 5))
    assert sorted(decades)[:10] == list(range(-9, 1))
    assert all(400 < n < 600 for each in (tenths, decades) for _, n in each.most_common(10))


def test_a_ranges_draws_never_change():
    expected = ["0.004864", "0.00003722", "0.001297"]
    assert (
        drawn("loguniform", 1e-5, 1e-2, 3) == drawn("loguniform", "1e-5", 0.01, 9)[:3] == expected
    )
    assert drawn("loguniform", 1e-5, 1e-2, 3, seed=1) != expected


@given(st.lists(st.floats(1e-20, 1e20), min_size=2, max_size=2, unique=True).map(sorted))
def test_draws_stay_in_their_range_and_have_no_exponent(ends):
    low, high = (Decimal(str(end)) for end in ends)
    for kind in ("uniform", "loguniform"):
        values = drawn(kind, *ends, 5)
        assert all(re.fullmatch(r"[0-9.]+", v) and low <= Decimal(v) <= high for v in values)
        assert len(set(values)) > 1


def test_ranges_and_lists_are_drawn_independently_and_repeats_share_a_draw():
    span = {"uniform": [0, 1]}
    parameters = {"a": span, "b": span, "c": ["x", "y"]}
    trials = list(sweep.plan(["x"], parameters, repeats=2, samples=200))
    first, second = ([(t.parameters["a"], t.parameters["b"]) for t in trials[n::2]] for n in (0, 1))
    assert first == second
    corners = {
        (t.parameters["a"] < "0.5", t.parameters["b"] < "0.5", t.command[-1]) for t in trials
    }
    assert len(corners) == 8
    assert len({trial.name for trial in trials}) == 400


def test_every_axis_of_an_enormous_grid_is_drawn():
    trials = sweep.plan(["x"], {f"p{n}": range(100) for n in range(100)}, samples=5)
    assert len({trial.parameters["p0"] for trial in trials}) > 1


def test_a_version_1_folder_opens_whole_and_a_later_one_is_left_alone(tmp_path):
    stored = '"command": ["false"], "repeats": 1, "parameters": '
    stored += '[{"name": "a", "values": ["1", ["2", "3"]], "label": null}]'
    (tmp_path / "sweep.json").write_text(f'{{"version": 1, {stored}}}')
    for name in ("a01", "a2-3"):
        (tmp_path / "trials" / name).mkdir(parents=True)
        (tmp_path / "trials" / name / "trial.json").write_text(
            '{"version": 1, "status": "succeeded"}'
        )
    assert sweep.run(["false"], {"a": [1, [2, 3]]}, out=tmp_path, gpus_per_trial=0).counts == {
        "succeeded": 2
    }

    (tmp_path / "sweep.json").write_text(f'{{"version": 4, {stored}}}')
    with pytest.raises(StateError, match="upgrade gpuclaim"):
        definition.read(SweepFolder(tmp_path))
