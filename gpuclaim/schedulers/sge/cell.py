"""The cell that this process's environment names. Hooks cannot trust that, and never look here."""

import contextlib
import glob
import os

from gpuclaim.base import commands
from gpuclaim.base.errors import SchedulerError


def common_folder() -> str:
    return f"{_root()}/{os.environ.get('SGE_CELL', 'default')}/common"


def master_name() -> str | None:
    """Returns the cell's master, if it has one. Debian's package writes "none" until it has."""
    with contextlib.suppress(OSError), open(f"{common_folder()}/act_qmaster") as file:
        return name if (name := file.read().strip()) not in ("", "none") else None
    return None


def host_name() -> str:
    """Returns this host's name as Grid Engine knows it."""
    for program in glob.glob(f"{glob.escape(_root())}/utilbin/*/gethostname"):
        with contextlib.suppress(SchedulerError):
            return commands.output(program, "-aname").strip()
    return os.uname().nodename


def _root() -> str:
    return os.environ.get("SGE_ROOT", "/var/lib/gridengine")
