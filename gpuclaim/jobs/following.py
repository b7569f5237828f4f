"""Reads a job's log files as they appear and grow."""

import contextlib
import os
import re

from gpuclaim.base import files

_LONGEST_UNFINISHED_LINE = 4096


class Follower:
    def __init__(self, pattern: str) -> None:
        """Make it before the job starts. Jobs append, and an earlier one's output is not news."""
        self._folder, self._name = os.path.split(pattern)
        self._offsets = {path: os.path.getsize(path) for path in self._paths("{job}")}

    def read(self, job: str, last: bool = False) -> str:
        """What is new, in whole lines until the `last` call."""
        news = b""
        for path in self._paths(job):
            with contextlib.suppress(OSError):
                news += self._read_file(path, last)
        return news.decode(errors="replace")

    def _paths(self, job: str) -> list[str]:
        parts = self._name.replace("{job}", job).split("{task}")
        wanted = re.compile("[0-9]+".join(map(re.escape, parts)))
        names = filter(wanted.fullmatch, files.list_folder(self._folder))
        return [f"{self._folder}/{name}" for name in sorted(names, key=lambda n: (len(n), n))]

    def _read_file(self, path: str, last: bool) -> bytes:
        offset = self._offsets.get(path, 0)
        with open(path, "rb") as file:
            file.seek(offset)
            news = file.read()
        if not last and len(news) < _LONGEST_UNFINISHED_LINE:
            news = news[: max(news.rfind(b"\n"), news.rfind(b"\r")) + 1]
        self._offsets[path] = offset + len(news)
        return news
