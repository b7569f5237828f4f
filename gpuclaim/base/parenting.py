"""What a process needs if it stays as a command's parent."""

import contextlib
import ctypes
import os
import resource
import signal
from typing import NoReturn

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


def end_as(status: int) -> NoReturn:
    """Exits with the status or, if it is negative, dies of that signal."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        with contextlib.suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [-status])
        signal.raise_signal(-status)
    os._exit(status)  # A thread may be stuck in the driver.
