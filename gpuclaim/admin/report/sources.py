"""Reads lines of history: from files, from this node, or from other hosts."""

import bz2
import codecs
import contextlib
import functools
import glob
import gzip
import itertools
import json
import lzma
import os
import queue
import threading
import time
import zlib
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Sequence
from typing import IO, Any

import msgspec

from gpuclaim import config, schedulers
from gpuclaim.admin.report.selection import Period
from gpuclaim.base import children, files
from gpuclaim.base.errors import GpuClaimError, RequestError
from gpuclaim.base.text import counted, short_host
from gpuclaim.claims import history, whole_node
from gpuclaim.claims.history_lines import Line
from gpuclaim.claims.ledger import FOUND_DEAD, RELEASED
from gpuclaim.hosts import names, remote
from gpuclaim.node.gpus import cards
from gpuclaim.node.names import is_named
from gpuclaim.node.probe import take_snapshot
from gpuclaim.schedulers.client import BatchClient

_LONGEST_LINE = 1 << 20
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_BATCH, _MOST_BATCHES = 500, 16
_DRIVER_TIME = 10


class Sources:
    """Yields lines, and keeps count of what could not be read. That costs only itself."""

    def __init__(self, period: Period) -> None:
        self._period = period
        self._decode_one = msgspec.json.Decoder(Line).decode
        self.skipped = Counter[str]()
        """For each file or host, how many lines were torn, or are of a later version."""
        self.failed: dict[str, str] = {}
        """The cause, for each file or host that could not be read to its end."""
        self.found_any = False
        self._had_jobs: set[str] = set()

    def gaps(self) -> list[str]:
        """Returns a sentence for each thing that the report lacks."""
        skipped = self.skipped.items()
        return [
            *(f"{each}: skipped {counted(n, 'unreadable line')}" for each, n in skipped),
            *(f"cannot read {each}: {cause}" for each, cause in self.failed.items()),
        ]

    def find_hosts(self, lists: Sequence[str]) -> list[str]:
        """Expands the lists. Here @all includes the hosts that had GPUs in the period."""
        former: dict[str, bool] = {}
        client = schedulers.client_for(None) if names.ALL in names.split(lists) else None
        try:
            if isinstance(client, BatchClient):
                former = client.former_gpu_hosts(*self._period)
        except (GpuClaimError, EOFError, zlib.error) as error:
            self.failed["which hosts had GPU jobs"] = str(error)
        self._had_jobs = {short_host(host) for host, is_sure in former.items() if is_sure}
        return names.expand(lists, also_in_all=former)

    def files(self, paths: Sequence[str]) -> Iterator[Line]:
        """Reads files, which are compressed if their names end in .gz, .bz2 or .xz."""
        for path in paths:
            if not os.path.exists(path):
                raise RequestError(f"cannot read {path}: there is no such file")
        for path in {os.path.realpath(path): path for path in paths}.values():
            try:
                with _OPENERS.get(os.path.splitext(path)[1], open)(path, "rb") as file:
                    first = file.readline(_LONGEST_LINE).removeprefix(codecs.BOM_UTF8)
                    yield from self._decode(path, itertools.chain([first], _texts(file)))
            except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
                self.failed[path] = str(getattr(error, "strerror", "") or error)

    def this_node(self, with_capacity: bool) -> Iterator[Line]:
        """Reads the claims that have not ended, and then the history with its rotated copies."""
        if with_capacity:
            yield _capacity()
        ledger = schedulers.job_ledger()
        claims, live = ledger.read(), ledger.live()
        # In this order, a job that ends meanwhile is met twice, and not missed.
        for claim in (claim for claim in claims if claim.created):
            how = RELEASED if claim in live else FOUND_DEAD
            line = history.describe(claim, ledger.ending_now(claim, how))
            text = json.dumps({**line, "running": claim in live})
            yield from self._decode(claim.describe(), [text.encode()])
        yield from self._unsaved()
        yield from self.files(sorted(glob.glob(f"{history.PATH}*")))

    def _unsaved(self) -> Iterator[Line]:
        """Reads the lines that are not in the history yet, and names any that have been lost."""
        waiting = set()
        for path in glob.glob(f"{history.UNSAVED}/*"):
            with contextlib.suppress(OSError):  # It may just have been saved.
                yield from self._decode(path, [files.read_bytes(path)])
                waiting.add(os.path.basename(path).partition("@")[0])
        for path in glob.glob(f"{history.MISSING}*"):
            with contextlib.suppress(OSError):
                claim = path.removeprefix(history.MISSING)
                if claim not in waiting and os.stat(path).st_mtime >= self._period.since:
                    self.failed[f"the line of job {claim.split('-')[1]}"] = (
                        "the disk was full when it ended, and the host has restarted since; "
                        f"delete {path} to hear no more of it"
                    )

    def hosts(self, hosts: Sequence[str], options: Sequence[str], seconds: float) -> Iterator[Line]:
        """Has all the hosts send their lines at once. A host waits while too many are unread."""
        batches: queue.Queue[list[Line] | None] = queue.Queue(_MOST_BATCHES)
        cancel, errors = threading.Event(), list[BaseException]()

        def pass_on(host: str, pipe: IO[bytes]) -> None:
            lines = self._decode(host, _between_marks(_texts(pipe)))
            while batch := list(itertools.islice(lines, _BATCH)):
                if any(line.gpus for line in batch):
                    self._had_jobs.discard(short_host(host))
                batches.put(batch)
            pipe.read()

        def fetch(host: str, _: threading.Event) -> None:
            out, into = os.pipe()
            with open(out, "rb") as reader, open(into, "wb") as writer:
                pump = children.start_thread(lambda: pass_on(host, reader))
                try:
                    remote.run(
                        host, ["report", "--lines", *options], seconds, cancel, output=writer
                    )
                    self.found_any = True
                except GpuClaimError as error:
                    self.failed[host] = str(error)
                writer.close()
                pump.join()
            if short_host(host) in self._had_jobs:
                self.failed.setdefault(host, "its history has none of the GPU jobs that ran there")

        def fetch_all() -> None:
            try:
                remote.on_each(hosts, fetch)
            except BaseException as error:
                errors.append(error)
            batches.put(None)

        children.start_thread(fetch_all)
        arriving = iter(batches.get, None)
        try:
            for batch in arriving:
                yield from batch
        finally:
            cancel.set()  # Ends each ssh that Ctrl-C has left running.
            deque(arriving, maxlen=0)
        if errors:
            raise errors[0]

    def _decode(self, source: str, texts: Iterable[bytes]) -> Iterator[Line]:
        decode, since, unreadable = self._decode_one, self._period.since, 0
        last: Line | None = None
        for text in texts:
            try:
                line = decode(text)
            except (ValueError, msgspec.DecodeError, RecursionError):
                unreadable += bool(text.strip())
                continue
            if unreadable:
                # A host's lines are in the order of their ends, but histories may have been joined.
                is_in_order = not last or (last.host == line.host and last.end <= line.end)
                self._skip(source, 0 if is_in_order and line.end < since else unreadable)
                unreadable = 0
            last = line
            self.found_any = True
            yield line
        self._skip(source, unreadable)

    def _skip(self, source: str, count: int) -> None:
        if count:
            self.skipped[source] += count


def _capacity() -> Line:
    """Returns the line that says how many GPUs this host has to give, if that can be found out."""
    now, count = time.time(), 0
    with contextlib.suppress(GpuClaimError):
        copy = whole_node.read()  # A login cannot open them all.
        node = copy.gpus if copy else take_snapshot(_DRIVER_TIME)
        excluded = config.load_leniently()[0].exclude
        count = sum(not is_named(gpu, excluded) for gpu in cards(node))
    return Line(
        history.VERSION, os.uname().nodename, "", None, now, now, False, [], gpus_on_host=count
    )


def _texts(file: IO[bytes]) -> Iterator[bytes]:
    return iter(functools.partial(file.readline, _LONGEST_LINE), b"")


def _between_marks(texts: Iterator[bytes]) -> Iterator[bytes]:
    mark = f"{remote.MARK}\n".encode()
    following = itertools.islice(itertools.dropwhile(mark.__ne__, texts), 1, None)
    return itertools.takewhile(mark.__ne__, following)
