"""Reads a job's log files as they appear and grow."""

import codecs
import contextlib
import os
import re
from collections.abc import Iterator

from gpuclaim.base import files

BLOCK = 1 << 20
"""The most that is read at once. Only a longer line comes in pieces."""


class Follower:
    """The new output in the logs that match a pattern. Make it before the job starts: jobs
    append, and an earlier job's output is left out."""

    def __init__(self, pattern: str) -> None:
        self._folder, self._name = os.path.split(pattern)
        self._logs = {path: _Log(path, os.path.getsize(path)) for path in self._paths("{job}")}

    def read(self, job: str, last: bool = False) -> Iterator[str]:
        """Yields what is new, in whole lines until the `last` call."""
        for path in self._paths(job):
            text = "\n"
            with contextlib.suppress(OSError):
                for text in self._logs.setdefault(path, _Log(path, 0)).read(last):
                    yield text
            if last and "{task}" in self._name and not text.endswith("\n"):
                yield "\n"  # The next task's first line must not run on from this one's last.

    def _paths(self, job: str) -> list[str]:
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
