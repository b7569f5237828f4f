"""The pool, the workloads and the cupy back end on the real CuPy, with its kernels on the CPU."""

import subprocess
import sys

import numpy as np
import pytest

from tests.lab import demo
from tests.lab.rig import machine
from tests.lab.rig.build import CHECKOUT
from tests.lab.rig.driver import Driver, uniform_node
from tests.lab.rig.machine import ALICE, BIN, WORK, configure, run, wait_for
from tests.lab.rig.programs import Program, says

# A first run compiles about a hundred kernels.
pytestmark = [pytest.mark.cupy, pytest.mark.timeout(900)]
COMPILE_TIME = 800


@pytest.fixture(autouse=True)
def _real_cupy(driver):
    machine.install_cupy()


def workload(*words, gpus=4, **variables):
    command = [BIN / "python", "-m", "gpuclaim.workloads", "--gpus", str(gpus), *words]
    return run(*command, user=ALICE, env=variables, check=False, timeout=COMPILE_TIME)


def check_the_pools_hardware_tests(peer_access="1"):
    Driver(uniform_node(8))
    pytest_command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-W", "error"]
    done = run(
        *pytest_command,
        *("-m", "gpu and not large", "tests/hardware/test_pool.py"),
        cwd=CHECKOUT,
        env={"PYTHONPATH": str(machine.CUPY), "LAB_PEER_ACCESS": peer_access},
        timeout=COMPILE_TIME,
    )
    assert " passed" in done.stdout
    assert "skipped" not in done.stdout


@pytest.mark.parametrize("peer_access", ["0", "1"])
@pytest.mark.slow
def test_the_pools_hardware_tests_pass(peer_access):
    check_the_pools_hardware_tests(peer_access)


@pytest.mark.parametrize(("gpus", "peer_access"), [(2, "lossy"), (10, "1")])
def test_every_collective_is_right_where_direct_copies_will_not_do(gpus, peer_access):
    Driver(uniform_node(gpus))
    check = ["bandwidth", "--", "--size", "4K", "--repeats", "1"]
    done = workload(*check, gpus=gpus, LAB_PEER_ACCESS=peer_access)
    assert done.stdout.count(" ok\n") == 10, done.stderr
    assert done.returncode == (peer_access == "lossy")
    assert ("from GPU 0 to GPU 1 are lost" in done.stderr) == (peer_access == "lossy")


def test_kmeans_finds_the_centres_that_numpy_does():
    demo.write_points(WORK)
    for module in ("cupy", "numpy"):
        arguments = ["kmeans", "--", "points.npy", "-k", "3", "--out", f"{module}.npy"]
        done = workload("--array-module", module, *arguments)
        assert done.returncode == 0, done.stderr
    assert np.allclose(np.load(WORK / "cupy.npy"), np.load(WORK / "numpy.npy"), rtol=1e-12)


def test_bandwidth_finds_every_collective_right():
    done = workload("bandwidth", "--", "--size", "64K", "--repeats", "1")
    assert (done.returncode, done.stderr) == (0, "")
    assert [row.split()[-1] for row in done.stdout.splitlines()[2:]] == ["ok"] * 10


def test_a_submitted_workload_computes_on_the_gpus_that_its_job_was_given(system, driver):
    (WORK / "where.py").write_text(
        "def main(pool, args):\n"
        "    squares = pool.map(lambda part: part * part, pool.split(pool.xp.arange(4.0)))\n"
        "    print(pool.xp.__name__, pool.gather_host(squares).tolist())\n"
        "    print(*pool.map(lambda: pool.xp.cuda.Device().pci_bus_id))\n"
    )
    submit = ["gpuclaim", "submit", "--scheduler", system, "--gpus", "2", "--wait"]
    done = run(*submit, "--workload", "where:main", user=ALICE, timeout=COMPILE_TIME)
    *_, result, bus_ids = done.stdout.splitlines()
    assert result == "cupy [0.0, 1.0, 4.0, 9.0]"
    assert driver.indices(bus_ids.split()) == [0, 1]


def test_the_demo(new_cell, capsys):
    demo.main()
    printed = capsys.readouterr().out
    assert "waits while the demo has the fasteners lock" in printed
    assert printed.count("the pycuda holder of job") == 4
    assert "2 workers: converged" in printed
    assert np.allclose(sorted(np.load(WORK / "centres.npy").tolist()), demo.CENTRES, atol=0.1)


def test_the_cupy_holder_keeps_a_context_on_each_gpu(cell, driver):
    configure(holder="cupy")
    job = cell.submit("-l", "gpu=2", hold=True)
    wait_for(lambda: driver.in_use() == [0, 1], explain=job.explain)
    assert driver.pids(0) == driver.pids(1) == machine.holders()
    job.finish()
    assert "holder:" not in machine.text_of(machine.LOG)


def test_the_cupy_placeholder_is_an_array_on_each_gpu(driver):
    program = Program("""
        claim = gpuclaim.claim(2, include=[3, 1], placeholder="cupy")
        say([array.device.pci_bus_id for array in claim.placeholders])
        input()
    """)
    assert driver.indices(program.hear()) == [3, 1]
    assert driver.in_use() == [1, 3]


def test_the_lab_refuses_a_kernel_on_another_devices_stream():
    program = Program("""
        import cupy
        stream, kernel = cupy.cuda.Stream(), cupy.ElementwiseKernel("", "int8 y", "y = 1")
        with cupy.cuda.Device(1):
            kernel(cupy.empty(1, "i1"), stream=stream)
    """)
    assert machine.finish(program.process).returncode != 0
    assert "work for device 1 was put on a stream of device 0" in program.errors


def without(*libraries):
    """Variables under which CuPy looks for the real libraries, as on a node with only a driver."""
    for library in libraries:
        load = f"from cuda import pathfinder; pathfinder.load_nvidia_dynamic_lib({library!r})"
        if not subprocess.run([BIN / "python", "-c", load], capture_output=True).returncode:
            pytest.skip(f"this machine has {library}")
    return {"LAB_REAL_LIBRARIES": ",".join(libraries)}


@pytest.mark.parametrize(
    ("name", "libraries", "complaint"),
    [
        ("kmeans", ["nvrtc", "cublas"], "NVRTC or cuBLAS, so kernels and matrix products"),
        ("kmeans", ["cublas"], "cuBLAS, so matrix products"),
        ("bandwidth", ["nvrtc"], "NVRTC, so kernels"),
    ],
)
def test_a_workload_that_lacks_a_library_stops_with_one_line(name, libraries, complaint):
    done = workload(name, **without(*libraries))
    assert (done.returncode, done.stdout) == (1, "")
    (line,) = done.stderr.splitlines()
    assert line.startswith(f"gpuclaim: CuPy cannot use {complaint} will fail; install gpuclaim's")


def test_bandwidth_needs_no_cublas():
    done = workload("bandwidth", "--", "--size", "4K", "--repeats", "1", **without("cublas"))
    assert done.returncode == 0
    assert done.stdout.count(" ok\n") == 10


def test_a_pool_without_the_libraries_says_so_and_still_copies():
    program = Program(
        """
        import numpy
        from gpuclaim.pool import ThreadPool
        say([copy.get().tolist() for copy in ThreadPool(2).bcast(numpy.ones(1))])
        """,
        env=without("nvrtc", "cublas"),
    )
    assert program.hear() == [[1.0], [1.0]]
    (line,) = program.errors.splitlines()
    assert "CuPy cannot use NVRTC or cuBLAS" in line


def test_without_a_driver_the_pool_says_that_it_sees_no_gpu(driver):
    driver.unload()
    error = says("from gpuclaim.pool import ThreadPool; say(failure(ThreadPool))")
    assert error.startswith("DriverError: CuPy sees no GPU: cudaErrorNoDevice")
