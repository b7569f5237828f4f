"""What an install needs of each execution host: here directly, and elsewhere over ssh."""

import json
import threading
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gpuclaim import config
from gpuclaim.admin import config_file, launcher_copies, node_setup
from gpuclaim.admin.launcher_copies import BIN
from gpuclaim.admin.node_setup import NodeFacts
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import GpuClaimError, RequestError
from gpuclaim.claims.paths import HOOKS_FOLDER, LAUNCHERS_FOLDER
from gpuclaim.hosts import remote
from gpuclaim.node import presence
from gpuclaim.schedulers.sge import host_notes, queues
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


class ConfigKey(NamedTuple):
    """One key of a host's configuration file. Its value is written as in TOML."""

    host: str
    key: str

    def __str__(self) -> str:
        return f"{self.host}: {self.key} in {config.PATH}"

    def read(self) -> str | None:
        stated = config.stated() if self.host == host_name() else inspect(self.host).get("settings")
        return self.value_in(stated or {})

    def value_in(self, stated: Mapping[str, Any]) -> str | None:
        return json.dumps(stated[self.key]) if self.key in stated else None

    def write(self, value: str | None) -> None:
        if self.host == host_name():
            config_file.set_key(self.key, value)
        else:
            remote.run(self.host, ["install", "node", "--set", self.key, value or ""], _SSH_TIME)


def _wait_for_jobs_in_transit(host: str) -> None:
    """A job on its way to the host may still call the launchers, but has no shepherd yet."""
    patience = Deadline(_TRANSIT_TIME)
    while "t" in "".join(queues.states_of_jobs(host=host)) and patience.pause(0.2):
        pass


def inspect(host: str) -> NodeFacts:
    try:
        return _facts(host)
    except GpuClaimError as error:
        raise RequestError(_cannot_ask(host, error)) from None


def survey(hosts: Sequence[str]) -> dict[str, NodeFacts | None]:
    """Asks all the hosts at once. None stands for one that has neither a GPU nor gpuclaim."""
    failures: dict[str, str] = {}

    def ask(host: str, cancel: threading.Event) -> NodeFacts | None:
        try:
            try:
                return _facts(host, cancel)
            except remote.NotInstalledError:
                if has_gpu_on_bus(host):
                    raise
        except GpuClaimError as error:
            failures[host] = _cannot_ask(host, error)
        return None

    nodes = dict(zip(hosts, remote.on_each(hosts, ask), strict=True))
    if failures:
        raise RequestError("\n".join(failures[host] for host in hosts if host in failures))
    return nodes


def has_gpu_on_bus(host: str) -> bool:
    if host == host_name():
        return presence.has_gpu_on_bus()
    return remote.succeeds(host, presence.HAS_GPU, _SSH_TIME)


def _facts(host: str, cancel: threading.Event | None = None) -> NodeFacts:
    if host == host_name():
        return node_setup.inspect()
    answer = remote.run(host, ["install", "node", "--inspect"], _SSH_TIME, cancel)
    return remote.decode(answer, NodeFacts)


def _cannot_ask(host: str, error: GpuClaimError) -> str:
    return (
        f"cannot ask {host} about its GPUs ({error}). It needs ssh access for you and, if it has "
        f"GPUs, gpuclaim in {BIN}; --hosts leaves it out"
    )
