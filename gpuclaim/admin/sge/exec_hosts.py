"""What an install needs of each execution host: here directly, and elsewhere over ssh."""

import re
from typing import NamedTuple

from gpuclaim.admin import launcher_copies, node_setup
from gpuclaim.admin.launcher_copies import BIN
from gpuclaim.admin.node_setup import NodeFacts
from gpuclaim.base import commands
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import GpuClaimError, RequestError
from gpuclaim.claims.paths import HOOKS_FOLDER, LAUNCHERS_FOLDER
from gpuclaim.hosts import remote
from gpuclaim.schedulers.sge import host_notes
from gpuclaim.schedulers.sge.cell import host_name

_SSH_TIME, _TRANSIT_TIME = 90, 3


class NodeFiles(NamedTuple):
    """The files that `gpuclaim install node` writes on a host, as a setting of the cell."""

    host: str

    def __str__(self) -> str:
        return f"{self.host}: {LAUNCHERS_FOLDER}, {', '.join(node_setup.FILES)} and {HOOKS_FOLDER}"

    def read(self) -> str | None:
        return None if inspect(self.host)["missing"] else "present"

    def write(self, value: str | None) -> None:
        if not value:
            self.remove()
        elif self.host == host_name():
            node_setup.install()
        else:
            remote.run(self.host, ["install", "node"], _SSH_TIME)

    def remove(self) -> str:
        """Removes the files. Returns what remains and how to finish, or nothing."""
        _wait_for_jobs_in_transit(self.host)
        if self.host == host_name():
            return node_setup.uninstall()
        return remote.run(self.host, ["uninstall", "node"], _SSH_TIME).strip()


class NextShepherd(NamedTuple):
    """The file that tells a host's task hook which program to hand over to."""

    host: str

    def __str__(self) -> str:
        return f"{self.host}: what the task hook runs next"

    def read(self) -> str | None:
        return inspect(self.host).get("next_shepherd")

    def write(self, value: str | None) -> None:
        if self.host == host_name():
            launcher_copies.set_next_shepherd(value)
        else:
            remote.run(self.host, ["install", "node", f"--next-shepherd={value or ''}"], _SSH_TIME)


class HostNote(NamedTuple):
    """One field of the notes that tell a host's hooks and sensor what it offers."""

    host: str
    field: str

    def __str__(self) -> str:
        return f"{self.host}: the hooks' note of its {self.field}"

    def read(self) -> str | None:
        return inspect(self.host).get("notes", {}).get(self.field) or None

    def write(self, value: str | None) -> None:
        if self.host == host_name():
            host_notes.write(self.field, value or "")
        else:
            remote.run(self.host, ["install", "node", "--note", self.field, value or ""], _SSH_TIME)


def _wait_for_jobs_in_transit(host: str) -> None:
    """A job on its way to the host may still call the launchers, but has no shepherd yet."""
    patience, command = Deadline(_TRANSIT_TIME), ["qstat", "-xml", "-u", "*", "-q", f"*@{host}"]
    while re.search(r"<state>\w*t", commands.run(command).stdout) and patience.pause(0.2):
        pass


def inspect(host: str) -> NodeFacts:
    if host == host_name():
        return node_setup.inspect()
    try:
        return remote.decode(
            remote.run(host, ["install", "node", "--inspect"], _SSH_TIME), NodeFacts
        )
    except GpuClaimError as error:
        raise RequestError(
            f"cannot ask {host} about its GPUs ({error}). It needs gpuclaim in {BIN} and ssh "
            "access for you; --hosts leaves it out"
        ) from None
