"""The locks of safe-gpu and gpu_allocator, which choose by what nvidia-smi shows."""

import contextlib
import logging
from collections.abc import Iterator

from gpuclaim.base import file_locks, files
from gpuclaim.base.deadline import Deadline

PATHS = (
    "/tmp/safe_gpu/gpu-lock-magic-RaNdOM-This_Name-NEED_BE-THE_SAME-Across_Users",
    "/tmp/gpu_allocation_lock",
)
# safe-gpu keeps its lock while CUDA starts, which can take 15 s.
_TIMEOUT = 30.0


@contextlib.contextmanager
def held() -> Iterator[bool]:
    """Holds those of the locks that exist, and gives whether there are any.

    They are taken shared, so that gpuclaim's own claims go ahead together.
    """
    timeout, found = Deadline(_TIMEOUT), False
    with contextlib.ExitStack() as stack:
        for path in PATHS:
            with contextlib.suppress(OSError):
                fd = stack.enter_context(files.opened(path))
                _take(fd, path, timeout)
                # A process forked meanwhile shares the lock, so closing would not drop it.
                stack.callback(file_locks.drop, fd)
                found = True
        yield found


def _take(fd: int, path: str, timeout: Deadline) -> None:
    while True:
        try:
            return file_locks.take(fd, exclusive=False)
        except BlockingIOError:
            if not timeout.pause(0.02):
                logging.getLogger("gpuclaim").warning("gpuclaim: going on without %s", path)
                return None
