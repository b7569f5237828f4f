"""The program that lab jobs run. It reports which GPUs its CUDA really sees.

usage: workload.py FOLDER [open] [hold] [seconds=N]

open       make a context on each of those GPUs
hold       run until the file FOLDER/go exists
seconds=N  run for N seconds

The report is FOLDER/PID.json. A run that ends by itself also writes the time to FOLDER/PID.end.
"""

import ctypes
import json
import os
import sys
import time


def visible_gpus(make_contexts):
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
            sys.exit(f"locked out of {bus_ids[-1]}")
    return bus_ids


def publish(path, content):
    with open(f"{path}.draft", "w") as file:
        json.dump(content, file)
        os.fchmod(file.fileno(), 0o644)
    os.rename(f"{path}.draft", path)


def main(folder, *words):
    options = dict(word.partition("=")[::2] for word in words)
    report = {"bus_ids": visible_gpus("open" in options), "began": time.monotonic()}
    report.update(pid=os.getpid(), host=os.uname().nodename, environment=dict(os.environ))
    publish(f"{folder}/{os.getpid()}.json", report)
    time.sleep(float(options.get("seconds", 0)))
    while "hold" in options and not os.path.exists(f"{folder}/go"):
        time.sleep(0.03)
    publish(f"{folder}/{os.getpid()}.end", time.monotonic())


if __name__ == "__main__":
    main(*sys.argv[1:])
