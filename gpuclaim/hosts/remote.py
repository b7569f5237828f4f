"""Runs gpuclaim's commands on other hosts, over ssh."""

import os
import re
import shlex
import shutil
import sys
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import msgspec

from gpuclaim.base import commands
from gpuclaim.base.checks import checked
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import GpuClaimError, RequestError
from gpuclaim.base.text import printable
from gpuclaim.base.units import parse_duration
from gpuclaim.status.schema import RemoteStatus, Status

T = TypeVar("T")

MAX_HOSTS = 1024
_MOST_AT_ONCE = 64
# A line on each side of the answer sets it apart from what the shell's own files print.
_MARK = "gpuclaim-answer"


def survey(hosts: Sequence[str], timeout: float | str) -> list[RemoteStatus]:
    """Asks all the hosts for their status at once, and returns the answers in the same order."""
    seconds = checked("timeout", parse_duration, timeout)
    if not 0 < len(hosts) <= MAX_HOSTS:
        raise RequestError(f"name from 1 to {MAX_HOSTS} hosts")
    for position, host in enumerate(hosts):
        if not re.fullmatch(r"(\w[\w.-]*@)?\w[\w.-]*", host, re.ASCII):
            raise RequestError(f"{host!r} is not a host's name")
        if host in hosts[:position]:
            raise RequestError(f"{host} is named twice")
    cancel = threading.Event()
    with ThreadPoolExecutor(_MOST_AT_ONCE) as threads:
        try:
            return list(threads.map(lambda host: _ask(host, seconds, cancel), hosts))
        finally:
            cancel.set()  # Ends each ssh that Ctrl-C has left running.


def run(
    host: str, arguments: Sequence[str], seconds: float, cancel: threading.Event | None = None
) -> str:
    """Runs a gpuclaim command on the host, and returns its output."""
    if not (ssh := shutil.which("ssh")):
        raise RequestError("ssh is not installed")
    # A login shell may lack the virtual environment, which is usually at the same path there.
    here = shlex.quote(os.path.dirname(sys.executable))
    mark = f"echo && echo {_MARK}"
    script = f'{mark} && PATH={here}:"$PATH" gpuclaim {shlex.join(arguments)} && {mark}'
    command = [ssh, "-T", "-o", "BatchMode=yes", "--", host, shlex.join(["sh", "-c", script])]
    done = commands.run(command, deadline=Deadline(seconds), name="ssh", cancel=cancel)
    if done.returncode:
        raise GpuClaimError(printable((done.stderr.strip() or "ssh failed").splitlines()[-1]))
    return done.stdout.partition(f"\n{_MARK}\n")[2].partition(f"\n{_MARK}\n")[0]


def decode(answer: str, schema: type[T]) -> T:
    """Returns the JSON document, or raises GpuClaimError if it does not fit the schema."""
    try:
        return msgspec.json.decode(answer, type=schema)
    except (msgspec.DecodeError, RecursionError) as error:
        raise GpuClaimError(f"its answer is not gpuclaim's: {error}") from None


def _ask(host: str, seconds: float, cancel: threading.Event) -> RemoteStatus:
    try:
        status = decode(run(host, ["status", "--json"], seconds, cancel), Status)
    except GpuClaimError as error:
        return {"host": host, "gpus": [], "queue": [], "error": str(error)}
    return {**status, "host": host, "error": None}
