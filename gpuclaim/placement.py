"""Maps learners and workers to the CUDA device numbers of the visible GPUs. It claims nothing."""

import os
from dataclasses import dataclass

from gpuclaim import config
from gpuclaim.base.checks import checked, one_of, whole_number
from gpuclaim.base.deadline import Deadline
from gpuclaim.node import visible
from gpuclaim.node.probe import take_snapshot

__all__ = ["Plan", "plan"]

_position = whole_number(0, 1_000_000)


@dataclass(frozen=True)
class Plan:
    """Says which CUDA device each learner and each worker should use.

    Make it once and send it to the other processes, so that they agree.
    """

    order: tuple[int, ...]
    """CUDA device numbers, most free memory first. Empty if CUDA is off."""
    learners: int = 1
    mode: str = "auto"

    def __post_init__(self) -> None:
        object.__setattr__(self, "order", tuple(self.order))  # JSON makes it a list.
        checked("learners", _position, self.learners)
        checked("mode", one_of("auto", "single"), self.mode)

    @property
    def gpu(self) -> int | None:
        """Returns the device with the most free memory."""
        return self._at(0)

    @property
    def learner_gpus(self) -> list[int | None]:
        return [self._at(position) for position in range(self.learners)]

    def learner_gpu(self, learner: int = 0) -> int | None:
        return self._at(checked("learner", whole_number(0, self.learners - 1), learner))

    def worker_gpu(self, worker: int = 0) -> int | None:
        return self._at(self.learners + checked("worker", _position, worker))

    def _at(self, position: int) -> int | None:
        """Returns the device at a position in line, where the learners come before the workers."""
        if not self.order:
            return None
        return self.order[position % len(self.order)] if self.mode == "auto" else self.order[0]


def plan(learners: int = 1, *, mode: str = "auto", cuda: bool = True) -> Plan:
    """Returns a plan over the healthy visible GPUs, most free memory first.

    In mode `auto`, learners and then workers take the GPUs in turn. In `single`, all take the
    first. Every answer is None if `cuda` is false or CUDA_VISIBLE_DEVICES hides all GPUs.
    """
    without_gpus = Plan((), learners, mode)
    if not cuda or os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1"):
        return without_gpus
    deadline = Deadline(config.load().driver_wait)
    gpus = visible.gpus(os.environ, take_snapshot(deadline.left), deadline)
    healthy = [number for number, gpu in enumerate(gpus) if not gpu.fault]
    healthy.sort(key=lambda n: (-(gpus[n].memory_free or 0), -(gpus[n].memory_total or 0)))
    return Plan(tuple(healthy), learners, mode)
