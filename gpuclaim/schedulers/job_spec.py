"""What a job is to run, and to ask its scheduler for."""

from typing import NamedTuple

from gpuclaim.base.text import counted
from gpuclaim.base.units import MIB, format_capability, format_size

MAX_TASK = 10_000_000
KIND_OF_GPU = ("model", "min_memory", "min_capability", "slice", "share")
"""The options that ask for more than a number of whole GPUs."""


class JobSpec(NamedTuple):
    """A job whose options have been checked. Templates know it as `job`."""

    command: tuple[str, ...]
    gpus: int
    name: str
    queue: str | None
    time: int | None
    """In seconds."""
    memory: int | None
    """In MiB. Like `gpus` and `cpus`, it is for each node."""
    cpus: int
    array: range | None
    max_parallel: int | None
    log: str | None
    setup: tuple[str, ...]
    directives: tuple[str, ...]
    parallel_environment: str
    """Empty if gpuclaim is to choose."""
    consumable: str | None
    templates: str | None
    nodes: int = 1
    launcher: str | None = None
    fewest_cpus: int = 1
    """What the job accepts where it cannot have `cpus`. It is less only if that is a default."""
    model: str | None = None
    """A short name, or a pattern such as h100|a100."""
    min_memory: int | None = None
    """In MiB, for each GPU."""
    min_capability: tuple[int, int] | None = None
    slice: str | None = None
    share: bool = False
    summary: bool = False
    after: tuple[str, ...] = ()
    """The ids of the jobs that must succeed first."""
    requeue: int = 0
    requeue_on_fault: int = 0
    """Like `requeue`, but not for the time limit. A sweep's tasks have it."""
    grace: int | None = None
    """The seconds between the warning and the time limit, if the user has set them."""
    asked: frozenset[str] = frozenset()
    """The options that the user has given. The others have their defaults."""
    gpus_by_directive: int = 0
    """What a directive asks for instead of `gpus`, where that is a plain number."""
    limit: int | None = None
    """`time`, or else the limit that a directive or a default sets."""
    output: str = ""
    """`log_pattern`, or else the log that a directive names."""

    @property
    def asks_for_kind(self) -> bool:
        """Whether it asks for more than a number of whole GPUs."""
        return any(getattr(self, option) for option in KIND_OF_GPU)

    def without_gpus(self) -> "JobSpec":
        return self._replace(
            gpus=0, model=None, min_memory=None, min_capability=None, slice=None, share=False
        )

    def describe_gpus(self) -> str:
        """Returns words such as "2 GPUs of model a100"."""
        noun = f"{self.slice} slice" if self.slice else "share" if self.share else "GPU"
        model = f" of model {self.model}" if self.model else ""
        memory = f" with {format_size(self.min_memory * MIB)}" if self.min_memory else ""
        least = self.min_capability and format_capability(self.min_capability)
        capability = f" of compute capability {least} or more" if least else ""
        return f"{counted(self.gpus, noun)}{model}{capability}{memory}"

    @property
    def ranks_per_node(self) -> int:
        return max(self.gpus, 1)

    @property
    def log_pattern(self) -> str:
        """The log's path, with {job} and {task} still in it."""
        return self.log or f"{self.name}-{{job}}{'.{task}' if self.array else ''}.log"
