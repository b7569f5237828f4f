"""A real systemd with logind, in namespaces and cgroups of its own. It runs execd and sshd."""

import contextlib
import os
import re
import tempfile
from pathlib import Path

from tests.lab.rig import cgroups, machine
from tests.lab.rig.cell import ENVIRONMENT, SPOOL
from tests.lab.rig.hosts import start_ssh
from tests.lab.rig.machine import LAB, run, wait_for

PROGRAMS = ["/lib/systemd/systemd", "/lib/systemd/systemd-logind", "/usr/bin/dbus-daemon"]
UNITS = Path("/etc/systemd/system")
EXECD, SSH_PORT = "sgeexecd.lab.service", 2225
_VARIABLES = " ".join(f"{name}={value}" for name, value in ENVIRONMENT.items())
_SERVICES = {
    EXECD: [
        *("Type=forking", "KillMode=process", f"Environment={_VARIABLES}"),
        "ExecStart=/usr/lib/gridengine/sge_execd",
    ],
    "ssh.service": [f"ExecStart=/usr/sbin/sshd -De -f {LAB}/ssh/server -p {SSH_PORT}"],
    # When this starts, systemd takes the devices controller of cgroup v1 in hand.
    "sandboxed.service": ["DevicePolicy=closed", "ExecStart=/bin/sleep 600"],
    "dbus.service": [
        f"ExecStart={PROGRAMS[2]} --system --address=systemd: --nofork --systemd-activation"
    ],
    "systemd-logind.service": ["Type=notify", f"ExecStart={PROGRAMS[1]}"],
    "systemd-user-sessions.service": ["Type=oneshot", "ExecStart=/bin/true"],
    "user-runtime-dir@.service": [
        *("Type=oneshot", "RemainAfterExit=yes"),
        "ExecStart=/lib/systemd/systemd-user-runtime-dir start %i",
    ],
    "user@.service": [
        *("User=%i", "PAMName=systemd-user", "Type=notify", "Slice=user-%i.slice"),
        *("Delegate=pids memory cpu", f"ExecStart={PROGRAMS[0]} --user --unit=basic.target"),
    ],
}
_V1 = {"systemd": "-t cgroup -o none,name=systemd", "devices": "-t cgroup -o devices"}
_MOUNTS = {
    "v2": {"": "-t cgroup2"},
    "hybrid": {**_V1, "unified": "-t cgroup2"},
    "v1": _V1,
    # Network tools mount a cgroup2 for their BPF programs, of which systemd knows nothing.
    "v1+spare": {**_V1, "spare": "-t cgroup2"},
}
_GUEST_MOUNTS = LAB / "hierarchies"
# Without this, systemd adds cgroup2 to a v1 layout, and gpuclaim then uses that.
_V1_ALONE = "systemd.legacy_systemd_cgroup_controller=1"


def is_possible():
    """Only the guest may make hierarchies. A host has to have them all already."""
    mounted = (
        os.access(cgroups.ROOT / name / "cgroup.procs", os.W_OK) for name in _MOUNTS["hybrid"]
    )
    return all(map(os.path.exists, PROGRAMS)) and (cgroups.IN_GUEST or all(mounted))


class Systemd:
    """It knows no units but ours, so it starts nothing of the host's."""

    def __init__(self, layout, cell, undo):
        self.layout = layout
        start_ssh()
        cell.stop_execd()
        undo.callback(cell.start_execd)
        undo.callback((SPOOL / "execd/node1/execd.pid").unlink, missing_ok=True)
        for leftover in (UNITS, Path("/run/systemd"), Path("/run/user"), Path("/run/dbus")):
            undo.callback(machine.remove, leftover)
        self._write_units()
        groups = [
            self._new_cgroup(name, options, undo)
            for name, options in _MOUNTS["hybrid"].items()
            if name == "unified" or layout != "v2"
        ]
        # It must find no controller but devices, and be unable to change the kernel's settings.
        (LAB / "controllers").write_text(
            "#subsys_name hierarchy num_cgroups enabled\ndevices 1 1 1\n"
        )
        mounts = (
            f"mount --mkdir {how} lab /sys/fs/cgroup/{name}"
            for name, how in _MOUNTS[layout].items()
        )
        script = f"""
            mount --bind {LAB}/controllers /proc/cgroups
            mount --bind -o ro /proc/sys /proc/sys
            mount -o remount,bind,ro /sys
            mount -t tmpfs lab /sys/fs/cgroup
            mount --mkdir -t tmpfs lab {_GUEST_MOUNTS}
            {"; ".join(mounts)}
            exec setpriv --bounding-set=-sys_time,-sys_module,-sys_boot env -i -C / container=lab \
                SYSTEMD_UNIT_PATH={UNITS}:/run/systemd/transient \
                {PROGRAMS[0]} --unit=lab.target {_V1_ALONE * layout.startswith("v1")}
        """
        enter = machine.script(
            "".join(f"echo $$ >{g}/cgroup.procs && " for g in groups) + 'exec "$@"'
        )
        namespaces = ["--pid", "--fork", "--kill-child", "--mount-proc", "--cgroup"]
        process = machine.start(enter, "unshare", *namespaces, "sh", "-ec", script, stderr=None)
        undo.callback(process.wait)
        undo.callback(process.kill)
        children = Path(f"/proc/{process.pid}/task/{process.pid}/children")
        self._pid = int(wait_for(children.read_text))
        undo.callback(machine.kill, self._pid)
        wait_for(
            lambda: not self.run("systemctl", "is-active", "lab.target", check=False).returncode
        )
        self.systemctl(f"start dbus systemd-logind ssh {EXECD}")

    def _write_units(self):
        machine.write_atomically(Path("/etc/hostname"), "node1\n")
        machine.write_atomically(Path("/etc/machine-id"), f"{os.urandom(16).hex()}\n")
        machine.remove(UNITS)
        UNITS.mkdir(parents=True)
        units = {name: ["[Service]", *lines] for name, lines in _SERVICES.items()}
        units["dbus.service"].insert(0, "Requires=dbus.socket")
        units["dbus.socket"] = ["[Socket]", "ListenStream=/run/dbus/system_bus_socket"]
        for name, lines in {**units, "lab.target": []}.items():
            (UNITS / name).write_text("\n".join(["[Unit]", "DefaultDependencies=no", *lines, ""]))

    @staticmethod
    def _new_cgroup(name, options, undo):
        """Returns a new cgroup below this process's own, in one hierarchy."""
        mount = cgroups.ROOT / name
        if cgroups.IN_GUEST:  # Only the first cgroup namespace may make a hierarchy.
            _GUEST_MOUNTS.mkdir(exist_ok=True)
            mount = Path(tempfile.mkdtemp(dir=_GUEST_MOUNTS))
            run("mount", *options.split(), "lab", mount)
        key = {"systemd": "name=systemd", "unified": ""}.get(name, name)
        own = re.search(rf"(?m)^\d+:{key}:/(.*)", Path("/proc/self/cgroup").read_text())[1]
        (group := mount / own / f"gpuclaim.lab-{os.urandom(4).hex()}").mkdir()
        undo.callback(cgroups._remove, group)
        return group

    def run(self, *command, **options):
        return run("nsenter", f"-t{self._pid}", "-m", "-p", "-C", *command, **options)

    def systemctl(self, words):
        return self.run("systemctl", *words.split()).stdout

    def stir(self):
        """Does all that is known to make systemd move processes between cgroups."""
        for words in ("start sandboxed", "daemon-reload", "daemon-reexec", f"restart {EXECD}"):
            self.systemctl(words)


@contextlib.contextmanager
def running(layout, cell):
    with contextlib.ExitStack() as undo:
        systemd = Systemd(layout, cell, undo)
        # The next execd would signal a job's pids, which mean other processes outside systemd's.
        undo.callback(cell.end_jobs)
        yield systemd
