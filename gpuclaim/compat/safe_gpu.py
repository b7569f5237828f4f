"""safe-gpu's interface: `from gpuclaim.compat import safe_gpu`."""

import logging
import time
from collections.abc import Callable
from typing import Any

from gpuclaim.base.errors import DriverError
from gpuclaim.claims.availability import FREE, SHARE
from gpuclaim.holders.backends import BACKENDS, Context
from gpuclaim.user_claims.claimant import within_reach
from gpuclaim.user_claims.in_process import claim

__all__ = [
    "GPUOwner",
    "NvidiasmiError",
    "PyCudaPlaceholder",
    "PytorchPlaceholder",
    "TensorflowPlaceholder",
    "claim_gpus",
    "get_free_gpus",
    "gpu_owner",
    "release_gpus",
]

NvidiasmiError = DriverError


class _Placeholder:
    """Makes a context on a device when called, with the back end that a subclass names."""

    _backend: str

    def __init__(self, logger: Any = None) -> None:
        self.logger = logger
        self._contexts: list[Context] = []

    def __call__(self, device_no: int) -> Any:
        self._contexts.append(BACKENDS[self._backend](device_no))
        return self._contexts[-1].handle

    def release(self, placeholder: Any) -> None:
        """Releases the context for which a call returned `placeholder`."""
        for position, context in enumerate(self._contexts):
            if context.handle is placeholder:
                self._contexts.pop(position).release()
                return


class PytorchPlaceholder(_Placeholder):
    """Occupies a GPU with a PyTorch tensor."""

    _backend = "torch"


class TensorflowPlaceholder(_Placeholder):
    """Occupies a GPU with a TensorFlow tensor."""

    _backend = "tensorflow"


class PyCudaPlaceholder(_Placeholder):
    """Occupies a GPU with a pycuda context."""

    _backend = "pycuda"


class GPUOwner:
    """Claims `nb_gpus` GPUs, calls `placeholder_fn` for each, and becomes `gpu_owner`."""

    def __init__(
        self,
        nb_gpus: int = 1,
        placeholder_fn: Callable[[int], Any] | None = None,
        logger: Any = None,
        debug_sleep: float = 0.0,
    ) -> None:
        global gpu_owner
        self.logger = logger or logging.getLogger("gpuclaim")
        self.placeholder_fn = placeholder_fn or PytorchPlaceholder()
        self.placeholders: list[Any] = []

        def place(device_no: int) -> None:
            time.sleep(debug_sleep if device_no == 0 else 0)
            self.placeholders.append(self.placeholder_fn(device_no))

        # On a desktop, the one GPU there is may be used whatever else runs on it.
        gpus = [status.gpu for status in within_reach()]
        lone_display = len(gpus) == 1 and gpus[0].display
        try:
            self._claim = claim(nb_gpus, share=lone_display, placeholder=place)
        except BaseException:
            self._release_placeholders()
            raise
        self.devices_taken = list(self._claim.indices)
        self.logger.info(f"Claimed GPUs {self.devices_taken}")
        gpu_owner = self

    def release_gpus(self) -> None:
        try:
            self._release_placeholders()
        finally:
            self._claim.release()
            self.devices_taken = []

    def _release_placeholders(self) -> None:
        release = getattr(self.placeholder_fn, "release", lambda placeholder: None)
        while self.placeholders:
            release(self.placeholders.pop())


gpu_owner: GPUOwner | None = None


def claim_gpus(
    nb_gpus: int = 1,
    placeholder_fn: Callable[[int], Any] | None = None,
    logger: Any = None,
    debug_sleep: float = 0.0,
) -> None:
    """Claims GPUs for this process, and keeps their owner in `gpu_owner`."""
    GPUOwner(nb_gpus, placeholder_fn, logger, debug_sleep)


def release_gpus() -> None:
    """Releases what `gpu_owner` has, if anything."""
    global gpu_owner
    if gpu_owner:
        gpu_owner.release_gpus()
    gpu_owner = None


def get_free_gpus() -> list[int]:
    """Returns the indices of the free GPUs."""
    return [s.gpu.number for s in within_reach() if s.state == FREE and s.allocation_type != SHARE]
