"""gpuclaim doctor --hosts: runs the doctor on other hosts, and fills in what they may not ask."""

import threading
from collections.abc import Iterator, Sequence
from typing import TypedDict

from gpuclaim import config
from gpuclaim.admin.findings import FAULT, Finding
from gpuclaim.admin.sge import doctor as sge_doctor
from gpuclaim.admin.sge import exec_hosts
from gpuclaim.admin.sge.cell_state import Cell
from gpuclaim.base.errors import GpuClaimError
from gpuclaim.base.text import short_host
from gpuclaim.hosts import remote
from gpuclaim.schedulers.sge import qconf


class _Finding(TypedDict):
    """A finding, less its details."""

    check: str
    level: str
    message: str
    remedy: str | None


class _Answer(TypedDict):
    """What `gpuclaim doctor --json` prints."""

    findings: list[_Finding]


def examine(
    hosts: Sequence[str], options: Sequence[str], seconds: float
) -> dict[str, list[Finding]]:
    """Returns each host's findings. `options` are passed on to its doctor."""

    cell = Cell()

    def ask(host: str, cancel: threading.Event) -> list[Finding]:
        try:
            said = remote.run(host, ["doctor", "--json", *options], seconds, cancel, may_fail=True)
            findings = (Finding(**entry) for entry in remote.decode(said, _Answer)["findings"])
            return [each for finding in findings for each in _completed(host, finding, cell)]
        except GpuClaimError as error:
            remedy = "check that it has gpuclaim, and that ssh needs no password"
            return [Finding("host", FAULT, f"it could not be checked: {error}", remedy)]

    return dict(zip(hosts, remote.on_each(hosts, ask), strict=True))


def _completed(host: str, finding: Finding, cell: Cell) -> Iterator[Finding]:
    """Yields the finding or, for the checks that need an admin host, their results from here."""
    if finding.check != sge_doctor.NOT_CHECKED or qconf.is_denied():
        yield finding
        return
    wanted = short_host(host.rpartition("@")[2])
    name = next((each for each in cell.hosts if short_host(each) == wanted), host)
    cell.nodes[name] = facts = exec_hosts.inspect(host)
    yield from sge_doctor.examine_host(name, config.parse(facts.settings), cell)
