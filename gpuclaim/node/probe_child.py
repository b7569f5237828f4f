"""The process that talks to NVML for a Probe.

Each byte on standard input is a question, and is answered in JSON lines. "s" asks for a snapshot:
{"count": N}, then a {"gpu": [...]} for each GPU in any order. "l" asks for {"links": {...}}.
Either may get {"error": "..."} instead.
"""

import json
import os
import threading

from gpuclaim.base import commands, files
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


def _send_links() -> None:
    with nvml.started() as count:
        _send(links=nvml.read_links(count))


def serve() -> None:
    threading.stack_size(_STACK_SIZE)
    commands.close_other_descriptors()
    while question := os.read(0, 1):
        try:
            _send_snapshot() if question == b"s" else _send_links()
        except DriverError as error:
            _send(error=str(error))
        except Exception as error:
            _send(error=f"the GPU probe failed: {error!r}")


if __name__ == "__main__":
    serve()
