"""The torch holder, its placeholder and the safe-gpu swap, on PyTorch's real CUDA build."""

from pathlib import Path

import pytest

from tests.lab.rig import machine
from tests.lab.rig.build import CACHE
from tests.lab.rig.driver import EXCLUSIVE_PROCESS
from tests.lab.rig.helpers import held_job, with_packages
from tests.lab.rig.machine import LOG, configure, run, text_of, wait_for
from tests.lab.rig.programs import Program, gpuclaim_run, says
from tests.lab.rig.runs import outsider


@pytest.fixture
def _cuda_build(driver):
    with with_packages(CACHE / "torch-cuda/packages"):
        yield


on_cuda_build = pytest.mark.usefixtures("_cuda_build")


def has_torch(pid):
    return "libtorch_cuda.so" in Path(f"/proc/{pid}/maps").read_text()


def doctor():
    configure(holder="torch")
    return run("gpuclaim", "doctor", "--scheduler=local", check=False)


@on_cuda_build
def test_a_jobs_holder_is_on_its_gpus_and_leaves_with_it(cell, driver):
    configure(holder="torch")
    job = held_job(cell, driver)
    (holder,) = machine.holders()
    assert driver.pids(0) == driver.pids(1) == [holder]
    assert has_torch(holder)
    job.finish()
    assert driver.in_use() == []
    assert "holder:" not in text_of(LOG)


@on_cuda_build
def test_the_holder_drops_a_gpu_that_turns_exclusive(driver):
    gpuclaim_run("-n", "2", "--include", "3,1", "--holder", "torch").started()
    wait_for(lambda: driver.in_use() == [1, 3])
    assert has_torch(*machine.holders())
    driver.change(3, compute_mode=EXCLUSIVE_PROCESS)
    wait_for(lambda: driver.in_use() == [1])


@on_cuda_build
def test_the_placeholder_is_a_tensor_on_each_claimed_gpu(driver):
    outsider(driver, 0)
    program = Program("""
        import torch
        claim = gpuclaim.claim(2, placeholder="torch")
        uuids = [f"GPU-{torch.cuda.get_device_properties(n).uuid}" for n in (0, 1)]
        say([str(tensor.device) for tensor in claim.placeholders], ",".join(uuids))
        say(torch.tensor([1.0, 2.0]).to("cuda:1").cpu().tolist()); input()
    """)
    assert program.hear() == [["cuda:0", "cuda:1"], driver.uuids(1, 2)]
    assert program.hear() == [1, 2]
    assert driver.pids(1) == driver.pids(2) == [program.pid]
    assert program.errors == ""


@on_cuda_build
def test_a_claim_may_follow_device_count_but_not_is_available():
    counted = """
        import torch
        say(torch.cuda.device_count(), gpuclaim.claim(placeholder="torch").indices)
    """
    assert says(counted) == [4, [0]]
    started = "import torch; torch.cuda.is_available(); say(failure(gpuclaim.claim))"
    assert "CUDA has already started" in says(started)


@on_cuda_build
def test_the_safe_gpu_swap_with_its_default_placeholder(driver):
    outsider(driver, 0)
    program = Program("""
        from gpuclaim.compat import safe_gpu
        safe_gpu.claim_gpus(2)
        owner = safe_gpu.gpu_owner
        say(owner.devices_taken, [str(tensor.device) for tensor in owner.placeholders]); input()
        safe_gpu.release_gpus()
    """)
    assert program.hear() == [[1, 2], ["cuda:0", "cuda:1"]]
    assert driver.pids(1) == driver.pids(2) == [program.pid]
    program.go_on()
    assert (machine.finish(program.process).returncode, program.errors) == (0, "")


@on_cuda_build
def test_the_doctor_passes_the_cuda_build():
    done = doctor()
    assert done.returncode == 0
    assert "holder: torch\n" in done.stdout


@pytest.mark.parametrize("busy", [(), (0, 1, 2, 3)], ids=["free GPUs", "none free"])
def test_the_doctor_faults_a_build_that_can_make_no_context(driver, busy):
    """This is a CPU build, or else one whose real runtime cannot start on the simulated driver."""
    if busy:
        outsider(driver, *busy)
    with with_packages(*CACHE.glob("torch/lib/*/site-packages")):
        done = doctor()
    assert done.returncode == 1
    assert "fault   holder: torch cannot" in done.stdout
    assert "No module named" not in done.stdout
