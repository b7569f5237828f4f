"""The program that lab jobs run. It reports which GPUs its CUDA really sees.

usage: workload.py FOLDER [open] [hold] [grow=MIB] [work=N [on=HOST]] [seconds=N] [exit=N]

open       make a context on each of those GPUs
hold       run until the file FOLDER/go exists
grow=MIB   once the file FOLDER/grow exists, take that much more memory on the first
work=N     first keep the open GPUs busy for N seconds, or only those of one host
seconds=N  run for N seconds
exit=N     end with that status

The report is FOLDER/PID.json. A run that ends by itself also writes the time to FOLDER/PID.end.
One that gets no context writes that GPU and the time to FOLDER/PID.locked, and fails.
"""

import ctypes
import glob
import itertools
import json
import os
import sys
import time


def visible_gpus(make_contexts, folder=None):
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return []
    count, bus_id, bus_ids = ctypes.c_int(), ctypes.create_string_buffer(32), []
    if cuda.cuInit(0) == 0:
        cuda.cuDeviceGetCount(ctypes.byref(count))
    for device in range(count.value):
        cuda.cuDeviceGetPCIBusId(bus_id, len(bus_id), device)
        bus_ids.append(bus_id.value.decode())
        if make_contexts and cuda.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), device):
            if folder:
                publish(f"{folder}/{os.getpid()}.locked", [bus_ids[-1], time.monotonic()])
            sys.exit(f"locked out of {bus_ids[-1]}")
    return bus_ids


def visible_uuids():
    """Unlike bus ids, these tell MIG instances apart. They begin with neither GPU- nor MIG-."""
    answer, uuids = ctypes.create_string_buffer(16), []
    for device in range(len(visible_gpus(False))):
        ctypes.CDLL("libcuda.so.1").cuDeviceGetUuid_v2(answer, device)
        digits = answer.raw.hex()
        uuids.append("-".join(digits[a:b] for a, b in itertools.pairwise((0, 8, 12, 16, 20, 32))))
    return uuids


def allocate(mib):
    cuda, context = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    cuda.cuCtxSetCurrent(context)
    if cuda.cuMemAlloc_v2(ctypes.byref(ctypes.c_void_p()), ctypes.c_size_t(mib << 20)):
        sys.exit(f"CUDA_ERROR_OUT_OF_MEMORY: no room for {mib} MiB")


def work(seconds, host):
    """The simulated driver runs no kernels. It goes by the mode of each context's file."""
    is_here = host in (None, os.uname().nodename)
    contexts = glob.glob(f"/run/lab/node/contexts/*/{os.getpid()}") if is_here else []
    for mode, pause in ((0o755, seconds), (0o644, 0)):
        for path in contexts:
            os.chmod(path, mode)
        time.sleep(pause)


def publish(path, content):
    with open(f"{path}.draft", "w") as file:
        json.dump(content, file)
        os.fchmod(file.fileno(), 0o644)
    os.rename(f"{path}.draft", path)


def main(folder, *words):
    options = dict(word.partition("=")[::2] for word in words)
    report = {
        "bus_ids": visible_gpus("open" in options, folder),
        "uuids": visible_uuids(),
        "began": time.monotonic(),
    }
    report.update(pid=os.getpid(), host=os.uname().nodename, environment=dict(os.environ))
    publish(f"{folder}/{os.getpid()}.json", report)
    if "work" in options:
        work(float(options["work"]), options.get("on"))
    time.sleep(float(options.get("seconds", 0)))
    while "hold" in options and not os.path.exists(f"{folder}/go"):
        if "grow" in options and os.path.exists(f"{folder}/grow"):
            allocate(int(options.pop("grow")))
        time.sleep(0.03)
    publish(f"{folder}/{os.getpid()}.end", time.monotonic())
    if status := int(options.get("exit", 0)):
        sys.exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
