"""Living beside safe-gpu and gpu_allocator, and standing in for them."""

import fcntl
from pathlib import Path

import pytest

from tests.lab.rig import machine
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.machine import BOB, wait_for
from tests.lab.rig.programs import (
    Program,
    claimant,
    gets,
    gpuclaim_run,
    holding,
    refusal,
    says,
    with_nvidia_smi,
)
from tests.lab.rig.runs import outsider

pytestmark = pytest.mark.usefixtures("driver")

REAL = "from safe_gpu import safe_gpu\n"
SWAPPED = "from gpuclaim.compat import safe_gpu\n"
USE_ONE = """
safe_gpu.claim_gpus(1, safe_gpu.PyCudaPlaceholder())
say(visible_gpus(False))
input()
safe_gpu.release_gpus()
"""


def test_a_race_with_the_real_safe_gpu():
    driver = Driver(uniform_node(8, context_ms=300))
    first = Program(REAL + USE_ONE, env=with_nvidia_smi(), user=BOB)
    seen = first.hear()  # Its lock file exists from here on.
    rivals, ours, runs = [], [], []
    for _ in range(2):
        ours.append(Program("gpuclaim.claim(); say(visible_gpus(False)); input()"))
        rivals.append(Program(REAL + USE_ONE, env=with_nvidia_smi(), user=BOB))
        runs.append(gpuclaim_run())
    seen += [bus_id for program in rivals + ours for bus_id in program.hear()]
    seen += [bus_id for job in runs for bus_id in job.started().bus_ids]
    assert len(set(driver.indices(seen))) == 7


@pytest.mark.parametrize("start", [claimant, gpuclaim_run])
def test_safe_gpus_lock_is_held_shared_until_the_placeholder_shows(driver, start):
    driver.change(0, context_ms=600)
    path = Path("/tmp/gpu_allocation_lock")
    path.touch()
    with path.open("r+") as lock:
        start()
        wait_for(lambda: machine.claim_files(machine.USER_STATE))
        fcntl.lockf(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.lockf(lock, fcntl.LOCK_EX)
        assert driver.in_use() == [0]


@pytest.mark.slow
def test_safe_gpus_lock_is_neither_passed_nor_waited_for_unasked():
    with open("/tmp/gpu_allocation_lock", "w") as lock:
        fcntl.lockf(lock, fcntl.LOCK_EX)
        patient = claimant("wait=True")
        assert "another process keeps /tmp/gpu_allocation_lock locked" in refusal()
        wait_for(lambda: "waiting: another process keeps" in patient.errors)
    assert patient.hear() == [0]


def test_safe_gpus_interface(driver):
    outsider(driver, 0)
    program = Program(
        SWAPPED
        + """
import logging, pycuda.driver as cuda
logging.basicConfig(level="INFO")
free = safe_gpu.get_free_gpus()
safe_gpu.claim_gpus(2, safe_gpu.PyCudaPlaceholder(), logging.getLogger("mine"), debug_sleep=0.01)
owner = safe_gpu.gpu_owner
owner.placeholders[1].push()
bus_id = cuda.Context.get_device().pci_bus_id()
owner.placeholders[1].pop()
say(free, owner.devices_taken, bus_id)
safe_gpu.release_gpus()
say(safe_gpu.gpu_owner)
input()
"""
    )
    assert program.hear() == [[1, 2, 3], [1, 2], driver.gpus[2].bus_id]
    assert program.hear() is None
    assert machine.states() == ["busy", "free", "free", "free"]
    assert "INFO:mine:Claimed GPUs [1, 2]" in program.errors


def test_the_stand_in_takes_free_gpus_in_numeric_order_and_within_the_visible_ones():
    driver = Driver(uniform_node(12))
    outsider(driver, 0)
    plain = (
        SWAPPED + "o = safe_gpu.GPUOwner({}, lambda n: n); say(o.devices_taken); o.release_gpus()"
    )
    assert says(plain.format(3)) == [1, 2, 3]
    assert says(plain.format(1), env={"CUDA_VISIBLE_DEVICES": "3"}) == [3]


def test_the_stand_in_raises_errors_that_callers_of_safe_gpu_catch(driver):
    outsider(driver, 0)
    catch = SWAPPED + "try: safe_gpu.claim_gpus(4)\nexcept {}: say('caught')"
    assert says(catch.format("RuntimeError")) == "caught"
    driver.uninstall()
    assert says(catch.format("safe_gpu.NvidiasmiError")) == "caught"


def test_a_lone_display_gpu_is_used_although_busy():
    driver = Driver(uniform_node(1, display=True))
    outsider(driver, 0)
    programs = [Program(SWAPPED + USE_ONE) for _ in range(2)]
    assert [driver.indices(program.hear()) for program in programs] == [[0], [0]]


def test_gpu_allocators_interface(driver):
    def allocator(call):
        return says(f"from gpuclaim.compat.gpu_allocator import *\n{call}")

    def sees(call):
        return driver.indices(allocator(f"{call}; say(visible_gpus(False))"))

    holding("1")
    assert allocator("say(get_free_gpus(), get_memory_usage())") == [
        [1, 2, 3],
        {"0": 301, "1": 1, "2": 1, "3": 1},
    ]
    assert sees("use_gpu()") == [1]
    assert sees("use_gpu('AUTO', 2)") == sees("allocate(2)") == [1, 2]
    assert sees(f"use_gpu('3,{driver.uuids(1)}')") == [3, 1]
    assert sees("use_gpu('none')") == []
    assert "4 GPUs needed, 3 available" in allocator("say(failure(allocate, 4))")
    assert "-1 is not a whole number" in allocator("say(failure(allocate, -1))")
    driver.uninstall()
    assert allocator("say(get_free_gpus(), get_memory_usage())") == [None, None]
    assert "DriverError" in allocator("say(failure(allocate))")


def test_gpu_allocator_reads_an_inherited_list_in_pci_order(driver):
    program = """
        from gpuclaim.compat import gpu_allocator
        free = gpu_allocator.get_free_gpus()
        gpu_allocator.use_gpu()
        say(free, visible_gpus(False))
    """
    free, seen = says(program, env={"CUDA_VISIBLE_DEVICES": "0"})
    assert free == driver.indices(seen) == [0]
    assert gets(env={"CUDA_VISIBLE_DEVICES": "0"}) != [0]  # CUDA puts the fastest first.


def test_an_owner_that_a_script_makes_is_the_modules_too():
    program = """
owner = safe_gpu.GPUOwner(1, safe_gpu.PyCudaPlaceholder())
same = safe_gpu.gpu_owner is owner
safe_gpu.release_gpus()
say(same, gpuclaim.current())
"""
    assert says(SWAPPED + program) == [True, None]
