"""Has systemd take note of the installer's drop-ins, and removes them."""

import contextlib
import os
from collections.abc import Sequence

from gpuclaim.base import commands
from gpuclaim.confinement import systemd


def reload() -> None:
    if systemd.runs():
        commands.output("systemctl", "daemon-reload")


def remove(paths: Sequence[str]) -> None:
    for path in paths:
        os.unlink(path)
        with contextlib.suppress(OSError):  # The site may have drop-ins of its own.
            os.rmdir(os.path.dirname(path))
    if paths:
        reload()
