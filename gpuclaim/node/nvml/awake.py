"""The warm-up's program: it opens every GPU, and keeps those without persistence mode awake."""

import contextlib
import os
import signal
import time

import pynvml

from gpuclaim.base import children
from gpuclaim.node.nvml.calls import started
from gpuclaim.node.warm_up import LIFETIME

_INTERVAL = 1.0


def _keep_awake(index: int) -> None:
    """Opens a GPU, and returns once it is in persistence mode or fails."""
    with contextlib.suppress(pynvml.NVMLError):
        handle = pynvml.nvmlDeviceGetHandleByIndex(index)
        while not pynvml.nvmlDeviceGetPersistenceMode(handle):
            time.sleep(_INTERVAL)


def main() -> None:
    signal.alarm(LIFETIME)  # This ends the process even while the driver hangs.
    children.close_other_descriptors()
    os.chdir("/")
    with started() as count:
        children.run_threads(_keep_awake, range(count))


if __name__ == "__main__":
    main()
