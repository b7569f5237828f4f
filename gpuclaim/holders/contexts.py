"""The holder's contexts. Each is dropped as soon as it would be in the job's way."""

import os
import time
from collections.abc import Mapping
from typing import TYPE_CHECKING

from gpuclaim.base.errors import DriverError
from gpuclaim.base.text import comma_list
from gpuclaim.holders import holder_log
from gpuclaim.holders.backends import BACKENDS, Context
from gpuclaim.holders.launch import FAILURE_MESSAGE, HolderOrders
from gpuclaim.node import cuda
from gpuclaim.node.gpus import Identity, ignored_processes

if TYPE_CHECKING:
    from gpuclaim.node.nvml.monitor import WatchedGpu

MPS_MESSAGE = "took no context, because MPS is running"
_MPS_SOCKET = "/tmp/nvidia-mps/control"
# Often at first: a site's own prolog may change the compute mode just before the job starts.
_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.05, 1.0


def mps_is_running() -> bool:
    """Whether a context would go through MPS, whose server then keeps other users waiting."""
    return os.path.exists(_MPS_SOCKET)


class Contexts:
    """A context on each GPU that is to be held. One thread may `make` them while another guards."""

    def __init__(self, orders: HolderOrders) -> None:
        self._orders = orders
        self._made: dict[int, Context] = {}
        """By CUDA's number for the GPU, which is its place in the orders' `held`."""
        self._dropped: set[int] = set()
        self.refused: list[str] = []
        """The UUIDs of the GPUs on which the back end has failed."""

    def make(self) -> None:
        """Makes the contexts. A GPU on which that fails is noted, and passed over."""
        orders = self._orders
        if orders.held and mps_is_running():
            holder_log.write(MPS_MESSAGE)
            return
        os.environ["CUDA_VISIBLE_DEVICES"] = comma_list(orders.held)
        os.environ["OPENBLAS_NUM_THREADS"] = "1"  # NumPy would start a thread for each core.
        for ordinal, uuid in enumerate(orders.held):
            bus_id = orders.bus_ids[uuid]
            try:
                cuda.check_identity(ordinal, Identity(uuid, bus_id))
                if cuda.is_exclusive(ordinal):
                    raise DriverError("its compute mode has changed")
                self._made[ordinal] = self._make_one(ordinal)
            except Exception as error:  # Each back end has errors of its own.
                holder_log.write(f"{orders.backend} {FAILURE_MESSAGE} on {bus_id or uuid}: {error}")

    def _make_one(self, ordinal: int) -> Context:
        try:
            return BACKENDS[self._orders.backend](ordinal)
        except Exception:
            if not cuda.is_exclusive(ordinal):
                self.refused.append(self._orders.held[ordinal])
            raise

    def guard(self, gpus: Mapping[str, "WatchedGpu"]) -> None:
        """Drops each context that comes to be in the way. Returns once all have been dropped.

        `gpus` has NVML's view of the GPUs, by UUID, if and when the holder has one.
        """
        began = time.monotonic()
        while len(self._dropped) < len(self._orders.held):
            for ordinal in self._made.copy().keys() - self._dropped:
                if self._is_in_the_way(ordinal, gpus):
                    cuda.reset(ordinal)
                    self._dropped.add(ordinal)
            age = time.monotonic() - began
            time.sleep(min(_SHORTEST_INTERVAL + age / 20, _LONGEST_INTERVAL))

    def _is_in_the_way(self, ordinal: int, gpus: Mapping[str, "WatchedGpu"]) -> bool:
        uuid = self._orders.held[ordinal]
        gpu = gpus.get(uuid)
        # CUDA's documentation does not promise that its answer is current, so NVML is asked too.
        if cuda.is_exclusive(ordinal) or (gpu and gpu.is_exclusive()):
            holder_log.write(f"dropped its context on {uuid}, whose compute mode has changed")
            return True
        if not gpu or not self._orders.steps_aside:
            return False
        # The holder is one of these, under a pid that may be another namespace's.
        listed = gpu.processes()
        return len(listed) - len(ignored_processes(listed, self._orders.ignore_processes)) > 1
