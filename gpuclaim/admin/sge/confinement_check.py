"""The doctor's checks of confinement: that it holds, and that systemd will not undo it."""

import os
import re
from collections.abc import Iterator, Sequence

from gpuclaim.admin import execd_unit
from gpuclaim.admin.findings import FAULT, OK, WARNING, Finding
from gpuclaim.admin.sge.cell_state import Cell
from gpuclaim.admin.sge.site_hooks import INSTALL, has_shepherd_hook
from gpuclaim.base import commands
from gpuclaim.base.errors import ConfinementError
from gpuclaim.base.processes import Process
from gpuclaim.config import PATH, Config
from gpuclaim.confinement import cgroups
from gpuclaim.lifecycle import confining
from gpuclaim.node.gpus import Gpu
from gpuclaim.schedulers.sge import qconf
from gpuclaim.schedulers.sge.cell import host_name
from gpuclaim.schedulers.sge.spool import LOGIN_DAEMONS

_CHECK = "confinement"


def examine(
    host: str, node: Sequence[Gpu], settings: Config, cell: Cell | None
) -> Iterator[Finding]:
    """Tries confinement on this host. There is no `cell` where qconf is denied."""
    if _makes_own_cgroups(host, cell):
        message = "gpuclaim stands aside, since Grid Engine gives each job a systemd scope"
        yield Finding(_CHECK, WARNING, message, "use Grid Engine's own isolation of devices")
    elif not settings.confine:
        message = "off, but recommended: a job that overwrites its variables can take any GPU"
        remedy = f"set confine = true in {PATH}, and run `gpuclaim install node`"
        yield Finding(_CHECK, OK, message, remedy)
    elif not (execd := execd_unit.execd()):
        yield Finding(_CHECK, WARNING, "not tried, as no execd is in sight", "start execd")
    else:
        try:
            yield _trial(execd, node)
            if execd_unit.systemd_runs():
                yield _delegation(execd)
        except ConfinementError as error:
            yield Finding(_CHECK, FAULT, error.cause, error.remedy or "remove `confine`")


def of_cell(host: str, settings: Config, cell: Cell) -> Iterator[Finding]:
    """Checks the cell's settings that let jobs out."""
    if not settings.confine or _makes_own_cgroups(host, cell):
        return
    if not has_shepherd_hook(host, cell):
        yield Finding(_CHECK, FAULT, "without the shepherd hook, tasks are not confined", INSTALL)
    for key in LOGIN_DAEMONS:
        if (cell.configured(host, key) or "builtin").lower() != "builtin":
            message = f"{key} is not builtin, so pam_systemd may move its sessions out"
            yield Finding(_CHECK, WARNING, message, "use builtin, or leave pam_systemd out")


def is_expected(settings: Config) -> bool:
    """Whether jobs on this host should be confined by gpuclaim."""
    return settings.confine and not _makes_own_cgroups(
        host_name(), None if qconf.is_denied() else Cell()
    )


def _makes_own_cgroups(host: str, cell: Cell | None) -> bool:
    """Whether Grid Engine gives each job a systemd scope, as Open Cluster Scheduler 9.1 does."""
    stated = cell.configured(host, "execd_params") if cell else None
    parameters = (stated or "").lower()
    if re.match(r"[OG]CS (9\.[1-9]|[1-9][0-9])", commands.run(["qconf", "-help"]).stdout):
        return execd_unit.systemd_runs() and not re.search("enable_systemd=[f0]", parameters)
    return "use_cgroups=systemd" in parameters


def _trial(execd: Process, node: Sequence[Gpu]) -> Finding:
    if os.geteuid():
        message = "not tried, as only root can make a cgroup"
        return Finding(_CHECK, WARNING, message, "run the doctor as root, or with --submit")
    version = confining.try_out(execd, node)
    return Finding(_CHECK, OK, f"a trial on cgroup v{version} could open no GPU")


def _delegation(execd: Process) -> Finding:
    if not (unit := execd_unit.name()):
        message = "execd has no service of its own, so systemd may undo a job's cgroup"
        return Finding(_CHECK, WARNING, message, "start execd with systemctl")
    cgroup, delegated = cgroups.of(execd), execd_unit.delegation(unit)
    if delegated is None or (cgroup.version == 1 and "devices" not in delegated):
        message = f"{unit} lacks Delegate=devices, so systemd may undo a job's cgroup"
        return Finding(_CHECK, FAULT, message, "gpuclaim install node; systemctl daemon-reload")
    if os.path.basename(cgroup.path) != unit:
        message = f"execd was started before {unit} had Delegate=devices"
        return Finding(_CHECK, FAULT, message, f"once the node is idle, systemctl restart {unit}")
    return Finding(_CHECK, OK, f"systemd leaves the cgroups below {unit} alone")
