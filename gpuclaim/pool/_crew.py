"""The pool's threads: a worker with a stream for each device, and those that `submit` uses."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import TypeVar

from gpuclaim.base.errors import GpuClaimError
from gpuclaim.pool._devices import Devices, Stream

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Lane:
    """A stream on a device: a worker's, or the caller's on a device outside the pool."""

    devices: Devices
    device: int
    stream: Stream
    name: str

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        """Makes the lane's device and stream current, and names the lane in any error."""
        try:
            with self.devices.use(self.device, self.stream):
                yield
        except Exception as error:
            _annotate(error, f"raised on {self.devices.noun} {self.device} ({self.name})")
            raise


def _annotate(error: Exception, note: str) -> None:
    """Adds `note` to the error, once.

    The error keeps its type, so that a caller can still catch OutOfMemoryError, say.
    """
    if sys.version_info >= (3, 11):
        if note not in getattr(error, "__notes__", ()):
            error.add_note(note)
    elif note not in repr(error.args):
        if len(error.args) == 1 and isinstance(error.args[0], str):
            error.args = (f"{error.args[0]}; {note}",)
        else:
            error.args = (*error.args, note)


class Crew:
    """The pool's workers. Each has a lane, and a thread that stays on the lane's device."""

    def __init__(self, devices: Devices, ids: Sequence[int]) -> None:
        self.devices = devices
        self.lanes = []
        self.closed = False
        for position, device in enumerate(ids):
            with devices.use(device):
                self.lanes.append(Lane(devices, device, devices.new_stream(), f"worker {position}"))
        # A thread that fell back to device 0 between tasks would start a context there.
        self._threads = [
            futures.ThreadPoolExecutor(1, f"gpuclaim {lane.name}", devices.select, (lane.device,))
            for lane in self.lanes
        ]
        self._threads_taken = threading.Lock()

    def run(self, task: Callable[[int], T], threaded: bool = True) -> list[T]:
        """Calls `task(position)` in each worker's lane, and returns the results in order.

        On the workers' threads, the first error is raised once all tasks have ended. If `threaded`
        is false or those threads are in use, the tasks run one by one in the calling thread.
        """

        def in_lane(position: int) -> T:
            with self.lanes[position].active():
                return task(position)

        # Whoever has the threads may be waiting for this very call, so it never waits for them.
        if not (threaded and self._threads_taken.acquire(blocking=False)):
            return [in_lane(position) for position in range(len(self.lanes))]
        started = []
        try:
            for position, thread in enumerate(self._threads):
                started.append(thread.submit(in_lane, position))
            futures.wait(started)
        except BaseException:
            futures.wait(started)  # Even after Ctrl-C, the tasks' arrays must outlive them.
            raise
        finally:
            self._threads_taken.release()
        return [future.result() for future in started]

    def close(self) -> None:
        """Ends the threads and frees the devices' buffers."""
        self.closed = True
        idle = not self._threads_taken.locked()  # A worker cannot wait for its own end.
        for thread in self._threads:
            thread.shutdown(wait=idle)
        self.devices.release()


class Tasks:
    """Runs as many tasks at once as the crew has workers."""

    def __init__(self, crew: Crew) -> None:
        self._crew, self._devices = crew, crew.devices
        first = (crew.lanes[0].device,)
        self._threads = futures.ThreadPoolExecutor(
            len(crew.lanes), "gpuclaim task", crew.devices.select, first
        )
        self._used = self._closing = False

    def submit(self, task: Callable[[], T]) -> "futures.Future[T]":
        """Starts the task after the caller's streams. It is done when the devices have finished."""
        if self._closing:
            raise GpuClaimError("the pool is closed")
        reached = {}
        for device in {lane.device for lane in self._crew.lanes}:
            with self._devices.use(device):
                reached[device] = self._devices.current_stream().record()

        def in_order() -> T:
            for device, event in reached.items():
                with self._devices.use(device):
                    self._devices.current_stream().wait_event(event)
            try:
                return task()
            finally:
                for device in reached:
                    with self._devices.use(device):
                        self._devices.current_stream().synchronize()

        self._used = True
        return self._threads.submit(in_order)

    def shutdown(self, wait: bool, cancel_futures: bool) -> None:
        """Takes no more tasks, and closes the crew after the last."""

        def finish() -> None:
            self._threads.shutdown()
            self._crew.close()

        self._closing = True
        self._threads.shutdown(wait=False, cancel_futures=cancel_futures)
        # One of the pool's own threads would be waiting for itself.
        may_wait = wait and not threading.current_thread().name.startswith("gpuclaim ")
        if may_wait or not self._used:
            finish()
        else:
            threading.Thread(target=finish).start()
