"""The doctor's checks of confinement: that it holds, that it will last, and that logins have it."""

import os
import re
import shutil
from collections.abc import Iterator, Sequence

from gpuclaim.admin import execd_unit, login_setup, node_setup
from gpuclaim.admin.findings import FAULT, OK, WARNING, Finding
from gpuclaim.admin.sge.cell_state import Cell
from gpuclaim.admin.sge.site_hooks import INSTALL, has_shepherd_hook
from gpuclaim.base import commands, files
from gpuclaim.base.errors import ConfinementError, Problem
from gpuclaim.base.processes import Process
from gpuclaim.claims import log
from gpuclaim.config import PATH, Config
from gpuclaim.confinement import cgroups, systemd
from gpuclaim.lifecycle import confining
from gpuclaim.node.gpus import Gpu
from gpuclaim.schedulers.sge import qconf
from gpuclaim.schedulers.sge.cell import host_name
from gpuclaim.schedulers.sge.spool import LOGIN_DAEMONS

_CHECK = "confinement"
_UNCONFINED = "jobs run unconfined, and one that overwrites its variables can take any GPU"
NOT_TRIED = Finding(
    _CHECK,
    WARNING,
    "not tried, as only root can make a cgroup",
    "run the doctor as root, or with --submit",
)


def examine(
    host: str, node: Sequence[Gpu], settings: Config, cell: Cell | None
) -> Iterator[Finding]:
    """Tries confinement on this host. There is no `cell` where qconf is denied."""
    if _makes_own_cgroups(host, cell):
        message = "gpuclaim stands aside, since Grid Engine gives each job a systemd scope"
        yield Finding(_CHECK, WARNING, message, "use Grid Engine's own isolation of devices")
    elif settings.confine is False:
        message = "off: a job that overwrites its variables can take any GPU, and so can a login"
        yield Finding(_CHECK, OK, message, f"to turn it on, remove `confine` from {PATH}")
        return
    elif not (execd := execd_unit.execd()):
        yield Finding(_CHECK, WARNING, "not tried, as no execd is in sight", "start execd")
    elif cgroups.claim_id_of(execd):
        message = "execd was started from an ssh login, and so may be kept from the GPUs"
        yield Finding(_CHECK, FAULT, message, "restart it with systemctl, or logged in as root")
    else:
        try:
            yield _trial(execd, node)
            if systemd.runs():
                yield _delegation(execd, bool(settings.confine))
        except ConfinementError as error:
            if settings.confine:
                yield Finding(_CHECK, FAULT, error.cause, error.remedy or "remove `confine`")
            else:
                remedy = error.remedy or "to accept that, set confine = false"
                yield Finding(_CHECK, WARNING, f"{error.cause}, so {_UNCONFINED}", remedy)
            return
    if node_setup.wants_login_hook():
        yield from _logins()


def _logins() -> Iterator[Finding]:
    """Checks that sshd and users' own systemd run the login hook."""
    problems = login_setup.gaps()
    if outdated := login_setup.outdated():
        problems.append(
            Problem(
                f"{outdated[0]} lacks the login hook, or has it in the wrong place",
                "gpuclaim install node",
            )
        )
    # sshd uses the first value that it reads. Only root may ask it.
    shown = commands.run(["sshd", "-T"], {"PATH": files.SYSTEM_PATH}).stdout if _has_sshd() else ""
    if "usepam no" in shown.splitlines():
        problems.append(
            Problem(
                "ssh logins can open every GPU, since sshd does not use PAM",
                "set UsePAM yes in sshd_config",
            )
        )
    yield from (Finding("logins", WARNING, *problem) for problem in problems)
    if not problems and login_setup.present():
        yield Finding("logins", OK, "they join their users' jobs, and open no other job's GPU")


def _has_sshd() -> bool:
    return bool(shutil.which("sshd", path=files.SYSTEM_PATH))


def of_cell(host: str, settings: Config, cell: Cell) -> Iterator[Finding]:
    """Checks the cell's settings that let jobs out."""
    if settings.confine is False or _makes_own_cgroups(host, cell):
        return
    if settings.confine and not has_shepherd_hook(host, cell):
        yield Finding(_CHECK, FAULT, "without the shepherd hook, tasks are not confined", INSTALL)
    if cell.nodes[host].logins:  # The login hook brings such sessions back.
        return
    for key in LOGIN_DAEMONS:
        if (cell.configured(host, key) or "builtin").lower() != "builtin":
            message = f"{key} is not builtin, so pam_systemd may move its sessions out"
            yield Finding(_CHECK, WARNING, message, "use builtin, or confine logins")


def of_job(was_confined: bool, settings: Config) -> Iterator[Finding]:
    """Judges the doctor's trial job, which shows any user whether confinement works."""
    if was_confined:
        yield Finding(_CHECK, OK, "the trial job could open only its own GPU")
    elif settings.confine is not False and not _makes_own_cgroups(
        host_name(), None if qconf.is_denied() else Cell()
    ):
        level = FAULT if settings.confine else WARNING
        remedy = f"root can see why in the doctor's other findings, or in {log.PATH}"
        yield Finding(_CHECK, level, "the trial job ran unconfined", remedy)


def _makes_own_cgroups(host: str, cell: Cell | None) -> bool:
    """Whether Grid Engine gives each job a systemd scope, as Open Cluster Scheduler 9.1 does."""
    stated = cell.configured(host, "execd_params") if cell else None
    parameters = (stated or "").lower()
    if re.match(r"[OG]CS (9\.[1-9]|[1-9][0-9])", commands.run(["qconf", "-help"]).stdout):
        return systemd.runs() and not re.search("enable_systemd=[f0]", parameters)
    return "use_cgroups=systemd" in parameters


def _trial(execd: Process, node: Sequence[Gpu]) -> Finding:
    if os.geteuid():
        return NOT_TRIED
    version = confining.try_out(execd, node)
    return Finding(_CHECK, OK, f"a trial on cgroup v{version} could open no GPU")


def _delegation(execd: Process, is_required: bool) -> Finding:
    cgroup, unit = cgroups.of(execd), execd_unit.name()
    if cgroup.version == 2:
        return Finding(_CHECK, OK, "on cgroup v2, systemd leaves jobs' cgroups alone")
    if unit and not systemd.may_undo(cgroup, execd):
        if "devices" in (execd_unit.delegation(unit) or ()):
            return Finding(_CHECK, OK, f"systemd leaves the cgroups below {unit} alone")
        message = f"{unit} lacks Delegate=devices, so systemd may undo a job's cgroup"
        return Finding(
            _CHECK, FAULT, message, f"check {systemd.drop_in(unit)}; systemctl daemon-reload"
        )
    cause = f"{unit} lacks gpuclaim's drop-in" if unit else "execd has no service of its own"
    effect = "systemd may undo a job's cgroup" if is_required else _UNCONFINED
    remedy = "gpuclaim install node" if unit else "start execd with systemctl, and install again"
    return Finding(
        _CHECK, FAULT if is_required and unit else WARNING, f"{cause}, so {effect}", remedy
    )
