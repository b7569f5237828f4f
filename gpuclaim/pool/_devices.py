"""What the pool needs of an array module, and how NumPy provides it."""

import contextlib
import os
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias

import numpy as np

# CuPy may be absent, so its types cannot be named.
Array: TypeAlias = Any
Event: TypeAlias = Any


class Stream(Protocol):
    """A queue of work on one device, with the methods of CuPy's streams."""

    def record(self) -> Event: ...
    def wait_event(self, event: Event) -> None: ...
    def synchronize(self) -> None: ...


class Devices(Protocol):
    """The devices of one array module, and the copies between them and the host.

    Streams and copies belong to the current device; copies go on its current stream.
    """

    xp: Any
    noun: str
    count: int
    lossy_links: list[tuple[int, int]]
    """Each sender and receiver between which a direct copy has been found to vanish."""

    def current(self) -> int: ...
    def select(self, device: int) -> None: ...
    def new_stream(self) -> Stream: ...
    def current_stream(self) -> Stream: ...
    def share_memory(self, one: int, other: int) -> bool:
        """Returns whether each of the two devices can read the other's arrays directly."""

    def copy_across(self, out: Array, source: Array) -> None:
        """Copies an array from another device into `out`."""

    def upload(self, out: Array, source: Array) -> None: ...
    def download(self, out: Array, source: Array) -> None: ...
    def release(self) -> None:
        """Frees the buffers that uploads and downloads keep for reuse."""

    def use(self, device: int, stream: Stream | None = None) -> AbstractContextManager[object]:
        """Makes the device and the stream current, then restores exactly what was before."""

    def locate(self, array: Array, expected: int) -> int | None:
        """Returns the array's device, or None if it must be uploaded.

        An array that every device can read counts as being on `expected`.
        """


class _Immediate:
    """The stream of a CPU, on which work is over as soon as it is issued."""

    def record(self) -> Event:
        return None

    def wait_event(self, event: Event) -> None:
        return None

    def synchronize(self) -> None:
        return None


class Cpus:
    """NumPy's devices. Their ids are only labels, since every worker sees all memory."""

    xp: Any = np
    noun = "CPU device"

    def __init__(self) -> None:
        self.count = len(os.sched_getaffinity(0))
        self.lossy_links: list[tuple[int, int]] = []

    def current(self) -> int:
        return 0

    def select(self, device: int) -> None:
        return None

    def new_stream(self) -> Stream:
        return _Immediate()

    def share_memory(self, one: int, other: int) -> bool:
        return True

    def copy_across(self, out: Array, source: Array) -> None:
        out[...] = source

    def release(self) -> None:
        return None

    def use(self, device: int, stream: Stream | None = None) -> AbstractContextManager[object]:
        return contextlib.nullcontext()

    def locate(self, array: Array, expected: int) -> int | None:
        return expected

    current_stream = new_stream
    upload = download = copy_across
