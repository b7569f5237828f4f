"""Runs gpuclaim's commands on other hosts, over ssh."""

import importlib.metadata
import os
import shlex
import shutil
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, TypeVar

import msgspec

from gpuclaim.base import commands
from gpuclaim.base.checks import checked
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import GpuClaimError, RequestError
from gpuclaim.base.text import printable
from gpuclaim.base.units import parse_duration
from gpuclaim.hosts import names
from gpuclaim.status.schema import RemoteStatus, Status

T = TypeVar("T")

_MOST_AT_ONCE = 64
# A line on each side of the answer sets it apart from what the shell's own files print.
MARK = "gpuclaim-answer"
IS_ASKED = "GPUCLAIM_ASKED_BY_ANOTHER_HOST"
"""Tells a command to answer for its own host."""
_SSH_FAILED, _NOT_FOUND = 255, 127
# A shell that ssh starts reads no profile, and so may not know of the scheduler.
_LENT_VARIABLES = ("SGE_ROOT", "SGE_CELL", "SGE_QMASTER_PORT", "SLURM_CONF", "SUDO_USER")
_LENT_PROGRAMS = ("qstat", "scontrol")
# Older releases of msgspec crash if two threads are the first to use a schema.
_DECODING = threading.Lock()


class NotInstalledError(GpuClaimError):
    """The host answers, but has no gpuclaim."""


class _Sender(msgspec.Struct):
    release: str = ""


def survey(hosts: Sequence[str], timeout: float | str) -> list[RemoteStatus]:
    """Asks all the hosts for their status at once, and returns the answers in the same order."""
    seconds = checked("timeout", parse_duration, timeout)
    names.check(list(hosts))
    for position, host in enumerate(hosts):
        if host in hosts[:position]:
            raise RequestError(f"{host} is named twice")
    return on_each(hosts, lambda host, cancel: _ask(host, seconds, cancel))


def on_each(hosts: Sequence[str], task: Callable[[str, threading.Event], T]) -> list[T]:
    """Calls `task(host, cancel)` for all the hosts at once, and returns the results in order."""
    cancel = threading.Event()
    with ThreadPoolExecutor(_MOST_AT_ONCE) as threads:
        try:
            return list(threads.map(lambda host: task(host, cancel), hosts))
        finally:
            cancel.set()  # Ends each ssh that Ctrl-C has left running.


def run(
    host: str,
    arguments: Sequence[str],
    seconds: float,
    cancel: threading.Event | None = None,
    *,
    may_fail: bool = False,
    output: IO[bytes] | None = None,
) -> str:
    """Runs a gpuclaim command on the host, and returns its output.

    With `may_fail`, any command that prints something has answered. A long answer can go to the
    file `output` instead, where it follows a line with MARK.
    """
    mark = f"echo && echo {MARK}"
    script = f"{mark}; {_set_up()}; gpuclaim {shlex.join(arguments)}; ended=$?; {mark}; exit $ended"
    done = _shell(host, script, seconds, cancel, output)
    answer = done.stdout.partition(f"\n{MARK}\n")[2].partition(f"\n{MARK}\n")[0]
    if done.returncode == _NOT_FOUND:
        raise NotInstalledError(f"it has no gpuclaim, in {_own_folder()} or on its PATH")
    if done.returncode and not (may_fail and answer):
        raise GpuClaimError(_complaint(done))
    return answer


def succeeds(host: str, script: str, seconds: float) -> bool:
    """Runs a shell command on the host, and returns whether its exit status was 0."""
    done = _shell(host, script, seconds, None)
    if done.returncode == _SSH_FAILED:
        raise GpuClaimError(_complaint(done))
    return not done.returncode


def _shell(
    host: str,
    script: str,
    seconds: float,
    cancel: threading.Event | None,
    output: IO[bytes] | None = None,
) -> subprocess.CompletedProcess[str]:
    if not (ssh := shutil.which("ssh")):
        raise RequestError("ssh is not installed")
    command = [ssh, "-T", "-o", "BatchMode=yes", "--", host, shlex.join(["sh", "-c", script])]
    return commands.run(
        command, deadline=Deadline(seconds), name="ssh", cancel=cancel, stdout=output
    )


def _complaint(done: subprocess.CompletedProcess[str]) -> str:
    return printable((done.stderr.strip() or "ssh failed").splitlines()[-1])


def _own_folder() -> str:
    return os.path.dirname(sys.executable)


def _set_up() -> str:
    """Returns shell code that seeks gpuclaim and the scheduler where they are on this host."""
    programs = filter(None, map(shutil.which, _LENT_PROGRAMS))
    folders = "".join(f":{shlex.quote(os.path.dirname(os.path.abspath(p)))}" for p in programs)
    lines = [f'PATH={shlex.quote(_own_folder())}:"$PATH"{folders}', f"export {IS_ASKED}=1"]
    for name in (name for name in _LENT_VARIABLES if name in os.environ):
        lines.append(f'[ -n "${name}" ] || export {name}={shlex.quote(os.environ[name])}')
    return "; ".join(lines)


def decode(answer: str, schema: type[T], same_release: bool = False) -> T:
    """Returns the JSON document, or raises GpuClaimError if it does not fit the schema.

    With `same_release`, the document must name this release in its field `release`.
    """
    ours = importlib.metadata.version("gpuclaim")
    upgrade = f"upgrade it to {ours}, which this host has"
    try:
        with _DECODING:
            if same_release and msgspec.json.decode(answer, type=_Sender).release != ours:
                raise GpuClaimError("it has another release of gpuclaim", upgrade)
            return msgspec.json.decode(answer, type=schema)
    except (msgspec.DecodeError, RecursionError) as error:
        raise GpuClaimError(f"its answer is not this gpuclaim's ({error})", upgrade) from None


def _ask(host: str, seconds: float, cancel: threading.Event) -> RemoteStatus:
    try:
        status = decode(run(host, ["status", "--json"], seconds, cancel), Status)
    except GpuClaimError as error:
        return {"host": host, "gpus": [], "queue": [], "error": str(error), "source": "ssh"}
    return {**status, "host": host, "error": None, "source": "ssh"}
