"""The tasks that `submit` runs. They have threads of their own, so that they can call `map`."""

import threading
from collections.abc import Callable
from concurrent import futures
from typing import TypeVar

from gpuclaim.base.errors import GpuClaimError
from gpuclaim.pool._crew import Crew

T = TypeVar("T")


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
