"""execd's systemd unit. systemd may undo a cgroup below a unit, unless that is delegated."""

import glob
import re

from gpuclaim.base import commands
from gpuclaim.base.processes import Process
from gpuclaim.confinement import systemd
from gpuclaim.schedulers.liveness import daemons

# Before systemd 236 only the first line counts. Later ones take the second to empty the list.
SETTINGS = "[Service]\nDelegate=yes\nDelegate=\nDelegate=devices\n"


def execd() -> Process | None:
    return next(iter(daemons("sge_execd")), None)


def name() -> str | None:
    """Returns execd's own service, if it runs in one. Its name differs from site to site."""
    daemon = execd()
    unit = systemd.service_of(daemon) if daemon else None
    # One that was started by hand lies in some other service, such as ssh's.
    return unit if unit and re.search("exec|sge|grid", unit, re.IGNORECASE) else None


def drop_ins() -> list[str]:
    return [path for path in glob.glob(systemd.drop_in("*")) if "@." not in path]


def delegation(unit: str) -> list[str] | None:
    """Returns the controllers that systemd leaves to the unit, or None if it is not delegated."""
    shown = commands.output("systemctl", "show", "-pDelegate", "-pDelegateControllers", "--", unit)
    properties = dict(line.partition("=")[::2] for line in shown.splitlines())
    if properties.get("Delegate") != "yes":
        return None
    # Before systemd 236 there was no list, and a unit got them all.
    return properties.get("DelegateControllers", "devices").split()
