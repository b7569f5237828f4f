"""From `gpuclaim sweep` through `gpuclaim results --html` to the browser."""

import os
import subprocess
import sys

import pytest

from tests.browser.tab import BLUE, GOLD, ORANGE

TRAIN = """
import json, math, os, sys

given = dict(zip(sys.argv[1::2], sys.argv[2::2]))
loss = 1 + abs(math.log10(float(given["--lr"])) + 3) + int(given["--seed"]) / 10
fails = (given["--lr"], given["--seed"]) == ("1e-1", "2")
with open(os.environ["GPUCLAIM_TRIAL"] + "/result.json", "w") as file:
    json.dump({"loss": 0.5 if fails else loss, "<b>备注": "<img src=x.png>"}, file)
sys.exit("<script>window.ran = 1</script>" if fails else 0)
"""


def gpuclaim(folder, *arguments):
    command = [sys.executable, "-m", "gpuclaim", *arguments]
    environment = {**os.environ, "XDG_STATE_HOME": str(folder / "state")}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A folder with a sweep of six trials. The one with the lowest loss has failed."""
    folder = tmp_path_factory.mktemp("work")
    (folder / "train.py").write_text(TRAIN)
    options = "--gpus-per-trial 0 -p lr=1e-5,1e-3,1e-1 -p seed=1,2 --out runs".split()
    done = gpuclaim(folder, "sweep", *options, "--", sys.executable, "train.py")
    assert "5 succeeded" in done.stdout, done.stderr
    return folder


@pytest.fixture
def show(tab, folder, tmp_path):
    def show(*options):
        done = gpuclaim(folder, "results", "runs", "--html", tmp_path / "page.html", *options)
        assert (done.returncode, done.stderr) == (0, "")
        tab.open(tmp_path / "page.html")

    return show


def column(tab, header):
    headers, *rows = tab.table()
    return [row[headers.index(header)] for row in rows]


def test_a_ranked_sweep(tab, show):
    show("--sort", "loss")
    assert tab.window.title() == "runs"
    assert tab.table()[0][:3] == ["Trial", "loss", "Status"]
    assert column(tab, "loss") == ["1.1", "1.2", "3.1", "3.1", "3.2", "0.5"]
    assert column(tab, "<b>备注") == ["<img src=x.png>"] * 6
    assert tab.texts("pre") == ["<script>window.ran = 1</script>"]
    assert tab.texts("script, img, b") == []
    assert list(tab.plots()) == ["lr", "seed"]
    assert tab.labels("lr")[:4] == ["1e-5", "1e-3", "1e-1", "lr (log scale)"]
    lowest_first = sorted(tab.marks("lr"), key=lambda mark: -mark["y"])
    assert [mark["fill"] for mark in lowest_first] == [ORANGE, GOLD, *[BLUE] * 4]
    tab.resize(375)
    assert not tab.scrolls_sideways()


def test_means_have_error_bars_and_top_shortens_only_the_table(tab, show):
    show("--sort", "loss", "--mean-over", "seed", "--top", "1")
    assert column(tab, "loss") == ["1.15 ± 0.071"]
    assert list(tab.plots()) == ["lr"]
    assert [mark["fill"] for mark in tab.marks("lr")] == [BLUE, GOLD, ORANGE]
    assert "The table has only the best 1" in tab.texts("body")[0]
    assert "mean ± standard deviation" in tab.texts(".legend li")


def test_without_a_ranking_nothing_is_called_the_best(tab, show):
    show()
    assert tab.texts("h2")[0] == "loss against each parameter"
    assert tab.texts(".legend li") == ["succeeded", "failed or incomplete"]
