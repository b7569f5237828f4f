"""What the installer has told Grid Engine about this host, for the hooks and the sensor."""

import json
import os
from typing import NamedTuple

from gpuclaim.base import files
from gpuclaim.base.errors import StateError
from gpuclaim.base.paths import SCRIPTS_FOLDER
from gpuclaim.config import Config

VERSION = 1
STEM = f"{SCRIPTS_FOLDER}/gpuclaim-notes"
_PATH = f"{STEM}.{os.uname().nodename}"  # Hosts may share their /etc.
GPUCLAIM, SITE, NOBODY = "gpuclaim", "site", "nobody"
"""Who requeues the GPU jobs of subordinate queues."""


class Pool(NamedTuple):
    """Queues that a quota counts together, in place of the host's capacity.

    The quota's limit is a load value, so the sensor can give each pool another number.
    """

    load_value: str
    resource: str
    model: str
    """Empty if their jobs may get any."""
    queues: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.load_value}:{self.resource}:{self.model}:{','.join(self.queues)}"


class HostResources(NamedTuple):
    """Each field is text, in words with spaces between them."""

    resources: str = ""
    """Those that mean what `resources.py` says. A site may have its own of the same names."""
    queues: str = ""
    """QUEUE=MODEL, for each queue that counts one model of this host's."""
    pools: str = ""
    subordinates: str = ""
    """QUEUE=LOW,LOWER, for each queue whose jobs take GPUs from those of others."""
    requeuer: str = ""
    """GPUCLAIM, SITE or NOBODY."""
    quotas: str = ""
    """SET/RULE, or a whole SET, for each quota in which GPUs, slices and shares add up."""

    @property
    def queue_models(self) -> dict[str, str]:
        return _pairs(self.queues)

    @property
    def all_pools(self) -> list[Pool]:
        parts = (word.split(":") for word in self.pools.split())
        return [Pool(name, what, model, tuple(qs.split(","))) for name, what, model, qs in parts]

    def original_of(self, queue: str) -> str:
        """Returns the queue of which this is a model's copy, or else itself."""
        model = self.queue_models.get(queue)
        return original_of(queue, model) if model else queue

    def below(self, queue: str) -> list[str]:
        """Returns the queues whose jobs give way to this one's."""
        return list(filter(None, _pairs(self.subordinates).get(queue, "").split(",")))

    def gives_way(self, queue: str) -> bool:
        """Whether gpuclaim may requeue this queue's jobs."""
        lower = (names.split(",") for names in _pairs(self.subordinates).values())
        return self.requeuer == GPUCLAIM and any(queue in names for names in lower)

    def is_cpu_queue(self, queue: str) -> bool:
        """Whether Grid Engine counts no GPU for a job there, not even by default."""
        is_copied = queue in map(self.original_of, self.queue_models)
        is_counted = is_copied or any(queue in pool.queues for pool in self.all_pools)
        return bool(self.pools) and not is_counted

    def config_for(self, queue: str, config: Config) -> Config:
        """Returns the settings for that queue's jobs. In a CPU queue, `gpu` has no default."""
        return config._replace(complex_default=0) if self.is_cpu_queue(queue) else config


def copy_name(queue: str, model: str) -> str:
    """Returns the name of the queue's copy for that model."""
    return f"{queue}.{model}"


def original_of(copy: str, model: str) -> str:
    return copy.removesuffix(f".{model}")


def pool_name(number: int) -> str:
    """Returns the load value of a host's pool. They count from 1."""
    return f"gpu_limit_{number}"


def _pairs(text: str) -> dict[str, str]:
    return {word.partition("=")[0]: word.partition("=")[2] for word in text.split()}


def read() -> HostResources:
    try:
        stored = json.loads(files.read_bytes(_PATH))
        later = (str(stored.get(field, "")) for field in HostResources._fields[2:])
        installed = HostResources(str(stored["resources"]), str(stored["queues"]), *later)
        return installed._replace(pools=" ".join(map(str, installed.all_pools)))
    except FileNotFoundError:
        return HostResources()
    except (OSError, ValueError, LookupError, TypeError) as error:
        raise StateError(
            f"cannot read {_PATH} ({error}); delete it, and run `gpuclaim install sge` again"
        ) from None


def write(fields: dict[str, str]) -> None:
    """Sets these fields in one step. The file goes once all are empty."""
    installed = read()._replace(**fields)
    content = json.dumps({"version": VERSION, **installed._asdict()})
    files.store(_PATH, f"{content}\n" if any(installed) else None)
