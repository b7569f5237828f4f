"""The cell that this process's environment names. Hooks cannot trust that, and never look here."""

import contextlib
import glob
import os
import re

from gpuclaim.base import commands
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError

_QMASTER_TIME = 5.0


def common_folder() -> str:
    return f"{_root()}/{os.environ.get('SGE_CELL', 'default')}/common"


def master_name() -> str | None:
    """Returns the cell's master, if it has one. Debian's package writes "none" until it has."""
    with contextlib.suppress(OSError), open(f"{common_folder()}/act_qmaster") as file:
        return name if (name := file.read().strip()) not in ("", "none") else None
    return None


def identity() -> str:
    """Returns the master and its port. It stays the same when a shadow master takes over."""
    masters = []
    with contextlib.suppress(OSError), open(f"{common_folder()}/shadow_masters") as file:
        masters = file.read().split()
    return f"{masters[0] if masters else master_name()}:{os.environ.get('SGE_QMASTER_PORT', '')}"


def host_name() -> str:
    """Returns this host's name as Grid Engine knows it."""
    for program in glob.glob(f"{glob.escape(_root())}/utilbin/*/gethostname"):
        with contextlib.suppress(SchedulerError):
            return commands.output(program, "-aname").strip()
    return os.uname().nodename


def admin_user() -> str | None:
    """Returns the user as whom the daemons run, or None if that is root."""
    try:
        with open(f"{common_folder()}/bootstrap") as file:
            match = re.search(r"(?m)^admin_user\s+(\S+)", file.read())
    except OSError as error:
        raise SchedulerError(f"cannot read {error.filename}: {error.strerror}") from None
    return match[1] if match and match[1].lower() not in ("root", "none") else None


def shepherd_command() -> str | None:
    """Returns this host's shepherd_cmd as qmaster has it, or None if that cannot be found out.

    qconf answers only on an admin host. But qrsh fetches the configuration on any host, and its
    trace names each setting. With -verify it submits nothing.
    """
    tracing = {**os.environ, "SGE_DEBUG_LEVEL": "2 2 2 2 2 2 2 2"}
    for qrsh in glob.glob(f"{glob.escape(_root())}/bin/*/qrsh"):
        with contextlib.suppress(SchedulerError):
            done = commands.run([qrsh, "-verify", "true"], tracing, Deadline(_QMASTER_TIME))
            if used := re.findall(r'(?m)using "(.*)" for (\w+)$', done.stdout + done.stderr):
                return str({key: value for value, key in used}.get("shepherd_cmd", "none"))
    return None


def _root() -> str:
    return os.environ.get("SGE_ROOT", "/var/lib/gridengine")
