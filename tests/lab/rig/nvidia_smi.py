"""A stand-in for nvidia-smi, with just what safe-gpu asks of it. It counts in NVML's order."""

import sys

import pynvml

pynvml.nvmlInit()
handles = [pynvml.nvmlDeviceGetHandleByIndex(n) for n in range(pynvml.nvmlDeviceGetCount())]
question = sys.argv[-1]
if question == "-q":
    print(f"Attached GPUs : {len(handles)}")
for index, handle in enumerate(handles):
    bus_id = pynvml.nvmlDeviceGetPciInfo(handle).busId
    if question == "-q":
        print(f"GPU {bus_id}\n    Display Mode : Disabled")
    elif question == "--query-gpu=index,gpu_bus_id":
        print(f"{index}, {bus_id}")
    elif question == "--query-compute-apps=pid,gpu_bus_id":
        for process in pynvml.nvmlDeviceGetComputeRunningProcesses(handle):
            print(f"{process.pid}, {bus_id}")
    else:
        sys.exit(f"not simulated: {question}")
