"""What a job or a user asks for."""

from typing import NamedTuple

from gpuclaim.base.units import format_size
from gpuclaim.node.gpus import Gpu
from gpuclaim.node.names import is_named


class Need(NamedTuple):
    """How many GPUs are needed, and of what kind."""

    gpu_count: int
    min_memory: int = 0
    """Bytes that must be free on each."""
    model: str | None = None
    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    share: bool = False
    """If too few are free, GPUs that are in use will do. Others may then join these too."""
    leave_free: int = 0
    cuda_bound_to: tuple[str, ...] = ()
    """The UUIDs with which CUDA has already started in the process that asks, if it has."""

    def mismatch(self, gpu: Gpu) -> str | None:
        """Says why the GPU would not do even if nobody were using it, or returns None."""
        if is_named(gpu, self.exclude) or not (self.include is None or is_named(gpu, self.include)):
            return "not among those asked for"
        if self.cuda_bound_to and gpu.uuid not in self.cuda_bound_to:
            return "CUDA has already started in this process without it"
        if self.model and self.model.casefold() not in (gpu.model or "").casefold():
            return f"its model is {gpu.model or 'unknown'}"
        if self.min_memory and (gpu.memory_free is None or gpu.memory_used is None):
            return "its memory is unknown"
        capacity = (gpu.memory_free or 0) + (gpu.memory_used or 0)
        return f"it has only {format_size(capacity)}" if capacity < self.min_memory else None
