"""A sweep's folder.

sweep.json              the definition
sweep.lock              locked while that is being written
trials/NAME/trial.json  parameters, status, duration and peak GPU memory
trials/NAME/output.log
trials/NAME/result.json what the trial itself reports
trials/NAME/lock        locked for as long as any process of the trial lives
finished/NAME.STATUS    empty; listing these is much quicker than reading every trial.json
batches/TIME.json       the trials of one array job
batches/JOB.TASK.log    what a task printed before its trial began
"""

import contextlib
import json
import os
from collections.abc import Iterator
from typing import Any

from gpuclaim.base import file_locks, files, process_lock
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import RequestError, StateError
from gpuclaim.sweep.trials import Stage, Trials

VERSION = 1
WITH_STAGES = 2
"""The version of a sweep.json that has been extended, or has samples."""
SUCCEEDED, FAILED = "succeeded", "failed"
RUNNING, INTERRUPTED, PENDING = "running", "interrupted", "pending"
FINISHED = (SUCCEEDED, FAILED)
_ROOM = 4096
_LOCK_TIME = 300


class SweepFolder:
    """Reads and writes a sweep's files. Several processes and hosts may do so at once."""

    def __init__(self, path: "str | os.PathLike[str]") -> None:
        if not os.fspath(path):
            raise RequestError("the folder's name is empty")
        self.path = files.absolute(os.path.expanduser(path))

    def prepare(self, wanted: Stage, extend: bool = False) -> Trials:
        """Starts or extends the folder, or checks that it holds this sweep. Returns its trials."""
        trials, new = self.with_stage(wanted, extend)
        with self.explained():
            if new:
                os.makedirs(self.path, exist_ok=True)
                lock = f"{self.path}/sweep.lock"
                fd = os.open(lock, os.O_WRONLY | os.O_CREAT, 0o666)
                with process_lock.held(fd, lock, Deadline(_LOCK_TIME)):
                    trials, _ = self.with_stage(wanted, extend)  # Another may have been first.
                    self._store(trials)
            for part in ("trials", "finished"):
                os.makedirs(f"{self.path}/{part}", exist_ok=True)
        return trials

    def with_stage(self, wanted: Stage, extend: bool) -> tuple[Trials, int]:
        """Returns the trials that `prepare` would, and how many are new. It writes nothing."""
        if not os.path.exists(self._definition):
            if not self.begun():
                return Trials([wanted], f"{self.path}/trials"), len(wanted.chosen)
            if not os.path.exists(self._definition):  # Another sweep may have begun just now.
                raise RequestError(f"{self.path} has trials, but no sweep.json; use another folder")
        stored = self.trials()
        if not (changed := stored.differences(wanted)):
            return stored, 0
        if not extend:
            remedy = "" if "command" in changed else ", or add to this one with --extend"
            raise RequestError(
                f"{self.path} holds a sweep with other {' and '.join(changed)} "
                f"(see its sweep.json); use another folder{remedy}"
            )
        extended = stored.extended(wanted)
        return extended, len(extended) - len(stored)

    def trials(self) -> Trials:
        if not os.path.exists(self._definition):
            raise RequestError(f"{self.path} is not a sweep's folder: it has no sweep.json")
        try:
            stored = self.read("sweep.json")
            stages = map(Stage.decode, [stored, *stored.get("extensions", ())])
            return Trials(list(stages), f"{self.path}/trials")
        except (LookupError, TypeError, ValueError):
            raise StateError(f"{self._definition} is damaged") from None

    def _store(self, trials: Trials) -> None:
        first, *later = (stage.encode() for stage in trials.stages)
        if later or "samples" in first:
            first.update(version=WITH_STAGES, extensions=later)
        self.write("sweep.json", first)

    def begun(self) -> set[str]:
        """Returns the names of the trials that have a folder."""
        with self.explained():
            return set(files.list_folder(f"{self.path}/trials"))

    def batches(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Yields the name and the record of each array job, oldest first."""
        for file in sorted(files.list_folder(f"{self.path}/batches")):
            if file.endswith(".json"):
                yield file.removesuffix(".json"), self.read(f"batches/{file}")

    def job_logs(self) -> dict[int, str]:
        """Returns the log of the last task that each trial was sent to, by the trial's number."""
        return {
            number: f"{self.path}/batches/{batch.get('job')}.{task}.log"
            for _, batch in self.batches()
            for task, number in enumerate(batch.get("trials", ()), start=1)
        }

    def finished(self) -> dict[str, str]:
        """Returns the finished trials' statuses by name. One with no record has been deleted."""
        marks = self.marks().items()
        return {n: s for n, s in marks if os.path.exists(f"{self.trial_path(n)}/trial.json")}

    def marks(self) -> dict[str, str]:
        """Returns the statuses that finished/ lists, by name. This opens no trial's folder."""
        with self.explained():
            marks = (mark.rpartition(".") for mark in files.list_folder(f"{self.path}/finished"))
            return {name: status for name, _, status in marks if status in FINISHED}

    def record(self, name: str) -> dict[str, Any]:
        """Returns trial.json, or nothing if the trial has not begun or a power cut emptied it."""
        return self.read(f"trials/{name}/trial.json")

    def standing(self, name: str) -> dict[str, Any]:
        """Returns the record, in which a trial that has died unrecorded is `interrupted`."""
        stored = self.record(name)
        if stored.get("status") == RUNNING and not self.is_running(name):
            stored.update(self.record(name))  # It may have ended just now.
            if stored["status"] == RUNNING:
                stored["status"] = INTERRUPTED
        return stored

    def has(self, name: str) -> bool:
        """Whether a started trial's folder is still there. One that was made again has no lock."""
        return os.path.exists(f"{self.trial_path(name)}/lock")

    def check_room(self) -> None:
        """Raises StateError unless a file can be written."""
        import tempfile

        with files.explained("write in", self.path), tempfile.TemporaryFile(dir=self.path) as file:
            os.write(file.fileno(), bytes(_ROOM))
            os.fsync(file.fileno())

    def is_running(self, name: str) -> bool:
        with contextlib.suppress(OSError), files.opened(f"{self.trial_path(name)}/lock") as fd:
            return file_locks.has_writer(fd)
        return False

    def update(self, name: str, record: dict[str, Any]) -> None:
        """Replaces the trial's record and its mark. Call it with the trial's lock."""
        for status in FINISHED:
            files.remove(f"{self.path}/finished/{name}.{status}")
        try:
            self.write(f"trials/{name}/trial.json", record)
        except StateError:
            if record["status"] not in FINISHED:
                raise
            # A full disk has no room for a new file, but the old one's last block usually has.
            with self.explained(), open(f"{self.trial_path(name)}/trial.json", "r+") as file:
                file.write(_encode(record))
                file.truncate()
        self.mark(name, record["status"])

    def mark(self, name: str, status: str) -> None:
        """Lists the trial in finished/, if the status is a final one."""
        if status in FINISHED:
            with self.explained(), open(f"{self.path}/finished/{name}.{status}", "w"):
                pass

    def lock(self, name: str) -> int | None:
        """Locks the trial and returns the descriptor, or None if it is running elsewhere."""
        with self.explained():
            os.stat(self._definition)  # A sweep's folder that has been deleted must stay so.
            os.makedirs(self.trial_path(name), exist_ok=True)
            fd = os.open(f"{self.trial_path(name)}/lock", os.O_RDWR | os.O_CREAT, 0o666)
            try:
                file_locks.take(fd, exclusive=True)
            except BlockingIOError:
                os.close(fd)
                return None
        return fd

    def reopen(self, name: str) -> None:
        """Makes a finished trial pending again. Its log is added to, and its result set aside."""
        with self.explained():
            # Processes that the last run left behind must not keep the next one off.
            files.remove(f"{self.trial_path(name)}/lock")
            with contextlib.suppress(FileNotFoundError):
                result = f"{self.trial_path(name)}/result"
                os.replace(f"{result}.json", f"{result}.failed.json")
            record = {key: value for key, value in self.record(name).items() if key != "cause"}
            self.update(name, {**record, "status": PENDING})

    def trial_path(self, name: str) -> str:
        return f"{self.path}/trials/{name}"

    def log_path(self, name: str) -> str:
        return f"{self.trial_path(name)}/output.log"

    def read(self, name: str) -> dict[str, Any]:
        """Returns a JSON file of the folder, or nothing if it is missing or damaged."""
        path = f"{self.path}/{name}"
        with (
            self.explained(),
            contextlib.suppress(FileNotFoundError, ValueError),
            open(path, "rb") as file,
        ):
            if isinstance(stored := json.load(file), dict):
                known = (VERSION, WITH_STAGES) if "extensions" in stored else (VERSION,)
                if stored.pop("version", None) not in known:
                    raise StateError(f"{path} is of an unknown version; upgrade gpuclaim")
                return stored
        return {}

    def write(self, name: str, content: dict[str, Any]) -> None:
        """Replaces a JSON file of the folder."""
        with self.explained():
            files.replace(f"{self.path}/{name}", _encode(content), mode=None)

    @property
    def _definition(self) -> str:
        return f"{self.path}/sweep.json"

    def explained(self) -> contextlib.AbstractContextManager[None]:
        """Turns an OSError into a StateError that names the file."""
        return files.explained("use", self.path, precise=True)


def _encode(content: dict[str, Any]) -> str:
    return json.dumps({"version": VERSION, **content}, indent=1) + "\n"
