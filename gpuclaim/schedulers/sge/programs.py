"""Runs Grid Engine's client programs from a hook, in the cell of the hook's own job."""

import contextlib
import os
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

from gpuclaim.base import files
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError
from gpuclaim.base.processes import Process
from gpuclaim.schedulers.sge.spool import Spool

if TYPE_CHECKING:
    import subprocess
    import threading

_CELL_VARIABLES = ("SGE_ROOT", "SGE_CELL", "SGE_QMASTER_PORT", "SGE_EXECD_PORT", "LD_LIBRARY_PATH")


class Programs:
    """qstat, qrsh and the others, found without believing anything that the submitter can set."""

    def __init__(self, shepherd: Process, spool: Spool) -> None:
        # execd gave the shepherd its own environment, which only root can read.
        daemon = shepherd.environment()
        cell = {name: daemon[name] for name in _CELL_VARIABLES if name in daemon}
        self._spool, self._from_daemon = spool, "SGE_ROOT" in cell
        self._cell = cell if self._from_daemon else _cell_of(spool)

    def variables(self) -> dict[str, str]:
        """Returns an environment in which the programs can be run by name."""
        folder = os.path.dirname(self._find("qstat"))
        return {**self._cell, "PATH": f"{folder}:{files.SYSTEM_PATH}"}

    def run(
        self,
        command: Sequence[str],
        deadline: Deadline,
        prefix: Sequence[str] = (),
        cancel: "threading.Event | None" = None,
    ) -> "subprocess.CompletedProcess[str]":
        """Runs one of the programs. A `prefix`, such as setpriv's, comes before it."""
        from gpuclaim.base import commands  # Most hooks run none, and it is slow to import.

        program, *arguments = command
        environment = {"PATH": files.SYSTEM_PATH, **self._cell}
        words = [*prefix, self._find(program), *arguments]
        return commands.run(words, environment, deadline, name=" ".join(command[:2]), cancel=cancel)

    def ask_qmaster(self, command: Sequence[str], deadline: Deadline) -> str:
        """Returns the program's answer, or else its complaint."""
        self._find(command[0])
        try:
            done = self.run(command, deadline)
        except SchedulerError as error:
            raise SchedulerError(f"{error}; check that qmaster is up") from None
        return done.stdout or done.stderr

    def _find(self, program: str) -> str:
        """Returns the binary's path. The wrapper in Debian's /usr/bin takes nine times as long."""
        architecture = self._spool.variable("SGE_ARCH") or ""
        folder = f"{self._cell['SGE_ROOT']}/bin/{architecture}"
        path = f"{folder}/{program}"
        if not (re.fullmatch(r"\w[\w.-]*", architecture) and os.path.exists(path)):
            raise SchedulerError(f"there is no {program} in {folder}; install the client")
        return path if self._from_daemon else _protected(path)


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
