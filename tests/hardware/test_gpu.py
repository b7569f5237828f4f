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
from gpuclaim.claims.ledger import HOOKS_FOLDER
from gpuclaim.claims.shared_ledger import SharedLedger
from gpuclaim.node.probe import Probe
from gpuclaim.status import collect
from tests.lab.rig.machine import wait_for

pytestmark = pytest.mark.gpu
BIN = Path(sysconfig.get_path("scripts"))
SEES = [sys.executable, "-m", "gpuclaim.node.cuda"]
QSTAT = """#!/bin/sh
echo '<djob_info><JB_owner>root</JB_owner><JB_hard_resource_list><CE_name>gpu</CE_name>'
echo '<CE_doubleval>1</CE_doubleval><CE_consumable>2</CE_consumable></JB_hard_resource_list>'
echo '</djob_info>'
"""


@pytest.fixture
def gpu():
    """The first free GPU."""
    return wait_for(lambda: next((g for g in collect()["gpus"] if g["state"] == "free"), None))


def now(gpu):
    return collect()["gpus"][gpu["index"]]


def sees(**variables):
    return subprocess.check_output(SEES, env={**os.environ, **variables}, text=True).split()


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
    assert [gpu.bus_id for gpu in node] == sees(CUDA_DEVICE_ORDER="PCI_BUS_ID")
    assert sees(CUDA_VISIBLE_DEVICES=node[-1].uuid[:14]) == [node[-1].bus_id]
    assert sees(CUDA_VISIBLE_DEVICES="0,0") == sees(CUDA_VISIBLE_DEVICES="") == []


@pytest.mark.parametrize("backend", ["driver", "pycuda", "torch", "cupy"])
def test_a_holder_shows_on_its_gpu_and_leaves(gpu, backend):
    require(backend)
    began = time.perf_counter()
    options = ["--holder", backend, "--include", gpu["uuid"]]
    with subprocess.Popen([BIN / "gpuclaim", "run", *options, "cat"], stdin=subprocess.PIPE):
        (listed,) = wait_for(lambda: now(gpu)["processes"])
        started = time.perf_counter() - began
        (claim,) = SharedLedger().live()
        holder = SharedLedger().holder_of(claim).pid
        resident = Path(f"/proc/{holder}/status").read_text().partition("VmRSS:")[2].split()[0]
        assert SharedLedger().read_part("notes", claim) == b""
        wait_for(lambda: SharedLedger().usage_of(claim)[gpu["uuid"]].peak_memory_mib)
        used, began = now(gpu)["memory_used_mib"] - gpu["memory_used_mib"], time.perf_counter()
        os.kill(holder, signal.SIGKILL)
        wait_for(lambda: not now(gpu)["processes"])
    print(
        f"\n{backend}: listed after {started:.2f} s as pid {listed['pid']} (really {holder}), "
        f"{used} MiB on the GPU, {resident} kB on the host, "
        f"unlisted {time.perf_counter() - began:.2f} s after SIGKILL"
    )
    wait_for(lambda: now(gpu)["state"] == "free")


@pytest.mark.parametrize("backend", ["driver", "pycuda", "torch", "cupy", "tensorflow"])
def test_a_placeholder_in_the_calling_process(gpu, backend):
    require(backend)
    program = (
        f"import gpuclaim, gpuclaim.status; gpuclaim.claim(placeholder={backend!r}); "
        f"print(len(gpuclaim.status.collect()['gpus'][{gpu['index']}]['processes']))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).split()[-1] == "1"


@contextlib.contextmanager
def stand_in_shepherd(folder):
    """A shell with the shepherd's name, folder and variables, which runs the lines it is sent."""
    spool, qstat = folder / "1.1", folder / "bin/test/qstat"
    for path in (spool, qstat.parent):
        path.mkdir(parents=True)
    (spool / "config").write_text("add_grp_id=0\njob_owner=root\n")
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
    if os.geteuid() or os.path.exists(HOOKS_FOLDER) or os.path.exists(config.PATH):
        pytest.skip("needs root, on a machine where gpuclaim is not in service")
    try:
        with stand_in_shepherd(tmp_path) as (run_hook, environment):
            began = time.perf_counter()
            assert run_hook("prolog") == 0
            print(f"\nThe prolog took {time.perf_counter() - began:.3f} s")
            variables = dict(line.split("=") for line in environment.read_text().splitlines())
            assert sees(**variables) == [gpu["bus_id"]]
            wait_for(lambda: now(gpu)["processes"])
            assert (now(gpu)["state"], run_hook("epilog")) == ("claimed", 0)
            wait_for(lambda: now(gpu)["state"] == "free")
        print(json.loads(Path("/var/lib/gpuclaim/history.jsonl").read_text().splitlines()[-1]))
    finally:
        shutil.rmtree(HOOKS_FOLDER, ignore_errors=True)
