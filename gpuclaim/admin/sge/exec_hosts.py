"""What an install needs of each execution host: here directly, and elsewhere over ssh."""

from typing import NamedTuple

from gpuclaim.admin import node_setup
from gpuclaim.admin.node_setup import BIN, NodeFacts
from gpuclaim.base.errors import GpuClaimError, RequestError
from gpuclaim.hosts import remote
from gpuclaim.schedulers.sge.cell import host_name

_SSH_TIME = 90


class NodeFiles(NamedTuple):
    """The files that `gpuclaim install node` writes on a host, as a setting of the cell."""

    host: str

    def __str__(self) -> str:
        return f"{self.host}: {', '.join(node_setup.FILES)} and /run/gpuclaim"

    def read(self) -> str | None:
        return None if inspect(self.host)["missing"] else "present"

    def write(self, value: str | None) -> None:
        if self.host != host_name():
            remote.run(self.host, ["install" if value else "uninstall", "node"], _SSH_TIME)
        elif value:
            node_setup.install()
        else:
            node_setup.uninstall()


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
