"""What a process needs if it stays as a command's parent."""

import contextlib
import ctypes
import os
import resource
import signal
from collections.abc import Callable
from typing import NoReturn

from gpuclaim.base.deadline import Deadline
from gpuclaim.base.processes import ProcessId

FORWARDED_SIGNALS = {signal.SIGTERM, signal.SIGHUP, signal.SIGINT, signal.SIGQUIT}
FORWARDED_SIGNALS |= {signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU}
CANNOT_RUN = 127
LATE_SIGNAL_TIME = 3
"""Slurm signals a job's processes one by one, so a command can end before its parent is told."""
TIME_TO_FOLLOW = 1
"""A `tee` or a logger's helper ends by itself just after the program, and may still be writing."""
_SET_PARENT_DEATH_SIGNAL, _SET_CHILD_SUBREAPER = 1, 36


def adopt_orphans() -> None:
    """Makes this process the parent of any descendant that loses its own."""
    ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def fork() -> int:
    """Forks a child that dies with this process. SIGKILL cannot be passed on in any other way."""
    parent = os.getpid()
    if not (child := os.fork()):
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
        if os.getppid() != parent:
            os._exit(1)
    return child


def reap(block: bool = False) -> dict[int, int]:
    """Collects the children that have ended, or waits for all. Returns their statuses, by pid."""
    statuses = {}
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, 0 if block else os.WNOHANG))[0]:
            statuses[ended[0]] = os.waitstatus_to_exitcode(ended[1])
    return statuses


def outlasting(find: Callable[[], list[ProcessId]], deadline: Deadline) -> list[ProcessId]:
    """Waits until `find` returns no process. At the deadline, it returns those that are left."""
    while (left := find()) and deadline.pause(0.05):
        pass
    return left


def say(text: str, fd: int = 2) -> None:
    """Adds a line of gpuclaim's own to the command's output, if there is room."""
    with contextlib.suppress(OSError):
        os.write(fd, os.fsencode(f"gpuclaim: {text}\n"))


def end_as(status: int) -> NoReturn:
    """Exits with the status or, if it is negative, dies of that signal."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    os._exit(status)  # A thread may be stuck in the driver.
