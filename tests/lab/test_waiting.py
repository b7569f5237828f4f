"""The queue for users' claims, through faults and at length."""

import fcntl
import os
import signal

import pytest

from tests.lab.rig.driver import GPU_IS_LOST, UNKNOWN_ERROR, Driver, uniform_node
from tests.lab.rig.machine import BOB, USER_STATE, configure, wait_for
from tests.lab.rig.programs import (
    Program,
    claimant,
    gets,
    holding,
    queue,
    refusal,
    wait_until_queued,
)

pytestmark = pytest.mark.usefixtures("driver")


def waiter(arguments, **options):
    program = claimant(f"{arguments}, wait=True, placeholder=None", **options)
    wait_until_queued(program.pid)
    return program


def order():
    return [place["pid"] for place in queue()]


@pytest.mark.parametrize("fault", [{"ecc_errors": 1}, {"error": GPU_IS_LOST}], ids=str)
def test_a_waiter_that_cannot_be_served_blocks_nobody_and_keeps_its_place(driver, fault):
    owner, large = holding("1"), waiter("4")
    small = waiter("1", user=BOB)
    driver.change(3, **fault)
    assert len(small.hear()) == 1
    assert len(gets("1")) == 1

    driver.change(3, ecc_errors=0, error=0)
    assert f"kept for pid {large.pid}" in refusal("1")
    owner.end()
    small.end()
    assert large.hear() == [0, 1, 2, 3]


def test_a_waiter_whose_memory_never_comes_free_blocks_nobody():
    driver = Driver(uniform_node(2))
    driver.change(1, graphics_pid=1, graphics_mib=8000)
    waiter("2, min_memory='12G'")
    assert gets("1") == [0]


def test_waiting_outlasts_a_fault_of_the_driver_in_order(driver):
    owner, first, second = holding("4"), waiter("4"), waiter("4")
    driver.load(error=UNKNOWN_ERROR)
    owner.end()
    wait_for(lambda: "waiting: NVML does not start" in first.errors)
    assert refusal("wait=0.1").startswith("DriverError: NVML does not start")
    driver.load()
    assert first.hear() == [0, 1, 2, 3]
    assert order() == [second.pid]


def test_a_waiter_says_so_when_a_gpu_stops_telling_its_name(driver):
    driver = Driver(uniform_node(4))
    owner, waiting = holding("1"), waiter("4")
    driver.change(3, error=GPU_IS_LOST)
    owner.end()
    wait_for(lambda: "3 available. GPU 3: it has fallen off the bus" in waiting.errors)
    driver.change(3, error=0)
    assert waiting.hear() == [0, 1, 2, 3]


def test_waiting_outlasts_a_stuck_lock():
    configure(deadline=3)
    assert gets() == [0]
    with (USER_STATE / "lock").open("w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        program = waiter("1")
        assert "waiting: another process keeps /tmp/gpuclaim/lock locked" in program.errors
        assert "locked" in refusal("wait=0.1")
    assert program.hear() == [0]


def test_a_placeholder_that_fails_is_not_waited_out():
    assert "ZeroDivisionError" in refusal("wait=True, placeholder=lambda n: 1 / 0")


def test_setting_the_clock_back_does_not_reorder_the_queue():
    owner, first = holding("4"), waiter("4")
    body = "import time; real = time.time; time.time = lambda: real() - 3600\n"
    second = Program(f"{body}say(gpuclaim.claim(4, wait=True).indices)")
    wait_until_queued(second.pid)
    assert order() == [first.pid, second.pid]
    owner.end()
    assert first.hear() == [0, 1, 2, 3]


def test_a_queue_is_served_in_order_past_those_that_are_killed_or_stopped():
    Driver(uniform_node(1))
    owner, waiters = holding(), [waiter("1") for _ in range(8)]
    waiters.pop(3).end()
    stopped = waiters.pop(1)
    os.kill(stopped.pid, signal.SIGSTOP)
    for program in waiters:
        owner.end()
        assert program.hear() == [0]
        owner = program
    os.kill(stopped.pid, signal.SIGCONT)
    owner.end()
    assert stopped.hear() == [0]


def test_gpus_that_come_free_together_serve_several_waiters():
    owner, waiters = holding("4"), [waiter("1") for _ in range(5)]
    owner.end()
    assert [program.hear() for program in waiters[:4]] == [[0], [1], [2], [3]]
    assert order() == [waiters[4].pid]
