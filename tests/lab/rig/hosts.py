"""A second machine, node2, with its own name, network, GPUs and /run. The rest is shared."""

import functools
import getpass
import socket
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


@functools.cache
def start_ssh():
    """A real sshd on each host. ALICE and root may log in. `silent` never answers."""
    folder = LAB / "ssh"
    folder.mkdir()
    for name in ("host", "user"):
        run("ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", folder / name)
    for user in {machine.ALICE, getpass.getuser()}:
        run("install", "-o", user, "-m600", folder / "user", folder / f"key-{user}")
    (folder / "server").write_text(
        f"Port 2222\nHostKey {folder}/host\nAuthorizedKeysFile {folder}/user.pub\n"
        f"StrictModes no\nUsePAM {'yes' if machine.ROOT else 'no'}\nPidFile none\nLogLevel FATAL\n"
    )
    silent = socket.create_server(("127.0.0.1", 2223))
    Path("/etc/ssh").mkdir(exist_ok=True)
    Path("/etc/ssh/ssh_config").write_text(
        "Host silent\nHostName 127.0.0.1\nPort 2223\nHost down\nHostName 127.0.0.1\nPort 2224\n"
        f"Host *\nPort 2222\nIdentityFile {folder}/key-%u\nUserKnownHostsFile /dev/null\n"
        "StrictHostKeyChecking no\nLogLevel error\nCanonicalizeHostname no\n"
    )
    for prefix in ([], second_host().enter):
        run(*prefix, "mkdir", "-p", "/run/sshd")
        daemon = ["/usr/sbin/sshd", "-De", "-f", folder / "server"]
        machine.start(*prefix, *machine.WITHOUT_CAPABILITIES, *daemon, stderr=None)
    for host in ("node1", "node2"):
        machine.wait_for(lambda host=host: _listens(host))
    return silent


def _listens(host):
    with socket.socket() as client:
        return client.connect_ex((host, 2222)) == 0
