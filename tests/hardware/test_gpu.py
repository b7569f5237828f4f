"""The probe, the hooks and every back end on a real GPU, with no scheduler. -s shows figures.

The hooks need root, since they keep their ledger in /run/gpuclaim. No setting of a GPU is changed.
"""

import contextlib
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

import pytest

from gpuclaim import config
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.paths import RUNTIME_FOLDER
from gpuclaim.claims.user_ledger import UserLedger
from gpuclaim.compat import safe_gpu
from gpuclaim.node import cuda_view
from gpuclaim.node.probe import Probe
from gpuclaim.status import collect
from tests.lab.rig.machine import wait_for

pytestmark = pytest.mark.gpu
BIN = Path(sysconfig.get_path("scripts"))
QSTAT = """#!/bin/sh
echo '<djob_info><JB_owner>root</JB_owner><JB_hard_resource_list><CE_name>gpu</CE_name>'
echo '<CE_doubleval>1</CE_doubleval><CE_consumable>2</CE_consumable></JB_hard_resource_list>'
echo '</djob_info>'
"""


@pytest.fixture
def gpu():
    """The first GPU that could be claimed. The last test's processes may take a moment to go."""
    first, *_ = wait_for(safe_gpu.get_free_gpus, 15)
    return collect()["gpus"][first]


@pytest.fixture(scope="module")
def _listed_processes():
    """A sandbox may hide them."""
    program = "import gpuclaim; gpuclaim.claim(); print('claimed', flush=True); input()"
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", program], stdin=pipe, stdout=pipe) as claimant:
        assert claimant.stdout.readline() == b"claimed\n"
        try:
            wait_for(lambda: any(g["claims"] and g["processes"] for g in collect()["gpus"]), 10)
        except TimeoutError:
            pytest.skip("the driver lists no processes here")
        finally:
            claimant.kill()


needs_listed_processes = pytest.mark.usefixtures("_listed_processes")


def now(gpu):
    return collect()["gpus"][gpu["index"]]


def newcomers(gpu):
    """The processes that have come since `gpu` was read. A desktop's were there before."""
    earlier = [process["pid"] for process in gpu["processes"]]
    return [process for process in now(gpu)["processes"] if process["pid"] not in earlier]


def sees(**variables):
    return [device.uuid for device in cuda_view.ask(variables, Deadline(60)).devices]


def require(backend):
    if backend != "driver" and not importlib.util.find_spec(backend):
        pytest.skip(f"{backend} is not installed")


def test_the_probe_and_cuda_agree_on_the_order():
    with Probe() as probe:
        probe.snapshot(Deadline(60))
        began = time.perf_counter()
        node = probe.snapshot(Deadline(60))
        print(
            f"\nOne snapshot of {len(node)} x {node[0].model}: {time.perf_counter() - began:.3f} s"
        )
    everything = ",".join(str(gpu.number) for gpu in node)
    uuids = [gpu.uuid for gpu in node]
    assert sees(CUDA_DEVICE_ORDER="PCI_BUS_ID", CUDA_VISIBLE_DEVICES=everything) == uuids
    assert sees(CUDA_VISIBLE_DEVICES=uuids[-1][:14]) == uuids[-1:]
    assert sees(CUDA_VISIBLE_DEVICES="") == []


def test_nvml_and_cuda_agree_on_the_capability_and_a_claim_goes_by_it(gpu):
    program = """if True:
        import ctypes
        cuda, major, minor = ctypes.CDLL("libcuda.so.1"), ctypes.c_int(), ctypes.c_int()
        assert cuda.cuInit(0) == 0
        for answer, attribute in ((major, 75), (minor, 76)):  # COMPUTE_CAPABILITY_MAJOR and _MINOR
            assert cuda.cuDeviceGetAttribute(ctypes.byref(answer), attribute, 0) == 0
        print(f"{major.value}.{minor.value}")
    """

    def run_with(least):
        options = [f"--include={gpu['uuid']}", f"--min-capability={least}", "--holder=none"]
        command = [BIN / "gpuclaim", "run", *options, "--", sys.executable, "-c", program]
        return subprocess.run(command, capture_output=True, text=True)

    own = gpu["compute_capability"]
    assert f"its compute capability is only {own}" in run_with(f"{float(own) + 0.1:.1f}").stderr
    assert run_with(own).stdout == f"{own}\n"


def test_a_repeated_index_shows_no_gpu():
    assert sees(CUDA_VISIBLE_DEVICES="0,0") == []


@needs_listed_processes
def test_the_doctor_finds_no_fault(gpu):
    command = [BIN / "gpuclaim", "doctor", "--hardware", "--scheduler", "local"]
    print()
    assert subprocess.run(command).returncode == 0


def test_the_address_space_that_a_context_needs(gpu):
    """Grid Engine's h_vmem sets this limit."""
    program = [sys.executable, "-m", cuda_view.MODULE, "--with-context"]

    def works(gib):
        command = ["sh", "-c", f'ulimit -v {gib << 20} && exec "$@"', "sh", *program]
        environment = {**os.environ, "CUDA_VISIBLE_DEVICES": gpu["uuid"]}
        done = subprocess.run(command, env=environment, capture_output=True)
        return done.returncode == 0 and bool(cuda_view.decode(done.stdout).devices)

    least = next(filter(works, (1 << power for power in range(12))), None)
    assert least
    print(f"\nA context works under ulimit -v of {least} GiB, the least power of two that does")


@needs_listed_processes
@pytest.mark.parametrize("backend", ["driver", "pycuda", "torch", "cupy"])
def test_a_holder_shows_on_its_gpu_and_leaves(gpu, backend):
    require(backend)
    began = time.perf_counter()
    options = ["--holder", backend, "--include", gpu["uuid"]]
    with subprocess.Popen([BIN / "gpuclaim", "run", *options, "cat"], stdin=subprocess.PIPE):
        (listed,) = wait_for(lambda: newcomers(gpu))
        started = time.perf_counter() - began
        (claim,) = (claim for claim in UserLedger().live() if gpu["uuid"] in claim.uuids)
        holder = UserLedger().holder_of(claim).pid
        resident = Path(f"/proc/{holder}/status").read_text().partition("VmRSS:")[2].split()[0]
        notes = UserLedger().log_of(claim)
        wait_for(lambda: UserLedger().usage_of(claim)[gpu["uuid"]].peak_memory_mib)
        used, began = now(gpu)["memory_used_mib"] - gpu["memory_used_mib"], time.perf_counter()
        os.kill(holder, signal.SIGKILL)
        wait_for(lambda: not newcomers(gpu))
    print(
        f"\n{backend}: listed after {started:.2f} s as pid {listed['pid']} (really {holder}), "
        f"{used} MiB on the GPU, {resident} kB on the host, "
        f"unlisted {time.perf_counter() - began:.2f} s after SIGKILL"
    )
    assert notes == ""
    wait_for(lambda: now(gpu)["state"] == "free")


@needs_listed_processes
@pytest.mark.parametrize("backend", ["driver", "pycuda", "torch", "cupy", "tensorflow"])
def test_a_placeholder_in_the_calling_process(gpu, backend):
    require(backend)
    program = (
        f"import gpuclaim, gpuclaim.status; gpuclaim.claim(placeholder={backend!r}); "
        f"print(len(gpuclaim.status.collect()['gpus'][{gpu['index']}]['processes']))"
    )
    listed = subprocess.check_output([sys.executable, "-c", program], text=True).split()[-1]
    assert int(listed) == len(gpu["processes"]) + 1


@contextlib.contextmanager
def stand_in_shepherd(folder):
    """A shell with the shepherd's name, folder and variables, which runs the lines it is sent."""
    spool, qstat = folder / "1.1", folder / "bin/test/qstat"
    for path in (spool, qstat.parent):
        path.mkdir(parents=True)
    settings = "add_grp_id=0 job_owner=root host=node queue=all.q host_slots=1 acct_project=none"
    (spool / "config").write_text("".join(f"{line}\n" for line in settings.split()))
    (spool / "environment").write_text("SGE_ARCH=test\n")
    qstat.write_text(QSTAT)
    qstat.chmod(0o755)
    shell, pipe = shutil.copy("/bin/sh", folder / "sge_shepherd"), subprocess.PIPE
    environment = {"SGE_ROOT": str(folder)}
    with subprocess.Popen(
        shell, cwd=spool, env=environment, stdin=pipe, stdout=pipe, text=True
    ) as shepherd:

        def run_hook(name):
            print(f"{BIN}/gpuclaim-{name}; echo $?", file=shepherd.stdin, flush=True)
            return int(shepherd.stdout.readline())

        yield run_hook, spool / "environment"


def test_the_prolog_and_the_epilog(gpu, tmp_path):
    if os.geteuid() or os.path.exists(RUNTIME_FOLDER) or os.path.exists(config.PATH):
        pytest.skip("needs root, on a machine where gpuclaim is not in service")
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        pytest.skip("the prolog would not keep to CUDA_VISIBLE_DEVICES")
    load = [sys.executable, "-c", "import ctypes; ctypes.CDLL('libnvidia-ml.so.1')"]
    if subprocess.run(load, env={}, capture_output=True).returncode:
        pytest.skip("the hooks ignore LD_LIBRARY_PATH, and ldconfig does not know the driver")
    try:
        with stand_in_shepherd(tmp_path) as (run_hook, environment):
            began = time.perf_counter()
            assert run_hook("prolog") == 0
            print(f"\nThe prolog took {time.perf_counter() - began:.3f} s")
            variables = dict(line.split("=") for line in environment.read_text().splitlines())
            assert sees(**variables) == [gpu["uuid"]]
            assert (now(gpu)["state"], run_hook("epilog")) == ("claimed", 0)
            wait_for(lambda: now(gpu)["state"] == "free")
        print(json.loads(Path("/var/lib/gpuclaim/history.jsonl").read_text().splitlines()[-1]))
    finally:
        shutil.rmtree(RUNTIME_FOLDER, ignore_errors=True)
