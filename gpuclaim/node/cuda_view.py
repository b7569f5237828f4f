"""Asks CUDA which GPUs it sees. A child process asks, so that CUDA stays unstarted in this one."""

import json
import os
import sys
import time
from collections.abc import Mapping
from typing import NamedTuple

from gpuclaim.base import children, commands
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import DriverError
from gpuclaim.node import cuda
from gpuclaim.node.gpus import Identity

MODULE = "gpuclaim.node.cuda_view"
_WITH_CONTEXT = "--with-context"


class CudaView(NamedTuple):
    """The GPUs that CUDA sees, and how long it took to start."""

    devices: list[Identity]
    """In CUDA's order."""
    start_seconds: float
    context_seconds: float | None
    """How long a context on the first device took, if one was asked for."""


def ask(environment: Mapping[str, str], deadline: Deadline, with_context: bool = False) -> CudaView:
    """Starts CUDA with `environment` added to this process's own."""
    command = children.module_command(MODULE, *([_WITH_CONTEXT] if with_context else []))
    variables = {**os.environ, **environment}
    done = commands.run(command, variables, deadline, failure=DriverError, name="CUDA")
    if done.returncode:
        raise DriverError(done.stderr.strip() or f"CUDA crashed with status {done.returncode}")
    return decode(done.stdout.splitlines()[-1])


def decode(line: str) -> CudaView:
    """Reads what this module prints when it is run as a program."""
    devices, *seconds = json.loads(line)
    return CudaView([Identity(*device) for device in devices], *seconds)


def _look(with_context: bool) -> CudaView:
    began = time.perf_counter()
    count = cuda.start()
    start_seconds, context_seconds = time.perf_counter() - began, None
    if with_context and count:
        began = time.perf_counter()
        cuda.retain(0)
        context_seconds = time.perf_counter() - began
    return CudaView(list(map(cuda.identify, range(count))), start_seconds, context_seconds)


if __name__ == "__main__":
    try:
        print(json.dumps(_look(_WITH_CONTEXT in sys.argv)))
    except DriverError as error:
        sys.exit(str(error))
