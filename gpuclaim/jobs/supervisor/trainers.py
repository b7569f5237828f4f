"""Finds a job's trainers: the programs that can save their work when they are warned.

A trainer is the outermost process that handles the signal, behind any scripts and launchers. The
helpers of a program that is at work are none, though they may handle it too.
"""

import os
import re
import signal
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuclaim.base.processes import Process, ProcessId
from gpuclaim.schedulers.running_job import SUPERVISOR_COMMAND

_SHELLS = {"bash", "sh", "dash", "zsh", "ksh", "csh", "tcsh"}
# These handle a signal by killing what they have started.
_LAUNCHERS = """
    srun qrsh ssh mpirun mpirun.openmpi mpiexec mpiexec.hydra orterun orted prterun prted
    torchrun pt_elastic deepspeed timeout uv make xargs
"""
_LAUNCHER_COMMAND = r"(gpuclaim\0summarise\0--|\0torch\.distributed\.(run|launch))\0"
# A script runs these beside its trainer, or while it waits for one.
_COMPANIONS = {"awk", "cat", "grep", "sed", "sleep", "tail", "tee", "ts"}
_TIME_TO_SEEM_IDLE = 0.3

Tree = Mapping[int, Sequence[Process]]
"""Each process's children, by pid."""


class Trainer(NamedTuple):
    """A process to warn."""

    process: ProcessId
    signal: int
    scripts: tuple[Process, ...] = ()
    """Those above it, which wait for it and would then go on to their next step."""


class TrainerSearch:
    """Looks for trainers, any number of times."""

    def __init__(self) -> None:
        self._is_idle: dict[ProcessId, bool] = {}

    def below(self, parent: int, tree: Tree, signals: Sequence[int]) -> list[Trainer]:
        """Returns the trainers, each with the first of the signals that it handles."""
        return [each for child in tree[parent] for each in self._at(child, tree, signals)]

    def _at(self, process: Process, tree: Tree, signals: Sequence[int]) -> list[Trainer]:
        command = process.read("cmdline")
        if SUPERVISOR_COMMAND in command:  # One node's part of the job has a clock of its own.
            return []
        if process.name in _LAUNCHERS.split() or re.search(_LAUNCHER_COMMAND, command):
            return self.below(process.id.pid, tree, signals)
        if os.path.basename(process.executable) in _SHELLS:
            return self._in_shell(process, tree, signals)
        if number := next((each for each in signals if _handles(process, each)), None):
            return [Trainer(process.id, number)]
        found = self.below(process.id.pid, tree, signals)
        return _behind(process, found) if found and self._only_waits(process) else []

    def _in_shell(self, shell: Process, tree: Tree, signals: Sequence[int]) -> list[Trainer]:
        children = tree[shell.id.pid]
        found = {child: self._at(child, tree, signals) for child in children}
        # A script's background commands ignore SIGQUIT. Beside another, they are its helpers.
        front = [c for c in children if not _has(c, "Ign", signal.SIGQUIT)]
        work = [child for child in front if child.name not in _COMPANIONS]
        if any(found[child] for child in work or children):
            return _behind(shell, [each for trainers in found.values() for each in trainers])
        # With a trap on EXIT, bash catches every fatal signal, even this one.
        if _has(shell, "Cgt", signal.SIGVTALRM):
            return []
        if not (number := next((each for each in signals if _has(shell, "Cgt", each)), None)):
            return []
        # It runs its trap only once its command has ended.
        return [Trainer(shell.id, number), *(Trainer(c.id, signal.SIGTERM) for c in front)]

    def _only_waits(self, process: Process) -> bool:
        """Whether the program uses no CPU, and waits for something other than the clock."""
        if process.id not in self._is_idle:
            before = _cpu_time(process)
            time.sleep(_TIME_TO_SEEM_IDLE)
            is_asleep = "nanosleep" in process.read("wchan")
            self._is_idle[process.id] = _cpu_time(process) == before and not is_asleep
        return self._is_idle[process.id]


def _behind(script: Process, trainers: Sequence[Trainer]) -> list[Trainer]:
    return [each._replace(scripts=(*each.scripts, script)) for each in trainers]


def _handles(process: Process, number: int) -> bool:
    """Whether the process catches or blocks the signal, or is waiting for some signal."""
    is_taken = _has(process, "Cgt", number) or _has(process, "Blk", number)
    return is_taken or "sigtimedwait" in process.read("wchan")


def _has(process: Process, mask: str, number: int) -> bool:
    """Whether the signal is among those that the process has caught, blocked or ignored."""
    found = re.search(rf"(?m)^Sig{mask}:\s*(\w+)", process.read("status"))
    return bool(found and int(found[1], 16) >> (number - 1) & 1)


def _cpu_time(process: Process) -> list[str]:
    return process.read("stat").rpartition(")")[2].split()[11:13]
