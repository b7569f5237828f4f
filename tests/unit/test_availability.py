"""Which GPUs count as free, and which of them a policy picks."""

import pytest

from gpuclaim.base.units import MIB
from gpuclaim.claims.availability import Rules, assess
from gpuclaim.claims.policies import Policy
from gpuclaim.config import POLICIES
from gpuclaim.node.gpus import GpuProcess
from tests.unit.nodes import gpu


def state(*processes, unlisted=0, ignore=(), **details):
    used = (unlisted * MIB) + sum(process.memory or 0 for process in processes)
    rules = Rules(256 * MIB, ignore_processes=ignore)
    (status,) = assess([gpu(0, processes=processes, memory_used=used, **details)], [], rules)
    return status.state


def process(mib, name="python", graphics=False):
    return GpuProcess(mib, mib * MIB, name, graphics)


def test_only_a_small_process_that_also_draws_is_a_desktops():
    assert state(process(640, graphics=True)) == "free"
    assert state(process(641, graphics=True)) == "busy"
    assert state(process(100)) == "busy"


def test_a_desktop_hides_neither_work_nor_unexplained_memory():
    desktop = process(500, graphics=True)
    assert state(desktop, process(100)) == "busy"
    assert state(desktop, unlisted=256) == "free"
    assert state(desktop, unlisted=257) == "busy"


@pytest.mark.parametrize("desktop", [{"display": True}, {"explained_memory": 347 * MIB}], ids=str)
def test_a_desktop_may_hold_more_memory_than_it_is_listed_with(desktop):
    assert state(unlisted=673, **desktop) == "free"
    assert state(unlisted=4000, **desktop) == "busy"
    assert state(process(100), **desktop) == "busy"


def test_an_idle_x_server_is_no_desktop():
    assert state(unlisted=673, explained_memory=4 * MIB) == "busy"


@pytest.mark.parametrize(
    ("name", "ignored", "expected"),
    [
        ("sunshine", "sunshine", "free"),
        ("nvidia-cuda-mps", "nvidia-cuda-mps-server", "free"),
        ("sunshine2", "sunshine", "busy"),
        ("sun", "sunshine", "busy"),
        (None, "sunshine", "busy"),
    ],
)
def test_ignored_names_match_as_far_as_the_kernel_keeps_them(name, ignored, expected):
    assert state(process(5000, name), ignore=(ignored,)) == expected


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize(
    ("count", "expected"), [(1, [1]), (2, [1, 3]), (3, [0, 1, 3]), (4, [0, 1, 2, 3])]
)
def test_gpus_that_run_flat_out_are_picked_last(policy, count, expected):
    free = [gpu(n, utilization=percent) for n, percent in enumerate([100, 89, 90, None])]
    assert [chosen.number for chosen in Policy(policy, {}).pick(free, count)] == expected
