"""Finds, fills and removes cgroups, in the one hierarchy that can deny devices."""

import contextlib
import os
from typing import NamedTuple

from gpuclaim.base import files, processes
from gpuclaim.base.errors import ConfinementError
from gpuclaim.base.processes import Process

_PREFIX = "gpuclaim-"
VERSION_2 = ""
"""It names no controllers."""
LOGIN = "login"
"""Begins the id of a login that has joined no job. A job's id begins with its scheduler's name."""
NO_GPU = "no-gpu"
"""The id of the cgroup in which the hook scripts put a job or login when Python cannot run."""


class Cgroup(NamedTuple):
    """A cgroup, known by its folder."""

    path: str

    @property
    def parent(self) -> "Cgroup":
        return Cgroup(os.path.dirname(self.path))

    @property
    def top(self) -> "Cgroup":
        """The root of its hierarchy, as far as that is mounted."""
        return self.parent.top if os.path.exists(f"{self.parent.path}/cgroup.procs") else self

    def child_for(self, claim_id: str) -> "Cgroup":
        return Cgroup(f"{self.path}/{_PREFIX}{claim_id}")

    @property
    def version(self) -> int:
        return 1 if os.path.exists(f"{self.path}/devices.deny") else 2

    def add(self, pid: int) -> None:
        """Moves the process here. Its later children start here too."""
        files.append(f"{self.path}/cgroup.procs", str(pid))

    def pids(self) -> list[int]:
        """Returns the pids of its processes. Any user may ask."""
        with contextlib.suppress(OSError):
            return list(map(int, files.read_text(f"{self.path}/cgroup.procs").split()))
        return []

    def members(self) -> list[Process]:
        return list(processes.among(self.pids()))

    def dissolve(self) -> bool:
        """Moves its processes to its parent and removes it. Returns whether it is gone."""
        for pid in self.pids():
            with contextlib.suppress(OSError):
                self.parent.add(pid)
        return self.remove()

    def remove(self) -> bool:
        """Removes it if it is empty, and returns whether it is gone."""
        with contextlib.suppress(OSError):
            os.rmdir(self.path)
        return not os.path.exists(self.path)


def of(process: Process) -> Cgroup:
    """Returns the process's cgroup: of version 2 if that is mounted, and otherwise of version 1."""
    lines = (line.split(":", 2) for line in process.read("cgroup").splitlines())
    paths = {name: path for _, controllers, path in lines for name in controllers.split(",")}
    for controller, root, mount_point in _mounts():
        inside = os.path.relpath(paths.get(controller, "/"), root)
        folder = os.path.normpath(f"{mount_point}/{inside}")
        # A mount may show only a part of the hierarchy, or lie under another.
        if not inside.startswith("..") and os.path.exists(f"{folder}/cgroup.procs"):
            return Cgroup(folder)
    raise ConfinementError(
        "neither cgroup2 nor the devices controller of cgroup v1 is mounted", "mount one"
    )


def folders_of(process: Process) -> dict[str, str]:
    """Returns the usual folder of each of the process's cgroups, by its controllers."""
    lines = (line.split(":", 2) for line in process.read("cgroup").splitlines())
    return {
        controllers: os.path.normpath(f"/sys/fs/cgroup/{controllers.removeprefix('name=')}{path}")
        for _, controllers, path in lines
    }


def is_frozen(process: Process) -> bool:
    """Whether its cgroup is frozen, which is how Slurm may suspend a job."""
    folders = folders_of(process)
    signs = (("freezer", "freezer.state", "FROZEN"), (VERSION_2, "cgroup.events", "frozen 1"))
    for controller, name, sign in signs:
        with contextlib.suppress(KeyError, OSError):
            return sign in files.read_text(f"{folders[controller]}/{name}")
    return False


def claim_id_of(process: Process) -> str | None:
    """Returns the id that is in the name of the process's cgroup, if gpuclaim has made that."""
    names = (line.rpartition("/")[2] for line in process.read("cgroup").splitlines())
    return next((name.removeprefix(_PREFIX) for name in names if name.startswith(_PREFIX)), None)


def leave_login(process: Process) -> None:
    """Moves a process of root's out of a login's cgroup, if sudo or su has started it in one."""
    if (claim_id_of(process) or "").startswith((LOGIN, NO_GPU)):
        with contextlib.suppress(ConfinementError, OSError):
            of(process).parent.add(process.id.pid)


def _mounts() -> list[tuple[str, str, str]]:
    """Returns each mount's controller, root and mount point. Version 2 names none, and is first."""
    found = []
    for line in files.read_text("/proc/self/mountinfo").splitlines():
        if " - cgroup" in line:
            _, _, _, root, mount_point, *_, options = line.split()
            if " - cgroup2 " in line:
                found.append(("", root, mount_point))
            elif "devices" in options.split(","):
                found.append(("devices", root, mount_point))
    return sorted(found, key=lambda mount: mount[0])
