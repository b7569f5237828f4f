"""What a monitor needs of a real driver: events, the recovery action, and its own samples."""

import os
import subprocess
import sys
import time

import pynvml
import pytest

from gpuclaim.base.deadline import Deadline
from gpuclaim.compat import safe_gpu
from gpuclaim.node import context_check
from gpuclaim.node.gpus import cards
from gpuclaim.node.nvml.monitor import watching
from gpuclaim.node.probe import take_snapshot
from tests.lab.rig.machine import wait_for

pytestmark = pytest.mark.gpu
# It writes to address 0. That raises an Xid for its own context, and does the GPU no harm.
BAD_KERNEL = """
import ctypes, sys
cuda = ctypes.CDLL("libcuda.so.1")
context, module, kernel = ctypes.c_void_p(), ctypes.c_void_p(), ctypes.c_void_p()
source = b'''.version 6.0
.target sm_50
.address_size 64
.entry bad() { .reg .u64 a; .reg .u32 v; mov.u64 a, 0; mov.u32 v, 1; st.global.u32 [a], v; ret; }
'''
assert not cuda.cuInit(0) and not cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
assert not cuda.cuCtxSetCurrent(context)
if cuda.cuModuleLoadData(ctypes.byref(module), source):
    sys.exit(77)
assert not cuda.cuModuleGetFunction(ctypes.byref(kernel), module, b"bad")
assert not cuda.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, None, None, None)
assert cuda.cuCtxSynchronize()
"""


@pytest.fixture
def gpu():
    first, *_ = wait_for(safe_gpu.get_free_gpus, 15)
    return cards(take_snapshot(60))[first]


@pytest.fixture
def watched(gpu):
    with watching({gpu.uuid: gpu.bus_id}) as gpus:
        yield gpus[gpu.uuid]


def test_a_sound_gpu_has_no_recovery_action_and_gives_a_context(gpu, watched):
    assert watched.errors_and_fault()[1] is None
    assert context_check.errors([gpu], Deadline(60)) == {gpu.uuid: ""}
    handle = pynvml.nvmlDeviceGetHandleByPciBusId(gpu.bus_id)
    (field,) = pynvml.nvmlDeviceGetFieldValues(handle, [230])
    if int(pynvml.nvmlSystemGetDriverVersion().partition(".")[0]) >= 565:
        assert (field.nvmlReturn, field.value.uiVal) == (pynvml.NVML_SUCCESS, 0)
    else:
        assert field.nvmlReturn != pynvml.NVML_SUCCESS


def test_a_sample_of_a_quiet_gpu_shows_no_xid_and_no_work(watched):
    assert watched.listen()
    wait_for(lambda: watched.load()[0::3] == (0, False), 15)
    began = time.process_time()
    for _ in range(20):
        watched.load(), watched.processes(), watched.errors_and_fault()
        assert watched.new_xids() == []
    print(f"\nOne sample of one GPU takes {50 * (time.process_time() - began):.2f} ms of CPU")


def test_a_bad_kernel_raises_an_xid_and_leaves_the_gpu_in_service(gpu, watched):
    assert watched.listen()
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": gpu.uuid}
    status = subprocess.run([sys.executable, "-c", BAD_KERNEL], env=environment).returncode
    if status == 77:
        pytest.skip("this driver loads no kernels")
    assert status == 0
    assert set(wait_for(watched.new_xids, 15)) <= {13, 31, 43}
    assert watched.errors_and_fault()[1] is None
