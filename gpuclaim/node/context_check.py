"""Tries to make a CUDA context on GPUs. Some give none, although NVML finds nothing wrong.

Each try is a process of its own, which runs this module. It prints the error, if there is one.
"""

import contextlib
import os
import resource
import sys
from collections.abc import Sequence

from gpuclaim.base import children, commands
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import DriverError
from gpuclaim.node import cuda
from gpuclaim.node.gpus import Gpu

_MODULE = "gpuclaim.node.context_check"


def errors(gpus: Sequence[Gpu], deadline: Deadline) -> dict[str, str]:
    """Returns CUDA's error for each GPU by UUID, or "" if it has made a context.

    A GPU is left out if the try proves nothing: it is full, taken or slow, or CUDA is missing.
    """
    found: dict[str, str] = {}

    def check(place: int) -> None:
        variables = {name: v for name, v in os.environ.items() if not name.startswith("CUDA_")}
        # With no such folder, CUDA goes round any MPS server.
        variables.update(CUDA_VISIBLE_DEVICES=gpus[place].uuid, CUDA_MPS_PIPE_DIRECTORY=os.devnull)
        with contextlib.suppress(DriverError):
            command = children.module_command(_MODULE)
            done = commands.run(command, variables, deadline, failure=DriverError)
            if not done.returncode:
                found[gpus[place].uuid] = done.stdout.strip()

    places = [n for n, gpu in enumerate(gpus) if not (gpu.exclusive and gpu.processes != ())]
    children.run_threads(check, places)
    return found


def _main() -> None:
    try:
        cuda.retain(0)
    except cuda.CudaError as error:
        # CUDA reserves a vast address space, and fails in several ways if that is limited.
        limits = map(resource.getrlimit, (resource.RLIMIT_AS, resource.RLIMIT_DATA))
        if error.may_be_callers_fault or any(soft != resource.RLIM_INFINITY for soft, _ in limits):
            sys.exit(1)
        print(error)


if __name__ == "__main__":
    _main()
