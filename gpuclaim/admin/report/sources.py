"""Reads lines of history: from files, from this node, or from other hosts."""

import glob
import itertools
import os
import tempfile
import threading
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from fileinput import hook_compressed
from typing import IO

import msgspec

from gpuclaim import schedulers
from gpuclaim.base import files
from gpuclaim.base.errors import GpuClaimError, RequestError
from gpuclaim.claims import history
from gpuclaim.claims.history_schema import Line
from gpuclaim.claims.ledger import FOUND_DEAD, RELEASED
from gpuclaim.hosts import remote

_LONGEST_LINE = 1 << 20
_LATEST, _LARGEST = 1e11, 1e18


class Sources:
    """Yields lines, and keeps count of what could not be read. That costs only itself."""

    def __init__(self) -> None:
        self.skipped = Counter[str]()
        """For each file or host, how many lines were torn, or are of a later version."""
        self.failed: dict[str, str] = {}
        """The cause, for each file or host that could not be read to its end."""
        self.found_any = False

    def files(self, paths: Sequence[str]) -> Iterator[Line]:
        """Reads files, which are compressed if their names end in .gz or .bz2."""
        for path in paths:
            if not os.path.exists(path):
                raise RequestError(f"cannot read {path}: there is no such file")
        for path in {os.path.realpath(path): path for path in paths}.values():
            try:
                with hook_compressed(
                    path, "r", encoding="utf-8-sig", errors="surrogateescape"
                ) as file:
                    yield from self._decode(path, _texts(file))
            except (OSError, EOFError, zlib.error) as error:
                self.failed[path] = str(getattr(error, "strerror", "") or error)

    def this_node(self) -> Iterator[Line]:
        """Reads the claims that have not ended, and then the history with its rotated copies."""
        ledger = schedulers.job_ledger()
        claims, live = ledger.read(), ledger.live()
        # In this order, a job that ends meanwhile is met twice, and not missed.
        for claim in (claim for claim in claims if claim.created):
            self.found_any = True
            how = RELEASED if claim in live else FOUND_DEAD
            line = history.describe(claim, ledger.ending_now(claim, how))
            yield {**line, "running": claim in live}
        yield from self.files(sorted(glob.glob(f"{history.PATH}*")))

    def hosts(self, hosts: Sequence[str], options: Sequence[str], seconds: float) -> Iterator[Line]:
        """Has each host send its own lines. They wait in temporary files, to save memory."""

        def fetch(host: str, cancel: threading.Event) -> None:
            try:
                with open(f"{folder}/{host}", "wb") as file:
                    remote.run(host, ["report", "--lines", *options], seconds, cancel, output=file)
            except GpuClaimError as error:
                self.failed[host] = str(error)

        with (
            files.explained("use", "a temporary folder", "set TMPDIR to one that has room"),
            tempfile.TemporaryDirectory() as folder,
        ):
            remote.on_each(hosts, fetch)
            for host in hosts:
                self.found_any |= host not in self.failed
                with open(f"{folder}/{host}", errors="surrogateescape") as file:
                    yield from self._decode(host, _between_marks(_texts(file)))

    def _decode(self, source: str, texts: Iterable[str]) -> Iterator[Line]:
        decode = msgspec.json.Decoder(Line).decode
        for text in texts:
            try:
                line = _checked(decode(text))
            except (ValueError, msgspec.DecodeError, RecursionError):
                if not text.isspace():
                    self.skipped[source] += 1
            else:
                self.found_any = True
                yield line


def _texts(file: IO[str]) -> Iterator[str]:
    return iter(lambda: file.readline(_LONGEST_LINE), "")


def _between_marks(texts: Iterator[str]) -> Iterator[str]:
    mark = f"{remote.MARK}\n"
    following = itertools.islice(itertools.dropwhile(mark.__ne__, texts), 1, None)
    return itertools.takewhile(mark.__ne__, following)


def _checked(line: Line) -> Line:
    """Returns the line, or raises ValueError if it has an impossible figure."""
    start, is_known = line["start"], 1 <= line["version"] <= history.VERSION
    if start is None or not (is_known and 0 <= start <= _LATEST and 0 <= line["end"] <= _LATEST):
        raise ValueError
    for gpu in line["gpus"]:
        if not (
            0 <= (gpu.get("utilization_percent") or 0) <= 100
            and 0 <= gpu.get("fraction", 1) <= 1
            and 0 <= (gpu.get("energy_joules") or 0) <= _LARGEST
            and 0 <= (gpu.get("peak_memory_mib") or 0) <= _LARGEST
        ):
            raise ValueError
    return line
