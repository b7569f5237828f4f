"""The process that talks to NVML for a Probe.

Each line on standard input asks for one snapshot. The answer is JSON lines: {"count": N} and then
a {"gpu": [...]} for each GPU, in any order, or else {"error": "..."}.
"""

import json
import os
import threading

from gpuclaim.base import files
from gpuclaim.base.errors import DriverError
from gpuclaim.node import nvml

# Grid Engine can set the stack limit, and so each thread's default stack, to all of h_vmem.
_STACK_SIZE = 1 << 20
_output = threading.Lock()


def _send(**message: object) -> None:
    with _output:
        files.write_all(1, json.dumps(message) + "\n")


def _send_gpu(index: int) -> None:
    _send(gpu=nvml.read_gpu(index))


def _send_snapshot() -> None:
    with nvml.started() as count:
        _send(count=count)
        # A thread each, so that one GPU that never answers does not hide the others.
        threads = [threading.Thread(target=_send_gpu, args=(index,)) for index in range(count)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()


def serve() -> None:
    threading.stack_size(_STACK_SIZE)
    while os.read(0, 1):
        try:
            _send_snapshot()
        except DriverError as error:
            _send(error=str(error))
        except Exception as error:
            _send(error=f"the GPU probe failed: {error!r}")


if __name__ == "__main__":
    serve()
