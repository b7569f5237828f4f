"""What a job is to run, and to ask its scheduler for."""

from typing import NamedTuple

MAX_TASK = 10_000_000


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
    """Empty if the job has several nodes, and gpuclaim is to choose."""
    consumable: str | None
    templates: str | None
    nodes: int = 1
    launcher: str | None = None
    fewest_cpus: int = 1
    """What the job accepts where it cannot have `cpus`. It is less only if that is a default."""

    @property
    def ranks_per_node(self) -> int:
        return max(self.gpus, 1)

    @property
    def log_pattern(self) -> str:
        """The log's path, with {job} and {task} still in it."""
        return self.log or f"{self.name}-{{job}}{'.{task}' if self.array else ''}.log"
