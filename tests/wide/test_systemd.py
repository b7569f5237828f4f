"""execd as a service of a real systemd, which has namespaces of its own within the guest."""

import json
import os
import tempfile
from pathlib import Path

import pytest

from tests.lab.rig import cgroups, machine
from tests.lab.rig.cell import ENVIRONMENT, SPOOL
from tests.lab.rig.machine import configure, run, wait_for

SYSTEMD = "/lib/systemd/systemd"
pytestmark = [
    pytest.mark.skipif(not cgroups.IN_GUEST, reason="needs tests/wide/guest: `make test-guest`"),
    pytest.mark.skipif(not os.path.exists(SYSTEMD), reason="needs systemd on the host"),
    pytest.mark.timeout(600),
]
UNITS = Path("/etc/systemd/system")
DROP_IN = UNITS / "sgeexecd.lab.service.d/gpuclaim.conf"
EXECD = f"""
[Service]
Type=forking
KillMode=process
Environment={" ".join(f"{name}={value}" for name, value in ENVIRONMENT.items())}
ExecStart=/usr/lib/gridengine/sge_execd
"""
# When this starts, systemd takes the devices controller of cgroup v1 in hand.
SANDBOXED = "[Service]\nDevicePolicy=closed\nExecStart=/bin/sleep 600\n"
MOUNTS = {
    2: "mount -t cgroup2 lab /sys/fs/cgroup",
    1: """mkdir /sys/fs/cgroup/systemd /sys/fs/cgroup/devices
        mount -t cgroup -o none,name=systemd lab /sys/fs/cgroup/systemd
        mount -t cgroup -o devices lab /sys/fs/cgroup/devices""",
}


class Systemd:
    """It knows no units but these, so it starts nothing of the host's."""

    def __init__(self, version):
        machine.write_atomically(Path("/etc/hostname"), "node1\n")
        machine.remove(UNITS)
        UNITS.mkdir(parents=True)
        units = {"lab.target": "", "sgeexecd.lab.service": EXECD, "sandboxed.service": SANDBOXED}
        for name, text in units.items():
            (UNITS / name).write_text(f"[Unit]\nDefaultDependencies=no\n{text}")
        script = f"""
            mount -t tmpfs lab /sys/fs/cgroup
            {MOUNTS[version]}
            exec env -i container=lab SYSTEMD_UNIT_PATH={UNITS} {SYSTEMD} --unit=lab.target
        """
        if version == 1:  # Only the first cgroup namespace may make a hierarchy.
            for options in ("none,name=systemd", "devices"):
                run(
                    "mount", "-t", "cgroup", "-o", options, "lab", tempfile.mkdtemp(dir=machine.LAB)
                )
        namespaces = ["--pid", "--fork", "--kill-child", "--mount-proc", "--cgroup"]
        self._process = machine.start("unshare", *namespaces, "sh", "-ec", script, stderr=None)
        (self._pid,) = wait_for(lambda: machine.find_processes("--unit=lab", start=SYSTEMD))
        wait_for(
            lambda: self.run("systemctl", "is-active", "lab.target", check=False).returncode == 0
        )

    def run(self, *command, **options):
        return run("nsenter", f"-t{self._pid}", "-m", "-p", "-C", *command, **options)

    def doctor(self):
        """The last finding about confinement, which is the one about systemd."""
        done = self.run("gpuclaim", "doctor", "--scheduler", "sge", "--json", check=False)
        return [f for f in json.loads(done.stdout)["findings"] if f["check"] == "confinement"][-1]

    def stop(self):
        machine.kill(self._pid)
        self._process.wait()
        machine.remove(Path("/run/systemd"))


@pytest.fixture(params=[2, 1], ids="cgroup-v{}".format)
def systemd(request, cell):
    cell.stop_execd()
    parent, systemd = cgroups.ForExecd(2), Systemd(request.param)
    systemd.version = request.param
    systemd.run("systemctl", "start", "sgeexecd.lab")
    yield systemd
    systemd.stop()
    parent.remove()
    (SPOOL / "execd/node1/execd.pid").unlink()
    cell.start_execd()


def test_with_the_drop_in_confinement_outlasts_what_systemd_does(cell, driver, systemd):
    systemd.run("gpuclaim", "install", "node")
    assert not DROP_IN.exists()
    configure(confine=True)
    assert "sgeexecd.lab.service lacks Delegate=devices" in systemd.doctor()["message"]
    assert str(DROP_IN) in systemd.run("gpuclaim", "install", "node").stdout
    if "systemctl restart" in (systemd.doctor()["remedy"] or ""):
        assert systemd.version == 1
        systemd.run("systemctl", "restart", "sgeexecd.lab")
    assert systemd.doctor()["level"] == "ok"
    shown = systemd.run("systemctl", "show", "-pDelegateControllers", "sgeexecd.lab").stdout
    assert shown == "DelegateControllers=devices\n"

    job = cell.submit("-l", "gpu=1", hold=True, script='"$@"; env -i "$@"')
    job.started()
    for action in ("start sandboxed", "daemon-reload", "daemon-reexec", "restart sgeexecd.lab"):
        systemd.run("systemctl", *action.split())
    job.let_go()
    job.wait_for(lambda: "released" in machine.text_of(machine.LOG))
    assert [driver.indices(report.bus_ids) for report in job.reports()] == [[0], [0]]
    assert not systemd.run("find", "/sys/fs/cgroup", "-name", "gpuclaim-*").stdout

    systemd.run("gpuclaim", "uninstall", "node")
    assert not DROP_IN.parent.exists()
    assert "Delegate=no" in systemd.run("systemctl", "show", "-pDelegate", "sgeexecd.lab").stdout
