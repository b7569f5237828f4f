"""A snapshot that root leaves for ssh logins, to which the driver shows only some of the GPUs."""

import contextlib
import json
import os
import time
from collections.abc import Sequence
from typing import NamedTuple

from gpuclaim.base import files
from gpuclaim.base.errors import DriverError
from gpuclaim.base.paths import RUNTIME_FOLDER
from gpuclaim.config import Config
from gpuclaim.node import probe
from gpuclaim.node.gpus import Gpu

VERSION = 1
_TOO_OLD = 600
_PATH = f"{RUNTIME_FOLDER}/snapshot.json"


class Snapshot(NamedTuple):
    """All the node's GPUs, as they were `age` seconds ago."""

    gpus: tuple[Gpu, ...]
    age: float


def store(node: Sequence[Gpu]) -> None:
    with contextlib.suppress(OSError):
        files.replace(_PATH, json.dumps({"version": VERSION, "gpus": node}))


def read() -> Snapshot | None:
    """Returns the latest snapshot, without the processes that have ended since."""
    with contextlib.suppress(OSError, ValueError, LookupError, TypeError):
        age, stored = time.time() - os.stat(_PATH).st_mtime, json.loads(files.read_text(_PATH))
        if stored["version"] == VERSION:
            return Snapshot(
                tuple(_as_of_now(probe.decode(gpu)) for gpu in stored["gpus"]), abs(age)
            )
    return None


def current() -> Snapshot:
    """Returns the latest snapshot, or raises DriverError if that is too old to go by."""
    if (snapshot := read()) and snapshot.age < _TOO_OLD:
        return snapshot
    raise DriverError(
        "this login cannot open every GPU, and root has left no recent figures of them",
        "log in again; if that does not help, the driver may be failing",
    )


def by_uuid(settings: Config) -> Config:
    """Returns the settings for a process that sees only some GPUs, and so numbers them anew."""
    snapshot = read()
    uuids = {gpu.label: gpu.uuid for gpu in snapshot.gpus if gpu.uuid} if snapshot else {}

    def renamed(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(
            uuids.get(n, n) for n in names if n in uuids or not n.replace(".", "").isdigit()
        )

    return settings._replace(
        exclude=renamed(settings.exclude), shared_gpus=renamed(settings.shared_gpus)
    )


def _as_of_now(gpu: Gpu) -> Gpu:
    return gpu.without([each for each in gpu.processes or () if _has_ended(each.pid)])


def _has_ended(pid: int) -> bool:
    with contextlib.suppress(PermissionError):
        try:
            os.kill(pid, 0)
        except ProcessLookupError:
            return True
    return False
