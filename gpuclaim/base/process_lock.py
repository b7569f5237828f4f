"""The lock by which processes take turns, which is fasteners' InterProcessLock.

It belongs to the process: children do not inherit it, and threads do not exclude each other.
"""

import contextlib
import importlib
import threading
from collections.abc import Iterator

from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import StateError

# With the library's own pauses, of up to 0.1 s, a burst of prologs takes several times as long.
_FIRST_PAUSE, _LONGEST_PAUSE = 0.001, 0.02


def load_library() -> None:
    """Imports fasteners, which is slow, for a caller that would otherwise only wait."""
    importlib.import_module("fasteners")


@contextlib.contextmanager
def held(fd: int, path: str, deadline: Deadline) -> Iterator[None]:
    """Locks the file that is open as `fd`, and closes it afterwards.

    The caller opens it, because fasteners would follow links and leave its mode to the umask.
    """
    with open(fd, "w") as file:
        import fasteners

        lock = fasteners.InterProcessLock(path)
        lock.lockfile = file
        try:
            taken = lock.acquire(
                delay=_FIRST_PAUSE, max_delay=_LONGEST_PAUSE, timeout=deadline.left
            )
        except (OSError, threading.ThreadError) as error:
            raise StateError(f"cannot lock {path}: {error.__context__ or error}") from None
        if not taken:
            raise StateError(f"another process keeps {path} locked", "`lslocks` names it")
        try:
            yield
        finally:
            lock.release()
