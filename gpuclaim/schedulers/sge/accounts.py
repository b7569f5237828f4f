"""What the cell's accounting file says of hosts, which may since have left the cell."""

import contextlib
import fileinput
import glob
import os
import re
from collections.abc import Iterator

from gpuclaim.base import files
from gpuclaim.schedulers.sge.cell import common_folder

_HOST, _START, _END = 1, 9, 10


def hosts_of_gpu_jobs(gpu_complex: str, since: float, until: float) -> list[str]:
    """Returns the hosts that ran jobs which asked for GPUs, slices or shares, if that is known."""
    name, hosts = gpu_complex.encode(), {}
    request = re.compile(rb"[ ,](%s|gpu_share|gpu_[0-9][\w.]*)=[0.]*[1-9]" % re.escape(name))
    for line in (line for line in _lines(since) if b"gpu" in line or name in line):
        fields = line.split(b":", _END + 1)
        with contextlib.suppress(IndexError, ValueError):
            is_new = fields[_HOST] not in hosts
            has_run = 0 < int(fields[_START]) < until and int(fields[_END]) >= since
            if is_new and has_run and request.search(fields[-1]):
                hosts[fields[_HOST]] = fields[_HOST].decode()
    return list(hosts.values())


def _lines(since: float) -> Iterator[bytes]:
    """Yields those of the file, and of its rotated copies that are not too old to matter."""
    for path in glob.glob(f"{glob.escape(common_folder())}/accounting*"):
        with files.explained("read", path):
            if os.path.isfile(path) and os.path.getmtime(path) >= since:
                with fileinput.hook_compressed(path, "rb") as file:
                    yield from file
