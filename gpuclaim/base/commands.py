"""Runs a program to its end, always with a deadline."""

import shlex
import subprocess
import threading
from collections.abc import Mapping, Sequence
from typing import IO, Any

from gpuclaim.base.children import kill_group
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import GpuClaimError, SchedulerError

_DEFAULT_TIME = 60
_CANCEL_INTERVAL = 0.1


def run(
    command: Sequence[str],
    environment: Mapping[str, str] | None = None,
    deadline: Deadline | None = None,
    *,
    failure: type[GpuClaimError] = SchedulerError,
    name: str = "",
    cancel: threading.Event | None = None,
    stdin: IO[bytes] | None = None,
    stdout: IO[bytes] | None = None,
    **identity: Any,
) -> subprocess.CompletedProcess[str]:
    """Runs the command, and returns its exit status and what it printed.

    Raises `failure` if it cannot start or runs past the deadline, which is a minute unless given.
    It is killed with its children at the deadline, on Ctrl-C, or once `cancel` is set.
    With `stdout`, its output goes to that file instead. `identity` has Popen's `user` and groups.
    """
    deadline = deadline or Deadline(_DEFAULT_TIME)
    too_late = f"`{name or shlex.join(command)}` gave no answer in {deadline.left:.0f} s"
    try:
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=stdin or subprocess.DEVNULL,
            stdout=stdout or subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
            **identity,
        )
    except OSError as error:
        raise failure(f"cannot run {command[0]}: {error.strerror}") from None
    # subprocess.run would wait without limit for a killed program that is stuck in the kernel.
    try:
        while True:
            try:
                printed = process.communicate(timeout=min(deadline.left, _CANCEL_INTERVAL))
                break
            except subprocess.TimeoutExpired:
                if not deadline.left or (cancel and cancel.is_set()):
                    raise failure(too_late) from None
    except BaseException:
        kill_group(process.pid)
        raise
    said, complained = ((stream or b"").decode(errors="replace") for stream in printed)
    return subprocess.CompletedProcess(command, process.returncode, said, complained)


def output(
    *command: str, environment: Mapping[str, str] | None = None, deadline: Deadline | None = None
) -> str:
    """Returns what a scheduler's client program prints. Raises SchedulerError if it fails."""
    done = run(command, environment, deadline)
    if done.returncode:
        said = " ".join((done.stderr or done.stdout).split())
        raise SchedulerError(f"`{shlex.join(command)}` failed: {said}")
    return done.stdout
