"""What `gpuclaim results` makes of the trials' reports."""

import csv
import io
import json
import math
import os
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuclaim import sweep
from gpuclaim.sweep import columns, means
from tests.unit.sweep.rig import REPORT, gpuclaim, report, results, run, snapshot

# The loss is the first argument, and the trial fails if that ends in "!".
SCORE = """echo "{\\"loss\\": ${1%!}}" >"$GPUCLAIM_TRIAL/result.json"; [ "$1" = "${1%!}" ]"""


def shown(*options):
    return gpuclaim("results", "runs", *options)


def as_csv(*options):
    return list(csv.DictReader(io.StringIO(shown("--csv", *options).stdout)))


def with_losses(losses, *options):
    """Runs a trial for each optimiser and seed."""
    for name, values in losses.items():
        for seed, loss in enumerate(values):
            with open(f"{name}{seed}", "w") as file:
                file.write(str(loss))
    line = f'set -- "$(cat {{opt}}{{seed}})"; {SCORE}'
    seeds = ",".join(map(str, range(len(values))))
    run(
        "-p", f"opt={','.join(losses)}", "-p", f"seed={seeds}", *options, command=["sh", "-c", line]
    )


def test_results_rank_and_change_nothing(folder):
    report('{"t": {"loss": 10}}', '{"t": {"loss": NaN}}', '\ufeff{"t": {"loss": 9}}', "{", "[1]")
    before = snapshot(folder)
    ranked = results("--sort", "t.loss")
    losses = [trial["result"] and trial["result"]["t"]["loss"] for trial in ranked]
    assert losses == [9, 10, None, None, None]
    assert ranked[3]["result_error"].startswith("not valid JSON")
    assert ranked[4]["result_error"] == "not a JSON object"
    assert results("--sort", "-t.loss")[:2] == ranked[1::-1]
    assert "--sort: no trial has 't.los'; did you mean 't.loss'?" in shown("--sort", "t.los").stderr
    assert snapshot(folder) == before


def test_successes_rank_before_failures_in_either_direction():
    run("-p", "v=3,1!,null,9!,2,NaN,Infinity", command=["sh", "-c", SCORE, "sh", "{v}"])
    order = [[t["parameters"]["v"] for t in results("--sort", key)] for key in ("loss", "-loss")]
    assert order[0] == ["2", "3", "Infinity", "NaN", "null", "1!", "9!"]
    assert order[1] == ["Infinity", "3", "2", "NaN", "null", "9!", "1!"]
    best = shown("--sort", "loss", "--top", "2").stdout.splitlines()
    assert [line.split()[-1] for line in best[1:-1]] == ["2", "3"]
    assert best[-1] == "7 trials: 5 succeeded, 2 failed"
    assert "--top needs --sort" in shown("--top", "2").stderr
    assert "Give --csv or --html, not both" in shown("--csv", "--html", "page.html").stderr


def test_nan_infinity_and_silence_are_told_apart():
    report('{"loss": NaN}', '{"loss": 1e999}', '{"loss": -Infinity, "c": [1, NaN]}', "{}")
    assert [row["loss"] for row in as_csv()] == ["nan", "inf", "-inf", ""]
    assert [line.split()[6] for line in shown().stdout.splitlines()[1:-1]] == [
        "nan",
        "inf",
        "-inf",
        "-",
    ]
    trials = json.loads(shown("--json").stdout, parse_constant=pytest.fail)["trials"]
    assert trials[2]["result"] == {"loss": None, "c": [1, None]}
    expected = [{"loss": "nan"}, {"loss": "inf"}, {"loss": "-inf", "c[1]": "nan"}, None]
    assert [trial.get("not_finite") for trial in trials] == expected


def test_csv_keeps_text_as_text():
    report('{"note": "=1+1", "=x": -2, "status": "fine", "v": [1], "w": "\u3000=1\\u001b"}')
    (row,) = as_csv()
    assert (row["note"], row["'=x"], row["result.v"]) == ("'=1+1", "-2", "[1]")
    assert (row["status"], row["result.status"]) == ("succeeded", "fine")
    assert row["w"] == "'\u3000=1\\x1b"
    assert len(results("--sort", "result.status")) == 1


def test_any_script_comes_through_the_csv_whatever_the_locale():
    texts = ["oui\u00a0!", "\u5c71\u3000\u592a", "\u0645\u06cc\u200c\u0631", "\u2067\u05d0\u2069"]
    texts += ["\U0001f469\u200d\U0001f52c", "soft\u00adhyphen"]
    report(*(json.dumps({"t": text}, ensure_ascii=False) for text in texts))
    latin = {**os.environ, "PYTHONIOENCODING": "latin-1"}
    printed = gpuclaim("results", "runs", "--csv", env=latin, encoding="utf-8").stdout
    assert [row["t"] for row in csv.DictReader(io.StringIO(printed))] == texts
    assert "\u2067" not in shown().stdout


@pytest.mark.parametrize(
    ("content", "note"),
    [
        ('{"loss": 1, "loss": 2}', "result.json: it has 2 values for 'loss'"),
        ('{"loss": 1}\n{"loss": 2}', "result.json: not valid JSON: Extra data"),
        ("{'loss': 1}", "result.json: not valid JSON"),
        (b'{"loss": 1, "a": "\xe9"}', "result.json: not valid JSON"),
        ("", "result.json: not valid JSON"),
        ('{"loss": "tensor(0.1)"}', "loss is not a number in 1 trial, and is ranked as text"),
        ('{"loss": [0.2, 0.1]}', "loss is not a number in 1 trial"),
    ],
)
def test_a_result_that_could_be_misread_is_named(content, note):
    report(content, '{"loss": "5"}'.encode("utf-16"))
    done = shown("--sort", "loss")
    assert note in done.stderr
    assert done.stdout.splitlines()[1].startswith("v01 ")


def test_no_two_values_share_a_column():
    result = {"t.x": 1, "t": {"x": 2}, "lr": 3, "result": {"lr": 4}, "e": {}}
    expected = {'"t.x"': 1, "t.x": 2, "result.result.lr": 3, "result.lr": 4, "e": {}}
    assert columns.flat_result(result, ["lr"]) == expected


def test_results_that_are_all_the_same_are_pointed_out():
    run("-p", "a=1,2", command=[*REPORT, '{"loss": 1}'])
    assert "all 2 results are the same; does the program read its parameters?" in shown().stderr


def test_keys_of_each_trials_own_get_no_columns_and_are_not_lost():
    own = [{f"ckpt{trial}/{n}": n for n in range(10)} for trial in range(25)]
    report(*(json.dumps({"loss": n, **keys}) for n, keys in enumerate(own)))
    table = shown().stdout.splitlines()
    assert table[0].endswith(" v   loss")
    assert "--csv and --json have all" in table[-2]
    assert [json.loads(row["other_results"]) for row in as_csv()] == own
    assert as_csv("--sort", "ckpt7/3")[0]["ckpt7/3"] == "3"


def test_rare_keys_are_forgotten_so_that_counting_takes_little_memory():
    counts = columns.KeyCounts()
    for trial in range(200):
        counts.add(["loss", *(f"{trial}/{n}" for n in range(2000))])
    assert (counts.columns(40), len(counts) < 60_000) == (["loss"], True)


def test_large_results_are_read_again_and_come_whole():
    curves = [[n] * 300_000 for n in (3, 1, 2, 0)]
    report(*(json.dumps({"loss": curve[0], "curve": curve}) for curve in curves))
    assert [trial["result"]["curve"] for trial in results("--sort", "loss")] == sorted(curves)


def test_means_over_seeds_rank_settings_and_not_lucky_runs():
    losses = {"adam": [1, 9], "sgd": [2, 6.5], "lion": [3, 4], "lucky": [0, "0!"]}
    with_losses({**losses, "wild": [0, "NaN"], "mute": [0, "null"]})
    options = ["--sort", "loss", "--mean-over", "seed"]
    assert shown(*options).stdout.splitlines()[:7] == [
        "opt    Succeeded  loss",
        "lion   2 of 2     3.5 ± 0.71",
        "sgd    2 of 2     4.25 ± 3.2",
        "adam   2 of 2     5 ± 5.7",
        "lucky  1 of 2     0",
        "mute   2 of 2     0 (n=1)",
        "wild   2 of 2     nan",
    ]
    (row,) = as_csv(*options, "--top", "1")
    figures = [row[key] for key in ("opt", "trials.all", "loss.mean", "loss.count")]
    assert (figures, float(row["loss.spread"])) == (["lion", "2", "3.5", "2"], math.sqrt(0.5))
    settings = json.loads(shown("--json", *options).stdout)["settings"]
    assert settings[0]["trials"] == ["optlionseed00", "optlionseed01"]
    assert settings[0]["means"]["loss"] == {"mean": 3.5, "spread": math.sqrt(0.5), "count": 2}
    assert settings[5]["not_finite"]["loss.mean"] == "nan"


def test_means_over_repeats_include_trials_from_before_there_were_any():
    command = [*REPORT, '{"loss": {a}{repeat}}']
    for repeats in (1, 3):
        sweep.run(
            command,
            {"a": [2, 1]},
            out="runs",
            gpus_per_trial=0,
            repeats=repeats,
            extend=repeats > 1,
        )
    lines = shown("--mean-over", "repeats", "--sort", "a").stdout.splitlines()
    assert lines[1:3] == ["1  3 of 3     12 ± 1", "2  3 of 3     22 ± 1"]
    assert "no parameter 'seed'" in shown("--mean-over", "seed").stderr
    assert "a is averaged over" in shown("--mean-over", "a", "--sort", "a").stderr


@given(st.lists(st.floats(-1e6, 1e6), min_size=2))
def test_mean_and_spread(values):
    found = means.means_of({"x": value} for value in values)["x"]
    expected = (statistics.mean(values), statistics.stdev(values), len(values))
    assert found == pytest.approx(expected, abs=1e-6)
