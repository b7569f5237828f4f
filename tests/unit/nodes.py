"""Snapshots made by hand."""

import contextlib

from gpuclaim.node.gpus import Gpu, GpuProcess

GIB = 1 << 30
NO_SUCH_PID = 5_000_000


def gpu(number, **details):
    idle = {"memory_total": 16 * GIB, "memory_used": 0, "memory_free": 16 * GIB, "processes": ()}
    identity = {"uuid": f"GPU-{number:02x}aa", "bus_id": f"0000:{number + 16:02X}:00.0"}
    return Gpu(number, **{**identity, **idle, "explained_memory": 0, **details})


def node(count):
    return [gpu(number) for number in range(count)]


def busy(number, used=GIB, **details):
    """A GPU on which a process works without a claim."""
    memory = {"memory_used": used, "memory_free": 16 * GIB - used}
    return gpu(number, processes=(GpuProcess(NO_SUCH_PID, used),), **memory, **details)


def uuids(*numbers):
    return tuple(gpu(number).uuid for number in numbers)


class FakeProbe(contextlib.AbstractContextManager):
    """Answers with `gpus`, or raises them if they are an error."""

    def __init__(self, gpus):
        self.gpus = gpus

    def __exit__(self, *_):
        pass

    def snapshot(self, deadline, only=()):
        if isinstance(self.gpus, Exception):
            raise self.gpus
        return self.gpus
