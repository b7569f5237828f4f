"""What is kept of a user's jobs, in a private folder for each. It outlasts the scheduler's memory.

    job.json      written by `submit`
    run.json      written by the job itself; an array has run.TASK.json
    cancelled     left by `cancel`
    fault.TASK    a GPU's fault, on its way from one of the job's nodes to the first
    result.json   written by whoever first learns how the whole job has ended

So no two hosts write one file, and nothing needs a lock.
"""

import contextlib
import json
import os
import shutil
import time
from collections.abc import Iterator
from typing import TypeVar

import msgspec

from gpuclaim.base import files

VERSION = 1


class _Stored(msgspec.Struct, kw_only=True):
    version: int = VERSION


class Submission(_Stored):
    """A job as it was submitted."""

    scheduler: str
    cluster: str | None
    """Clusters may share a home, and each has its own ids."""
    id: str
    name: str
    submitted: float
    gpus: int
    nodes: int
    log: str
    log_starts: dict[str, int] = {}
    """How long the logs were that existed already."""
    time_limit: int | None = None
    tasks: tuple[int, int, int] | None = None
    """An array's start, stop and step."""
    after: dict[str, str] = {}
    """The ids of the jobs that must succeed first, each with its record's folder."""
    sent_to: str = ""
    """The other cluster that sbatch has named, if any."""
    process: tuple[int, int, str] | None = None
    """A local job's pid, that process's start, and the boot's id."""

    @property
    def task_numbers(self) -> range:
        return range(*self.tasks or [0])


class Run(_Stored):
    """The latest run of a job, or of an array's task."""

    number: int = 1
    requeues: int = 0
    """How many of the earlier runs were requeued by the job itself, and not by its scheduler."""
    host: str = ""
    """Empty while a local job waits for its GPUs."""
    status: int | None = None
    """How the job has ended, or will have if it is now killed."""
    reason: str = ""
    has_ended: bool = False


class Result(_Stored):
    """How the whole job has ended."""

    status: int | None
    reason: str = ""
    ended: float = 0
    """As near as the record tells."""
    gone_since: float = 0
    """When the job was first seen to have ended. An unknown status may follow a little later."""
    is_settled: bool = True


_T = TypeVar("_T", bound=_Stored)


class JobRecord:
    """One job's folder. A file that is missing, damaged or from a later release reads as None."""

    def __init__(self, path: str) -> None:
        self.path = path

    @staticmethod
    def create(name: str = "") -> "JobRecord":
        """Makes a folder, or raises OSError. The names sort by time."""
        name = name or f"{time.time_ns():020}-{os.urandom(4).hex()}"
        files.make_private_folder(path := f"{folder()}/{name}")
        return JobRecord(path)

    def submission(self) -> Submission | None:
        return self._read("job.json", Submission)

    def run(self, task: str) -> Run | None:
        return self._read(_run_file(task), Run)

    def runs(self) -> dict[str, Run]:
        """Returns each task's latest run. A plain job has one task, ""."""
        tasks = (name[4:-5] for name in self._names() if name.startswith("run."))
        return {task: run for task in tasks if (run := self.run(task))}

    def result(self) -> Result | None:
        return self._read("result.json", Result)

    def last_change(self) -> float:
        """Returns when the job was last submitted, started, ended or cancelled."""
        times = [0.0]
        for name in set(self._names()) - {"result.json"}:
            with contextlib.suppress(OSError):
                times.append(os.stat(f"{self.path}/{name}").st_mtime)
        return max(times)

    def fault_path(self, task: str) -> str:
        return f"{self.path}/fault.{task}"

    def is_cancelled(self) -> bool:
        return "cancelled" in self._names()

    def has_succeeded(self) -> bool | None:
        """Returns None if the job has not ended, or if only the scheduler might know."""
        if (result := self.result()) and result.status is not None:
            return result.status == 0
        statuses = {task: run.status for task, run in self.runs().items() if run.has_ended}
        if any(statuses.values()):
            return False
        submission = self.submission()
        tasks = list(map(str, submission.task_numbers if submission else ())) or [""]
        if all(statuses.get(task) == 0 for task in tasks):
            return True
        return False if self.is_cancelled() else None

    def save_submission(self, submission: Submission) -> None:
        self._write("job.json", submission)

    def save_run(self, task: str, run: Run) -> None:
        self._write(_run_file(task), run)

    def save_result(self, result: Result) -> None:
        with contextlib.suppress(OSError):  # It can be learned again.
            self._write("result.json", msgspec.structs.replace(result, ended=self.last_change()))

    def set_cancelled(self, is_cancelled: bool) -> None:
        with contextlib.suppress(OSError):
            path = f"{self.path}/cancelled"
            os.close(files.create(path, 0o600)) if is_cancelled else os.unlink(path)

    def reopen(self) -> None:
        """Forgets how the job has ended, as it is running again after `scontrol requeue`."""
        if files.remove(f"{self.path}/result.json"):
            self.set_cancelled(False)

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def _names(self) -> list[str]:
        """Listing a folder also makes NFS look again for a file that was missing."""
        with contextlib.suppress(OSError):
            return os.listdir(self.path)
        return []

    def _read(self, name: str, kind: type[_T]) -> _T | None:
        with contextlib.suppress(OSError, msgspec.MsgspecError, ValueError):
            # The json module keeps a path's bytes that are not UTF-8.
            stored = msgspec.convert(json.loads(files.read_bytes(f"{self.path}/{name}")), kind)
            return stored if stored.version <= VERSION else None
        return None

    def _write(self, name: str, stored: _Stored) -> None:
        text = json.dumps(msgspec.structs.asdict(stored))
        files.replace(f"{self.path}/{name}", text, 0o600, durably=True)


def folder() -> str:
    return files.state_folder("jobs")


def newest_first() -> Iterator[JobRecord]:
    with contextlib.suppress(OSError):
        names = sorted((name for name in os.listdir(folder()) if name[0] != "."), reverse=True)
        yield from (JobRecord(f"{folder()}/{name}") for name in names)


def _run_file(task: str) -> str:
    return f"run.{task}.json" if task else "run.json"
