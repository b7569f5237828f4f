"""Asks qmaster what a job requested."""

import contextlib
import os
import re

from gpuclaim.base import commands, files
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError
from gpuclaim.base.processes import Process
from gpuclaim.schedulers.sge import qstat_xml
from gpuclaim.schedulers.sge.request import Submission
from gpuclaim.schedulers.sge.spool import Spool

_CELL_VARIABLES = ("SGE_ROOT", "SGE_CELL", "SGE_QMASTER_PORT", "SGE_EXECD_PORT", "LD_LIBRARY_PATH")


def ask(shepherd: Process, spool: Spool, deadline: Deadline) -> Submission:
    """Returns what was submitted, by `qstat -j NUMBER -xml`."""
    # execd gave the shepherd its own environment, which only root can read.
    daemon = shepherd.environment()
    cell = {name: daemon[name] for name in _CELL_VARIABLES if name in daemon}
    if "SGE_ROOT" in cell:
        qstat = _find_qstat(cell["SGE_ROOT"], spool)
    else:
        cell = _cell_of(spool)
        qstat = _protected(_find_qstat(cell["SGE_ROOT"], spool))
    command = [qstat, "-j", spool.job_and_task.partition(".")[0], "-xml"]
    try:
        done = commands.run(command, {"PATH": files.SYSTEM_PATH, **cell}, deadline)
    except SchedulerError as error:
        raise SchedulerError(f"{error}; check that qmaster is up") from None
    return qstat_xml.decode(done.stdout or done.stderr)


def _find_qstat(root: str, spool: Spool) -> str:
    """Returns the path of the binary. The wrapper in Debian's /usr/bin takes nine times as long."""
    architecture = spool.variable("SGE_ARCH") or ""
    if re.fullmatch(r"\w[\w.-]*", architecture):
        path = f"{root}/bin/{architecture}/qstat"
        if os.path.exists(path):
            return path
    raise SchedulerError(f"there is no qstat in {root}/bin/{architecture}; install the client")


def _cell_of(spool: Spool) -> dict[str, str]:
    """Returns the variables that name the job's cell, for a hook that is not root."""
    root = _protected(spool.variable("SGE_ROOT") or "")
    name = spool.variable("SGE_CELL") or "default"
    common = _protected(f"{root}/{name}/common")
    cell = {"SGE_ROOT": root, "SGE_CELL": name}
    # The job's own port is the submitter's wherever execd runs without one.
    with contextlib.suppress(OSError):
        settings = files.read_text(f"{common}/settings.sh")
        if port := re.search(r"(?m)^\s*(?:export\s+)?SGE_QMASTER_PORT=[\"']?([0-9]+)", settings):
            cell["SGE_QMASTER_PORT"] = port[1]
    return cell


def _protected(path: str) -> str:
    if not (real := files.resolve_protected(path)):
        raise SchedulerError(f"{path!r} is missing, or an ordinary user could have replaced it")
    return real
