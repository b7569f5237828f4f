"""Snapshots made by hand."""

from gpuclaim.node.gpus import Gpu

GIB = 1 << 30


def gpu(number, **details):
    idle = {"memory_total": 16 * GIB, "memory_used": 0, "memory_free": 16 * GIB, "processes": ()}
    identity = {"uuid": f"GPU-{number:02x}aa", "bus_id": f"0000:{number + 16:02X}:00.0"}
    return Gpu(number, **{**identity, **idle, "explained_memory": 0, **details})


def node(count):
    return [gpu(number) for number in range(count)]
