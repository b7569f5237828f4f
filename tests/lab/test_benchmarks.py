"""No tier runs the benchmarks and soaks, so a rename in the product could break them unseen."""

import importlib

import pytest

from tests.benchmarks.bench import BENCHMARKS


@pytest.mark.parametrize("name", BENCHMARKS)
def test_each_benchmark_loads(name):
    assert callable(importlib.import_module(f"tests.benchmarks.{name}").measure)


@pytest.mark.parametrize("name", ["soak", "mixed_soak", "site_soak"])
def test_each_soak_loads(name):
    assert callable(importlib.import_module(f"tests.benchmarks.{name}").main)
