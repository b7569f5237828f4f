"""How long a monitor of the whole node runs. `launch.start_for_node` has started it."""

import contextlib
import os
import time
from collections.abc import Callable

from gpuclaim.base import children, file_locks
from gpuclaim.base.errors import GpuClaimError
from gpuclaim.monitor import launch

_LOCK = 0
_SHORTEST_PAUSE, _LONGEST_PAUSE = 5.0, 300.0
# A look that has to wake the GPUs takes seconds, and must not keep the driver busy.
_QUICK_LOOK, _PAUSE_PER_SECOND = 1.0, 10


def keep_looking(name: str, look: Callable[[], bool], usual_pause: float = _SHORTEST_PAUSE) -> None:
    """Calls `look` until it returns False, and nobody has wanted it since."""
    children.close_other_descriptors()
    os.chdir("/")
    pause, started = _SHORTEST_PAUSE, time.monotonic()
    # If the file is deleted, the next hook starts another monitor with a new one.
    while os.fstat(_LOCK).st_nlink or not os.path.exists(launch.lock_path(name)):
        wanted = os.fstat(_LOCK).st_mtime_ns
        time.sleep(pause)
        began, goes_on = time.monotonic(), True
        with contextlib.suppress(GpuClaimError, OSError):
            goes_on = look()
        if not goes_on and not _was_wanted_since(wanted):
            return
        usual = min(_SHORTEST_PAUSE + (began - started) / 20, usual_pause)
        slowness = max(0, time.monotonic() - began - _QUICK_LOOK)
        pause = min(usual + _PAUSE_PER_SECOND * slowness, _LONGEST_PAUSE)


def seconds_since_wanted() -> float:
    return time.time() - os.fstat(_LOCK).st_mtime


def _was_wanted_since(touched: int) -> bool:
    """The lock is let go first, so a hook either starts a new monitor or is noticed here."""
    file_locks.drop(_LOCK)
    if os.fstat(_LOCK).st_mtime_ns == touched:
        return False
    try:
        file_locks.take(_LOCK, exclusive=True)
    except BlockingIOError:
        return False
    return True
