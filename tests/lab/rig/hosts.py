"""A second machine, node2, with its own name, network, GPUs and /run. The rest is shared."""

import functools
from pathlib import Path

from tests.lab.rig import machine
from tests.lab.rig.driver import Driver
from tests.lab.rig.machine import LAB, run

SET_UP = """
set -e
hostname node2
exec 3</run/lab
mount -t tmpfs -o mode=755 node2 /run
mkdir /run/lab
mount --no-canonicalize --rbind /proc/self/fd/3 /run/lab
mount --bind /run/lab/node2 /run/lab/node
echo ready
exec sleep infinity
"""


class Host:
    def __init__(self):
        (LAB / "node2").mkdir()
        keeper = machine.start("unshare", "--net", "--uts", "--mount", "sh", "-c", SET_UP, cwd="/")
        assert keeper.stdout.readline() == "ready\n", keeper.stderr.read()
        self.enter = ["nsenter", "--preserve-credentials", f"-t{keeper.pid}", "-n", "-u", "-m"]
        self.state = Path(f"/proc/{keeper.pid}/root{machine.STATE}")
        run("ip", "link", "add", "wire", "type", "veth", "peer", "wire", "netns", str(keeper.pid))
        for prefix, near, far in [([], 1, 2), (self.enter, 2, 1)]:
            ends = [f"192.0.2.{near}", "peer", f"192.0.2.{far}"]
            run(*prefix, "ip", "address", "add", *ends, "dev", "wire")
            for link in ("lo", "wire"):
                run(*prefix, "ip", "link", "set", link, "up")

    def reset(self, gpus=None):
        machine.remove(self.state)
        self.driver = Driver(gpus, LAB / "node2")
        return self


@functools.cache
def second_host():
    return Host()
