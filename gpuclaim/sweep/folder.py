"""A sweep's folder.

sweep.json              the definition
trials/NAME/trial.json  parameters, status, duration and peak GPU memory
trials/NAME/output.log
trials/NAME/lock        locked for as long as any process of the trial lives
finished/NAME.STATUS    empty; listing these is much quicker than reading every trial.json
batches/TIME.json       the trials of one array job
"""

import contextlib
import json
import os
from typing import Any

from gpuclaim.base import file_locks, files
from gpuclaim.base.errors import RequestError, StateError
from gpuclaim.sweep.grid import Grid, Parameter

VERSION = 1
SUCCEEDED, FAILED = "succeeded", "failed"
RUNNING, INTERRUPTED, PENDING = "running", "interrupted", "pending"
FINISHED = (SUCCEEDED, FAILED)


class SweepFolder:
    """Reads and writes a sweep's files. Several processes and hosts may do so at once."""

    def __init__(self, path: "str | os.PathLike[str]") -> None:
        if not os.fspath(path):
            raise RequestError("the folder's name is empty")
        self.path = files.absolute(os.path.expanduser(path))

    def prepare(self, grid: Grid) -> None:
        """Starts the folder, or checks that it holds this very sweep."""
        with self.explained():
            os.makedirs(self.path, exist_ok=True)
            if not os.path.exists(self._definition):
                if files.list_folder(f"{self.path}/trials"):
                    raise RequestError(
                        f"{self.path} has trials, but no sweep.json; use another folder"
                    )
                self.write("sweep.json", grid.definition())
            stored, wanted = self.grid().definition(), grid.definition()
            if changed := [key for key in wanted if stored[key] != wanted[key]]:
                raise RequestError(
                    f"{self.path} holds a sweep with other {' and '.join(changed)} "
                    "(see its sweep.json); use another folder"
                )
            for part in ("trials", "finished"):
                os.makedirs(f"{self.path}/{part}", exist_ok=True)

    def grid(self) -> Grid:
        try:
            stored = self.read("sweep.json")
            parameters = [Parameter(**parameter) for parameter in stored["parameters"]]
            return Grid(stored["command"], parameters, stored["repeats"])
        except (LookupError, TypeError, ValueError):
            raise StateError(f"{self._definition} is damaged") from None

    def finished(self) -> dict[str, str]:
        """Returns the finished trials' statuses by name. A deleted trial is left out."""
        with self.explained():
            present = set(files.list_folder(f"{self.path}/trials"))
            marks = (mark.rpartition(".") for mark in files.list_folder(f"{self.path}/finished"))
            return {
                name: status for name, _, status in marks if name in present and status in FINISHED
            }

    def record(self, name: str) -> dict[str, Any]:
        """Returns trial.json, or nothing if the trial has not begun or a power cut emptied it."""
        return self.read(f"trials/{name}/trial.json")

    def has(self, name: str) -> bool:
        return os.path.isdir(f"{self.path}/trials/{name}")

    def is_running(self, name: str) -> bool:
        with contextlib.suppress(OSError), files.opened(f"{self.path}/trials/{name}/lock") as fd:
            return file_locks.has_writer(fd)
        return False

    def update(self, name: str, record: dict[str, Any]) -> None:
        """Replaces the trial's record and its mark. Call it with the trial's lock."""
        for status in FINISHED:
            files.remove(f"{self.path}/finished/{name}.{status}")
        self.write(f"trials/{name}/trial.json", record)
        self.mark(name, record["status"])

    def mark(self, name: str, status: str) -> None:
        """Lists the trial in finished/, if the status is a final one."""
        if status in FINISHED:
            with self.explained(), open(f"{self.path}/finished/{name}.{status}", "w"):
                pass

    def lock(self, name: str) -> int | None:
        """Locks the trial and returns the descriptor, or None if it is running elsewhere."""
        with self.explained():
            os.makedirs(f"{self.path}/trials/{name}", exist_ok=True)
            fd = os.open(f"{self.path}/trials/{name}/lock", os.O_RDWR | os.O_CREAT, 0o666)
            try:
                file_locks.take(fd, exclusive=True)
            except BlockingIOError:
                os.close(fd)
                return None
        return fd

    def reopen(self, name: str) -> None:
        """Makes a finished trial pending again. Its log is kept, and added to."""
        with self.explained():
            # Processes that the last run left behind must not keep the next one off.
            files.remove(f"{self.path}/trials/{name}/lock")
            self.update(name, {**self.record(name), "status": PENDING})

    def log_path(self, name: str) -> str:
        return f"{self.path}/trials/{name}/output.log"

    def read(self, name: str) -> dict[str, Any]:
        """Returns a JSON file of the folder, or nothing if it is missing or damaged."""
        path = f"{self.path}/{name}"
        with (
            self.explained(),
            contextlib.suppress(FileNotFoundError, ValueError),
            open(path, "rb") as file,
        ):
            if isinstance(stored := json.load(file), dict):
                if stored.pop("version", None) != VERSION:
                    raise StateError(f"{path} is not of version {VERSION}; upgrade gpuclaim")
                return stored
        return {}

    def write(self, name: str, content: dict[str, Any]) -> None:
        """Replaces a JSON file of the folder."""
        text = json.dumps({"version": VERSION, **content}, indent=1) + "\n"
        with self.explained():
            files.replace(f"{self.path}/{name}", text, mode=None)

    @property
    def _definition(self) -> str:
        return f"{self.path}/sweep.json"

    def explained(self) -> contextlib.AbstractContextManager[None]:
        """Turns an OSError into a StateError that names the file."""
        return files.explained("use", self.path, precise=True)
