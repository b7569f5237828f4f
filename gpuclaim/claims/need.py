"""What a job or a user asks for."""

import contextlib
import re
from collections.abc import Sequence
from typing import NamedTuple

from gpuclaim.base.units import format_capability, format_size
from gpuclaim.claims.availability import SHARE, WHOLE, GpuStatus
from gpuclaim.node import models
from gpuclaim.node.names import is_named

ANY_INSTANCE = "any instance"
"""The allocation type that a MIG instance of any profile satisfies."""


class Need(NamedTuple):
    """How many GPUs are needed, and of what kind."""

    gpu_count: int
    min_memory: int = 0
    """Bytes that must be free on each."""
    model: str | None = None
    """Text in the model's full name, or a pattern for its short name."""
    include: tuple[str, ...] | None = None
    exclude: tuple[str, ...] = ()
    share: bool = False
    """If too few are free, GPUs that are in use will do. Others may then join these too."""
    leave_free: int = 0
    cuda_bound_to: tuple[str, ...] = ()
    """The UUIDs with which CUDA has already started in the process that asks, if it has."""
    allocation_type: str = WHOLE
    """WHOLE, SHARE, a MIG profile or ANY_INSTANCE."""
    patterns: tuple[str, ...] = ()
    """The model's short name must fit each of these."""
    min_size: int = 0
    """Bytes that each must have in all, as a scheduler counts them."""
    min_capability: tuple[int, int] | None = None
    """The least CUDA compute capability."""
    counted_models: tuple[str, ...] = ()
    """The model of each GPU that the scheduler has taken off its count, if it counts by model."""
    prefers_one_model: bool = False
    guess: "Need | None" = None
    """A narrower need that the job probably means, by resources that are the site's own."""

    def as_meant_on(self, node: Sequence[GpuStatus]) -> "Need":
        """Returns the guess, if it makes sense on this node. The site's words may mean anything."""
        if not (guess := self.guess):
            return self
        offered = [status for status in node if status.is_offered]
        fitting = sum(not guess.mismatch(status) for status in offered)
        words = [word for pattern in guess.patterns for word in models.words_of(pattern)]
        if all(map(models.is_usual_name, words)):
            fitting += sum(not status.model for status in offered)  # A lost GPU may be the one.
        return guess if fitting >= self.gpu_count else self

    def mismatch(self, status: GpuStatus) -> str | None:
        """Says why the GPU would not do even if nobody were using it, or returns None."""
        gpu = status.gpu
        if is_named(gpu, self.exclude) or not (self.include is None or is_named(gpu, self.include)):
            return "not among those asked for"
        if self.cuda_bound_to and gpu.uuid not in self.cuda_bound_to:
            return "CUDA has already started in this process without it"
        takes_any = gpu.instance and self.allocation_type == ANY_INSTANCE
        if status.allocation_type != self.allocation_type and not takes_any:
            return _describe_type(status.allocation_type)
        if not self._fits_model(status):
            return f"its model is {(status.model if self.patterns else gpu.model) or 'unknown'}"
        lack = lack_of_capability(gpu.capability, self.min_capability)
        return lack or self._lack_of_memory(status)

    def _fits_model(self, status: GpuStatus) -> bool:
        if not (self.model or self.patterns):
            return True
        if not (name := status.model) or not all(models.matches(p, name) for p in self.patterns):
            return False
        if not self.model or _is_in_full_name(self.model, status.gpu.model or ""):
            return True
        with contextlib.suppress(ValueError):  # Any text is allowed, so it may be no pattern.
            return models.matches(models.parse_pattern(self.model), name)
        return False

    def _lack_of_memory(self, status: GpuStatus) -> str | None:
        if not (self.min_memory or self.min_size):
            return None
        used, free, size = status.gpu.memory_used, status.gpu.memory_free, status.size
        if used is None or free is None or size is None:
            return "its memory is unknown"
        usable = size if status.allocation_type == SHARE else used + free
        if size >= self.min_size and usable >= self.min_memory:
            return None
        subject = "a share of it" if status.allocation_type == SHARE else "it"
        return f"{subject} has only {format_size(size if size < self.min_size else usable)}"


def lack_of_capability(own: tuple[int, int] | None, least: tuple[int, int] | None) -> str | None:
    """Says why a GPU's compute capability will not do, or returns None."""
    if not least or (own and own >= least):
        return None
    return f"its compute capability is {f'only {format_capability(own)}' if own else 'unknown'}"


def _is_in_full_name(text: str, full_name: str) -> bool:
    """A model's name must be a whole word there, since an A100 is no A10."""
    text, full_name = text.casefold(), full_name.casefold()
    edge = r"\b" if models.is_usual_name(text) else ""
    return bool(re.search(f"{edge}{re.escape(text)}{edge}", full_name))


def _describe_type(kind: str) -> str:
    known = {WHOLE: "it is handed out whole", SHARE: "it is set aside for shares"}
    return known.get(kind, f"it is a {kind} slice")
