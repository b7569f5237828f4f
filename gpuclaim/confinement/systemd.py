"""What systemd does to the cgroups below its units."""

import os
import re

from gpuclaim.base.processes import Process
from gpuclaim.confinement.cgroups import Cgroup

_SERVICE = re.compile(r"(?m)^\d+:(?:name=systemd)?:.*/system\.slice/(?:.*/)?([^/\n]+\.service)$")


def runs() -> bool:
    return os.path.isdir("/run/systemd/system")


def service_of(process: Process) -> str | None:
    found = _SERVICE.search(process.read("cgroup")) if runs() else None
    return found[1] if found else None


def drop_in(unit: str) -> str:
    """Returns the path of the file in which the installer adds to the unit's settings."""
    return f"/etc/systemd/system/{unit}.d/gpuclaim.conf"


def may_undo(cgroup: Cgroup, process: Process) -> bool:
    """Whether systemd may move processes out of a new cgroup below `cgroup`, which has `process`.

    On cgroup v1 it does so when a service with a DevicePolicy starts, unless the process's own
    service has the drop-in that delegates devices to it.
    """
    if cgroup.version == 2 or not runs():
        return False
    unit = service_of(process)
    return not (unit and os.path.exists(drop_in(unit)))
