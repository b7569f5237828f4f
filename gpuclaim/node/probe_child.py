"""The process that talks to NVML for a Probe.

Each byte on standard input is a question, and is answered in JSON lines. "s" asks for a snapshot:
{"count": N}, then a {"gpu": [...], "instances": [...]} for each GPU in any order. "l" asks for
{"links": {...}}, and "v" for {"version": "..."}. "r" gets {"ready": true}, and leaves the driver
alone. Any of them may get {"error": [CAUSE, REMEDY]} instead, with "own_fault" if the driver is
not to blame.
"""

import contextlib
import importlib
import json
import os
import threading

from gpuclaim.base import children, files
from gpuclaim.base.errors import DriverError
from gpuclaim.base.text import describe_exception

_output = threading.Lock()


def _send(**message: object) -> None:
    with _output:
        files.write_all(1, json.dumps(message) + "\n")


def _answer(question: bytes) -> None:
    """Starts NVML, sends the answer to one question, and shuts NVML down again."""
    from gpuclaim.node.nvml import calls, snapshot

    def send_gpu(index: int) -> None:
        gpu, *instances = snapshot.read_gpu(index)
        _send(gpu=gpu, instances=instances)

    if question == b"r":
        _send(ready=True)
        return
    with calls.started() as count:
        if question == b"s":
            _send(count=count)
            # A thread each, so that one GPU that never answers does not hide the others.
            children.run_threads(send_gpu, range(count))
        elif question == b"l":
            from gpuclaim.node.nvml.figures import read_links

            _send(links=read_links(count))
        else:
            _send(version=calls.driver_version())


def serve() -> None:
    children.close_other_descriptors()
    # This loads pynvml ahead of the first question. Should it fail, the answer will say why.
    with contextlib.suppress(Exception):
        importlib.import_module("gpuclaim.node.nvml.snapshot")
    while question := os.read(0, 1):
        try:
            _answer(question)
        except DriverError as error:
            _send(error=[error.cause, error.remedy])
        except Exception as error:
            _send(error=[f"the GPU probe failed: {describe_exception(error)}"], own_fault=True)


if __name__ == "__main__":
    serve()
