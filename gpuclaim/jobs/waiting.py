"""Waits for a job's end. It shows the job's log, and says why it is queued or has failed."""

import codecs
import contextlib
import logging
import os
import re
import sys
import time
from collections.abc import Iterator, Mapping

from gpuclaim.base import files
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError, UnknownEndingError
from gpuclaim.base.text import printable
from gpuclaim.schedulers.watch import QUEUED, RUNNING, Watch

BLOCK = 1 << 20
"""The most that is read at once. Only a longer line comes in pieces."""
_INTERVAL = 0.2
# Why a job waits is a costly question, and is asked ever less often.
_FIRST_QUESTION, _LONGEST_BETWEEN_QUESTIONS = 3.0, 600.0


class Follower:
    """The output in the logs that match a pattern, each from its place in `starts` on."""

    def __init__(self, pattern: str, starts: Mapping[str, int]) -> None:
        self._folder, self._name = os.path.split(pattern)
        self._logs = {path: _Log(path, start) for path, start in starts.items()}

    @staticmethod
    def ends_of_logs(pattern: str) -> dict[str, int]:
        """Returns where a new job's output will start. Jobs append."""
        return {path: os.path.getsize(path) for path in Follower(pattern, {}).paths("{job}")}

    def read(self, job: str, last: bool = False) -> Iterator[str]:
        """Yields what is new, in whole lines until the `last` call."""
        for path in self.paths(job):
            text = "\n"
            with contextlib.suppress(OSError):
                for text in self._logs.setdefault(path, _Log(path, 0)).read(last):
                    yield text
            if last and "{task}" in self._name and not text.endswith("\n"):
                yield "\n"  # The next task's first line must not run on from this one's last.

    def paths(self, job: str) -> list[str]:
        parts = self._name.replace("{job}", job).split("{task}")
        wanted = re.compile("[0-9]+".join(map(re.escape, parts)))
        names = filter(wanted.fullmatch, files.list_folder(self._folder))
        return [f"{self._folder}/{name}" for name in sorted(names, key=lambda n: (len(n), n))]


class _Log:
    """One log. It is opened for each read: an array has thousands, and NFS caches open files.

    An unfinished line stays in the file, and is read again next time.
    """

    def __init__(self, path: str, offset: int) -> None:
        self._path, self._offset = path, offset
        self._decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode

    def read(self, last: bool) -> Iterator[str]:
        with open(self._path, "rb") as file:
            size = os.fstat(file.fileno()).st_size
            if size < self._offset:  # The job has emptied it.
                self._offset = 0
            while self._offset < size:
                block = os.pread(file.fileno(), BLOCK, self._offset)
                is_end = last and self._offset + len(block) >= size
                whole_lines = max(block.rfind(b"\n"), block.rfind(b"\r")) + 1
                if not is_end and (whole_lines or len(block) < BLOCK):
                    block = block[:whole_lines]
                if not block:
                    return
                self._offset += len(block)
                yield self._decode(block, is_end)


log = logging.getLogger("gpuclaim")


def output_until_end(watch: Watch, follower: Follower) -> Iterator[str]:
    """Yields the job's output as it comes."""
    while watch.state() in (QUEUED, RUNNING):
        yield from follower.read(watch.job)
        time.sleep(_INTERVAL)
    yield from follower.read(watch.job, last=True)
    if stuck := watch.state().reason:
        raise SchedulerError(stuck)


def wait(watch: Watch, timeout: Deadline, follower: Follower | None = None) -> int:
    """Returns the job's exit status. Meanwhile, `follower` copies its output to sys.stdout."""
    pause, next_question, said = _FIRST_QUESTION, Deadline(_FIRST_QUESTION), set()
    while True:
        ending, state = watch.result(), watch.state()
        stuck = state.reason
        if state == QUEUED and not next_question.left:
            pause = min(2 * pause, _LONGEST_BETWEEN_QUESTIONS)
            next_question = Deadline(pause)
            with contextlib.suppress(SchedulerError):
                if (reason := watch.why_waiting()) and reason not in said:
                    said.add(reason)
                    log.warning("gpuclaim: job %s is waiting: %s", watch.job, printable(reason))
        if follower:  # Read after asking, or the job's last words could be missed.
            for text in follower.read(watch.job, last=bool(ending or stuck)):
                sys.stdout.write(text)
            sys.stdout.flush()
        if stuck:
            raise SchedulerError(stuck)
        if ending:
            if ending.status is None:
                raise UnknownEndingError(f"job {watch.job} {ending.reason}")
            if ending.reason:
                log.warning("gpuclaim: job %s %s", watch.job, ending.reason)
            return ending.status
        if not timeout.pause(_INTERVAL):
            raise TimeoutError(f"job {watch.job} has not ended yet")
