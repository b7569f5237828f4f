"""Starts the driver warm-up, which lets a slow driver finish starting.

Without persistence mode, the driver shuts a GPU down when its last user leaves. A large node then
needs 30 s to start them all, which is longer than a hook may wait, and each try begins afresh.
The warm-up is a background process that waits for the GPUs and keeps them open for a while.
"""

import contextlib
import os

from gpuclaim.base import children, processes
from gpuclaim.base.processes import Process

# Slurm holds a requeued job back for two minutes, and the driver must still be awake then.
LIFETIME = 300
# A driver that does not answer after this long is not merely starting.
_LONGEST_START = 90
_MODULE = "gpuclaim.node.nvml.awake"


def start() -> bool:
    """Starts one unless this user has one. Returns whether the driver may still be starting."""
    if running := list(filter(_is_warm_up, processes.mentioning("cmdline", _MODULE))):
        return all(each.age < _LONGEST_START for each in running)
    # Through a shell that ends at once, so that the caller has no child to wait for.
    command = ["/bin/sh", "-c", '"$@" &', "sh", *children.module_command(_MODULE)]
    with contextlib.suppress(OSError):
        os.waitpid(children.spawn(command, os.environ, (None, None, None)), 0)
    return True


def _is_warm_up(process: Process) -> bool:
    arguments = process.read("cmdline").split("\0")
    return _MODULE in arguments and "-I" in arguments and process.uid == os.geteuid()
