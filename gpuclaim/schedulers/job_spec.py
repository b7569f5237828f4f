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
    """In MiB, for the whole job."""
    cpus: int
    array: range | None
    max_parallel: int | None
    log: str | None
    setup: tuple[str, ...]
    directives: tuple[str, ...]
    parallel_environment: str
    consumable: str | None
    templates: str | None

    @property
    def log_pattern(self) -> str:
        """The log's path, with {job} and {task} still in it."""
        return self.log or f"{self.name}-{{job}}{'.{task}' if self.array else ''}.log"
