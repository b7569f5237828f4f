"""Reads a job's log files as they appear and grow."""

import codecs
import contextlib
import os
import re

from gpuclaim.base import files

_LONGEST_UNFINISHED_LINE = 4096


class Follower:
    """The new output in the logs that match a pattern. Make it before the job starts: jobs
    append, and an earlier job's output is left out."""

    def __init__(self, pattern: str) -> None:
        self._folder, self._name = os.path.split(pattern)
        self._logs = {path: _Log(path, os.path.getsize(path)) for path in self._paths("{job}")}

    def read(self, job: str, last: bool = False) -> str:
        """Returns what is new, in whole lines until the `last` call."""
        news = ""
        for path in self._paths(job):
            with contextlib.suppress(OSError):
                news += self._logs.setdefault(path, _Log(path, 0)).read(last)
        return news

    def _paths(self, job: str) -> list[str]:
        parts = self._name.replace("{job}", job).split("{task}")
        wanted = re.compile("[0-9]+".join(map(re.escape, parts)))
        names = filter(wanted.fullmatch, files.list_folder(self._folder))
        return [f"{self._folder}/{name}" for name in sorted(names, key=lambda n: (len(n), n))]


class _Log:
    """One log. It is opened for each read: an array has thousands, and NFS caches open files."""

    def __init__(self, path: str, offset: int) -> None:
        self._path, self._offset, self._unfinished = path, offset, ""
        self._decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode

    def read(self, last: bool) -> str:
        with open(self._path, "rb") as file:
            file.seek(self._offset)
            text = self._unfinished + self._decode(file.read(), last)
            self._offset = file.tell()
        end = max(text.rfind("\n"), text.rfind("\r")) + 1
        if last or len(text) - end >= _LONGEST_UNFINISHED_LINE:
            end = len(text)
        self._unfinished = text[end:]
        return text[:end]
