"""The trials' files in a sweep's folder. definition.py has the files that describe the sweep.

A trial may do as it likes in trials/NAME, so what gpuclaim relies on is elsewhere.

records/NAME.json       parameters, status, duration and peak GPU memory
records/NAME.lock       locked for as long as any process of the trial lives
records/NAME.log        the trial's output, until it has ended
trials/NAME/trial.json  a copy of the record, and in versions 1 and 2 the only one
trials/NAME/output.log  the trial's output, or a link to it while it runs
trials/NAME/result.json what the trial itself reports
batches/TIME.json       the trials of one array job
batches/JOB.TASK.log    which trial a task ran, and what it printed before that began
"""

import contextlib
import itertools
import json
import os
from collections.abc import Iterator
from typing import Any, TextIO

from gpuclaim.base import file_locks, files, process_lock
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import RequestError

VERSION = 1
"""Of the trials' records, the batches and the options."""
DEFINITION, SPARE_DEFINITION = "sweep.json", "sweep.copy.json"
SUCCEEDED, FAILED = "succeeded", "failed"
RUNNING, INTERRUPTED, PENDING = "running", "interrupted", "pending"
FINISHED = (SUCCEEDED, FAILED)
_STATUSES = (*FINISHED, RUNNING, INTERRUPTED, PENDING)
_FIELDS: dict[str, Any] = {
    "parameters": dict,
    "command": list,
    "exit_status": int | None,
    "duration_seconds": int | float | None,
    "peak_gpu_memory_mib": int | float | None,
    "git": dict | None,
}
_ROOM = 4096
_LOCK_TIME = 300


class SweepFolder:
    """Reads and writes a sweep's files. Several processes and hosts may do so at once."""

    def __init__(self, path: "str | os.PathLike[str]") -> None:
        if not os.fspath(path):
            raise RequestError("the folder's name is empty")
        self.path = files.absolute(os.path.expanduser(path))
        self.home = f"{self.path}/trials"
        """The folder that holds the trials' folders."""

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """Makes the folder, and keeps other sweeps from changing its definition meanwhile."""
        lock = f"{self.path}/sweep.lock"
        with self.explained():
            os.makedirs(self.path, exist_ok=True)
            fd = os.open(lock, os.O_WRONLY | os.O_CREAT, 0o666)
        with process_lock.held(fd, lock, Deadline(_LOCK_TIME)):
            yield

    def begun(self) -> set[str]:
        """Returns the names of the trials that have a folder or a record."""
        with self.explained():
            records = map(os.path.splitext, files.list_folder(f"{self.path}/records"))
            return {*files.list_folder(self.home), *(n for n, end in records if end == ".json")}

    def has_only_old_records(self) -> bool:
        return bool(self.begun()) and not os.path.exists(f"{self.path}/records")

    def batches(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields the name and the record of each array job, oldest first."""
        for file in sorted(files.list_folder(f"{self.path}/batches")):
            if file.endswith(".json") and "trials" in (batch := self.read(f"batches/{file}")):
                yield file.removesuffix(".json"), batch

    def job_logs(self) -> dict[int, str]:
        """Returns the log of the last task that each trial was sent to, by the trial's number."""
        return {
            number: f"{self.path}/batches/{batch.get('job')}.{task}.log"
            for _, batch in self.batches()
            for task, number in enumerate(batch["trials"], start=1)
        }

    def record(self, name: str) -> dict[str, Any]:
        """Returns the trial's record, or else its copy. With neither, it has still to run.

        So has a finished trial whose folder has been deleted.
        """
        own, copy = _record_files(name)
        stored = self._record_in(own) or self._record_in(copy)
        return {} if stored.get("status") in FINISHED and self._is_deleted(name) else stored

    def standing(self, name: str) -> dict[str, Any]:
        """Returns the record, in which a trial that has died unrecorded is `interrupted`."""
        stored = self.record(name)
        if stored.get("status") == RUNNING and not self._is_running(name):
            stored.update(self.record(name))  # It may have ended just now.
            if stored["status"] == RUNNING:
                stored["status"] = INTERRUPTED
        return stored

    def update(self, name: str, record: dict[str, Any]) -> None:
        """Replaces the trial's record and its copy. Call it with the trial's lock."""
        own, _ = _record_files(name)
        is_final = record["status"] in FINISHED
        with self.explained():
            self._make_records_folder()
            if is_final:  # Without its copy or its result, it must not yet count as finished.
                self._copy_record(name, record)
                for path in (self.result_path(name), self.log_path(name)):
                    with contextlib.suppress(OSError), files.opened(path, follow=True) as fd:
                        os.fsync(fd)
            _rewrite(f"{self.path}/{own}", _encode(record), durably=is_final)
            if not is_final:
                self._copy_record(name, record)

    def lock(self, name: str) -> int | None:
        """Locks the trial and returns the descriptor, or None if it is running elsewhere."""
        if self.record(name).get("status") == RUNNING and self._is_running(name):
            return None
        with self.explained():
            self._make_records_folder()
            os.makedirs(self.trial_path(name), exist_ok=True)
            fd = os.open(self.lock_path(name), os.O_RDWR | os.O_CREAT, 0o666)
            try:
                file_locks.take(fd, exclusive=True)
            except BlockingIOError:
                os.close(fd)
                return None
        return fd

    def reopen(self, name: str) -> bool:
        """Makes a failed trial pending, and sets its result aside. Returns False for any other."""
        with self.locked(), self.explained():
            if (record := self.record(name)).get("status") != FAILED:
                return False
            ends = itertools.chain([""], (f".{n}" for n in itertools.count(2)))
            asides = (f"{self.trial_path(name)}/result.failed{end}.json" for end in ends)
            with contextlib.suppress(FileNotFoundError):
                os.rename(self.result_path(name), next(p for p in asides if not os.path.lexists(p)))
            record.pop("cause", None)
            self.update(name, {**record, "status": PENDING})
        return True

    def open_log(self, name: str) -> TextIO:
        """Opens the log for a run to add to, where the trial cannot delete it."""
        kept, shown = self._logs(name)
        with contextlib.suppress(OSError):
            if not os.path.lexists(kept) and not os.path.islink(shown):
                os.rename(shown, kept)
        with contextlib.suppress(OSError):
            folder = os.path.realpath(self.trial_path(name))
            os.symlink(os.path.relpath(os.path.realpath(kept), folder), shown)
        return open(kept, "a")

    def hand_over_log(self, name: str) -> None:
        """Moves the log into the trial's folder, unless the trial has put its own file there."""
        kept, shown = self._logs(name)
        with contextlib.suppress(OSError):
            if not os.path.lexists(shown) or os.path.samefile(shown, kept):
                os.rename(kept, shown)

    def log_path(self, name: str) -> str:
        kept, shown = self._logs(name)
        with contextlib.suppress(OSError):
            if os.path.samefile(shown, kept):
                return shown
        return kept if os.path.exists(kept) else shown

    def trial_path(self, name: str) -> str:
        return f"{self.home}/{name}"

    def result_path(self, name: str) -> str:
        return f"{self.trial_path(name)}/result.json"

    def lock_path(self, name: str) -> str:
        return f"{self.path}/records/{name}.lock"

    def check_room(self) -> None:
        """Raises StateError unless a file can be written."""
        import tempfile

        with files.explained("write in", self.path), tempfile.TemporaryFile(dir=self.path) as file:
            os.write(file.fileno(), bytes(_ROOM))
            os.fsync(file.fileno())

    def read(self, name: str) -> dict[str, Any]:
        """Returns a JSON file of the folder, or nothing if it is missing or damaged."""
        with self.explained():
            stored = read_object(f"{self.path}/{name}")
        return stored if stored.pop("version", None) == VERSION else {}

    def write(self, name: str, content: dict[str, Any], mode: int | None = None) -> None:
        """Replaces a JSON file of the folder, so that it outlasts a power cut."""
        with self.explained():
            files.replace(f"{self.path}/{name}", _encode(content), mode, durably=True)

    def explained(self) -> contextlib.AbstractContextManager[None]:
        """Turns an OSError into a StateError that names the file."""
        return files.explained("use", self.path, precise=True)

    def _logs(self, name: str) -> tuple[str, str]:
        return f"{self.path}/records/{name}.log", f"{self.trial_path(name)}/output.log"

    def _make_records_folder(self) -> None:
        if not os.path.exists(f"{self.path}/{SPARE_DEFINITION}"):
            os.stat(f"{self.path}/{DEFINITION}")  # A sweep's folder that was deleted must stay so.
        os.makedirs(f"{self.path}/records", exist_ok=True)

    def _copy_record(self, name: str, record: dict[str, Any]) -> None:
        """Writes trial.json, unless the trial has a file of its own by that name."""
        path = f"{self.trial_path(name)}/trial.json"
        with contextlib.suppress(OSError):
            os.makedirs(self.trial_path(name), exist_ok=True)
            is_free = not os.path.lexists(path) or not os.path.getsize(path)
            if is_free or {"version": VERSION, "name": name}.items() <= read_object(path).items():
                _rewrite(path, _encode(record))

    def _record_in(self, file: str) -> dict[str, Any]:
        """Returns nothing if the file is missing, is damaged, or is not one of gpuclaim's."""
        stored = self.read(file)
        is_sound = all(isinstance(stored[key], _FIELDS[key]) for key in _FIELDS.keys() & stored)
        return stored if is_sound and stored.get("status") in _STATUSES else {}

    def _is_deleted(self, name: str) -> bool:
        """The folder itself is no proof, since whatever writes there may have made it again."""
        try:
            os.lstat(f"{self.trial_path(name)}/trial.json")
        except OSError as error:
            is_missing = isinstance(error, FileNotFoundError)
            return is_missing and not os.path.lexists(self.result_path(name))
        return False

    def _is_running(self, name: str) -> bool:
        # A trial that began in a folder of version 1 or 2 holds the second.
        for path in (self.lock_path(name), f"{self.trial_path(name)}/lock"):
            with contextlib.suppress(OSError), files.opened(path) as fd:
                if file_locks.has_writer(fd):
                    return True
        return False


def _record_files(name: str) -> tuple[str, str]:
    return f"records/{name}.json", f"trials/{name}/trial.json"


def read_object(path: str, limit: int = files.MAX_READ) -> dict[str, Any]:
    """Returns the JSON object in a file, or nothing if there is none."""
    missing = (FileNotFoundError, NotADirectoryError, IsADirectoryError, BlockingIOError)
    with contextlib.suppress(*missing, ValueError, RecursionError):
        stored = json.loads(files.read_bytes(path, limit, follow=True))
        return stored if isinstance(stored, dict) else {}
    return {}


def _rewrite(path: str, text: str, durably: bool = False) -> None:
    try:
        files.replace(path, text, mode=None, durably=durably)
    except OSError:
        if not os.path.exists(path):
            raise
        # A full disk has no room for a new file, but the old one's last block usually has.
        with open(path, "r+") as file:
            file.write(text)
            file.truncate()


def _encode(content: dict[str, Any]) -> str:
    return json.dumps({"version": VERSION, **content}, indent=1) + "\n"
