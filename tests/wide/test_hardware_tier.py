"""`make hardware` in the lab, which has no network and only the simulated driver."""

import re
import sys

import pytest

from tests.lab.rig.build import CACHE, CHECKOUT
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.machine import BIN, WORK, run
from tests.lab.rig.runs import outsider

pytestmark = [pytest.mark.timeout(900), pytest.mark.usefixtures("driver")]


def make_hardware(python, *options, **variables):
    options = [f"--wheels={CACHE}/wheels", f"--environment={WORK}/hardware", *options]
    make = ["make", "-C", CHECKOUT, "hardware", f"PYTHON={python}", f"ARGS={' '.join(options)}"]
    return run(*make, env={"MAKEFLAGS": "", **variables}, check=False, timeout=800)


def host_with(*packages):
    """Returns the interpreter of a new environment that has only these packages."""
    run(sys.executable, "-m", "venv", "--without-pip", WORK / "host")
    (folder,) = WORK.glob("host/lib/*/site-packages")
    for package in packages:
        (folder / package.name).symlink_to(package)
    return WORK / "host/bin/python"


def skipped(output):
    return set(re.findall(r"(?m)^SKIPPED \[\d+\] \S+ (.*)", output))


def test_it_installs_from_the_wheels_and_names_what_it_skips():
    done = make_hardware(host_with())
    assert done.returncode == 0, done.stdout + done.stderr
    assert skipped(done.stdout) >= {
        f"{name} is not installed" for name in ("pycuda", "torch", "cupy", "tensorflow")
    }
    assert "driver: listed after" in done.stdout


def test_it_uses_the_hosts_own_packages_and_only_the_free_gpus():
    driver = Driver(uniform_node(4))
    outsider(driver, 0)
    driver.change(0, context_ms=3_600_000)  # A context on the busy GPU would stall the tests.
    (lab,) = BIN.parent.glob("lib/*/site-packages")
    cupy = (CACHE / "cupy/packages").iterdir()
    host = host_with(*cupy, *lab.glob("pycuda*"), *lab.glob("numpy*"))
    done = make_hardware(host, "-m 'gpu and not large'", CUDA_VISIBLE_DEVICES="0,1,2")
    assert done.returncode == 0, done.stdout + done.stderr
    assert "pycuda: listed after" in done.stdout
    assert "cupy: listed after" in done.stdout
    assert "workers (0, 1, 0, 1, 0, 1, 0, 1)" in done.stdout


def test_the_hosts_cupy_still_finds_the_libraries_beside_it():
    host = host_with(*(CACHE / "cupy-cuda13x/packages").iterdir())
    make_hardware(host, "-k repeated_index")
    program = "import cupy, gpuclaim.pool.libraries as libraries; print(libraries.missing(cupy))"
    real = {"LAB_REAL_LIBRARIES": "nvrtc,cublas", "CUPY_CACHE_IN_MEMORY": "1"}
    assert run(WORK / "hardware/bin/python", "-c", program, env=real).stdout == "{}\n"


def test_without_a_driver_it_fails_and_says_why(driver):
    driver.unload()
    done = make_hardware(sys.executable)
    assert done.returncode != 0
    assert "the NVIDIA driver is not loaded" in done.stderr
