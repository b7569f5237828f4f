"""The cgroups in which a slurmd or an execd that confines its jobs runs."""

import contextlib
import os
import re
from pathlib import Path

from tests.lab.rig import machine
from tests.lab.rig.hosts import second_host

ROOT = Path("/sys/fs/cgroup")
CONTROLLERS = [ROOT / "devices", ROOT / "freezer", ROOT / "memory"]
# tests/wide/guest sets this. Its kernel is the lab's own, and has cgroup v2 alone.
IN_GUEST = "LAB_GUEST" in os.environ

# slurmd takes its own cgroup for the root of the hierarchy.
_ENTER_V1 = """
set -e
for group in {groups}; do echo $$ >"$group/cgroup.procs"; done
exec unshare --cgroup --mount sh -ec '
    mount -t tmpfs -o mode=755 lab /sys/fs/cgroup
    for name in devices freezer memory; do
        mkdir /sys/fs/cgroup/$name
        mount -t cgroup -o $name lab /sys/fs/cgroup/$name
    done
    exec "$@"' sh "$@"
"""


def available():
    return IN_GUEST or all(os.access(controller, os.W_OK) for controller in CONTROLLERS)


def for_slurmd():
    """Returns new cgroups, with their `settings` for cgroup.conf and a script for their `entry`."""
    return _Version2() if IN_GUEST else _Version1()


class _Version1:
    settings = "CgroupPlugin=cgroup/v1"

    def __init__(self):
        name = f"gpuclaim-lab-{os.urandom(4).hex()}"
        memberships = Path("/proc/self/cgroup").read_text()
        self._groups = []
        for controller in CONTROLLERS:
            own = re.search(rf"(?m)^\d+:{controller.name}:/(.*)", memberships)[1]
            self._groups.append(controller / own / name)
            self._groups[-1].mkdir()
        self.entry = machine.script(_ENTER_V1.format(groups=" ".join(map(str, self._groups))))

    def remove(self):
        for group in self._groups:
            _remove(group)


class _Version2:
    """Laid out as systemd would do it. Slurm makes its scope beside slurmd's service."""

    settings = "CgroupPlugin=cgroup/v2\nIgnoreSystemd=yes"
    _slice = ROOT / "system.slice"

    def __init__(self):
        service = self._slice / "slurmd.service"
        service.mkdir(parents=True)
        controllers = " ".join(f"+{c}" for c in (ROOT / "cgroup.controllers").read_text().split())
        for parent in (ROOT, self._slice):
            (parent / "cgroup.subtree_control").write_text(controllers)
        self.entry = machine.script(f'echo $$ >{service}/cgroup.procs && exec "$@"')

    def remove(self):
        _remove(self._slice)


class ForExecd:
    """Moves this process and the execds into a new cgroup, so that jobs' cgroups lie below it.

    With `version` 1, the lab's hosts cannot see the mount of cgroup2.
    """

    def __init__(self, version):
        self.version, self._undo = version, contextlib.ExitStack()
        unified, controller = ROOT / "unified", "devices" if version == 1 else ""
        own = re.search(rf"(?m)^\d+:{controller}:/(.*)", Path("/proc/self/cgroup").read_text())[1]
        for host in ([], second_host().enter) if version == 1 and unified.exists() else ():
            machine.run(*host, "mount", "-t", "tmpfs", "lab", unified)
            self._undo.callback(machine.run, *host, "umount", unified)
        self.folder = _mount(version) / own / f"gpuclaim.lab-{os.urandom(4).hex()}"
        self.folder.mkdir()
        daemons = machine.find_processes("sge_execd") + machine.find_processes("gpuclaim-sensor")
        for pid in (0, *daemons):
            with contextlib.suppress(ProcessLookupError):  # A stopped execd's sensor is leaving.
                (self.folder / "cgroup.procs").write_text(str(pid))

    @staticmethod
    def is_possible(version):
        return os.access(_mount(version), os.W_OK)

    def children(self):
        """Those of jobs and logins. The one that is kept ready for the hook scripts is neither."""
        found = (path for path in self.folder.iterdir() if path.is_dir())
        return sorted(path for path in found if path.name != "gpuclaim-no-gpu")

    def remove(self):
        def is_empty():
            for pid in (pids := (self.folder / "cgroup.procs").read_text().split()):
                with contextlib.suppress(ProcessLookupError):
                    (self.folder.parent / "cgroup.procs").write_text(pid)
            return not pids

        machine.wait_for(is_empty)
        _remove(self.folder)
        self._undo.close()


def _mount(version):
    if version == 1:
        return ROOT / "devices"
    return ROOT if (ROOT / "cgroup.procs").exists() else ROOT / "unified"


def _remove(group):
    for folder, _, _ in os.walk(group):
        with contextlib.suppress(OSError):  # An epilog may have removed it just now.
            machine.kill(*map(int, Path(folder, "cgroup.procs").read_text().split()))
    delete = ["find", group, "-depth", "-type", "d", "-delete"]
    machine.wait_for(lambda: machine.run(*delete, check=False).returncode == 0)
