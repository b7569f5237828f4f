"""Today's public surface against the record of the latest release's."""

import os
import subprocess
import sys

import pytest

from tests.lab.rig.build import CHECKOUT, LATEST_RELEASE
from tests.promises.compare import DESCRIBE, output_breaks, parse_surface, record_of, surface_breaks


@pytest.mark.skipif(
    os.path.exists("/etc/gpuclaim"),
    reason="this host's /etc/gpuclaim hides the defaults; the lab makes the same comparison",
)
def test_the_public_surface_keeps_all_that_the_latest_release_had():
    today = subprocess.check_output(
        [sys.executable, DESCRIBE, CHECKOUT / "hooks"],
        env={"PATH": os.environ["PATH"], "PYTHONPATH": str(CHECKOUT)},
        text=True,
    )
    recorded = record_of(LATEST_RELEASE).read_text()
    breaks = surface_breaks(parse_surface(recorded), parse_surface(today))
    assert not breaks, "\n".join(breaks)


@pytest.mark.parametrize(
    ("today", "breaks"),
    [
        ("f\n a is required\n b defaults to 1\n c defaults to 2\ng\n d is required", []),
        ("f\n a defaults to 0\n b defaults to 1", []),
        ("f\n a is required\n b defaults to 2", ["f: no longer true: b defaults to 1"]),
        ("f\n b defaults to 1\n c is required", ["f: new demand: c is required"]),
        ("g", ["f is gone"]),
    ],
)
def test_a_surface_may_offer_more_but_not_demand_more(today, breaks):
    recorded = parse_surface("f\n a is required\n b defaults to 1")
    assert surface_breaks(recorded, parse_surface(today)) == breaks


def test_an_option_may_become_repeatable_but_not_cease_to_be():
    once = parse_surface("f\n --a takes a value\n --a defaults to ''")
    often = parse_surface("f\n --a takes a value, and may be repeated")
    assert surface_breaks(once, often) == []
    assert surface_breaks(often, once) != []


@pytest.mark.parametrize(
    ("rows", "breaks"),
    [
        ([{"n": 1, "age": 9, "more": 0}], []),
        ([{"n": 2, "age": 5}], ["/rows/n: 1 became 2"]),
        ([{"n": True, "age": 5}], ["/rows/n: 1 became True"]),
        ([{"n": 1, "age": "5"}], ["/rows/age: 5 became '5'"]),
        ([{"n": 1}], ["/rows/age is gone"]),
        ([], ["/rows: [{'n': 1, 'age': 5}] became []"]),
    ],
)
def test_an_output_may_gain_fields_but_not_change_them(rows, breaks):
    assert output_breaks({"rows": [{"n": 1, "age": 5}]}, {"rows": rows}, ["age"]) == breaks
