"""Warns a job's trainers, behind whatever scripts and launchers, and then ends the rest.

A trainer is the outermost process that handles the signal. The scripts above it are paused while
it saves: a script would die of the signal, and else go on as if the training were complete.
"""

import os
import re
import signal
from collections.abc import Iterator, Sequence

from gpuclaim.base import processes
from gpuclaim.base.processes import Process, ProcessId
from gpuclaim.schedulers.environment import LOCAL_JOB

_SHELLS = {"bash", "sh", "dash", "zsh", "ksh", "csh", "tcsh"}
# These handle a signal by killing what they have started, or are no place to save from.
_GO_BETWEENS = """
    srun qrsh ssh mpirun mpirun.openmpi mpiexec mpiexec.hydra orterun orted prterun prted
    torchrun pt_elastic pt_data_worker deepspeed timeout uv make xargs
"""
_GO_BETWEEN_COMMAND = r"\0(summarise\0--|torch\.distributed\.(run|launch))\0"
# These end by themselves once the job's processes have.
_HELPER = r"\0gpuclaim\.(holders|node\.nvml\.awake|user_claims\.keeper)\0"


class JobProcesses:
    """All that runs below this process, which has to adopt orphans."""

    def __init__(self, spared: int) -> None:
        self._spared = spared
        self._signalled: set[ProcessId] = set()
        self._paused: set[ProcessId] = set()
        self.trainers: set[ProcessId] = set()
        """Those that have been warned, or told to end."""

    def running(self) -> list[Process]:
        tree = self._tree()
        found = list(tree.get(os.getpid(), ()))
        for process in found:
            found += tree.get(process.id.pid, ())
        return found

    def warn(self, numbers: Sequence[int]) -> None:
        """Gives each new trainer the first of the signals that it handles."""
        found = list(_trainers(self._tree(), os.getpid(), numbers))
        for _, _, scripts in found:
            for script in set(scripts) - self._paused - self._signalled:
                self._paused.add(script)
                script.kill(signal.SIGSTOP)
        for trainer, number, _ in found:
            self.trainers.add(trainer)
            self._signal_once(trainer, number)

    def note_all_warned(self) -> None:
        """Takes note of a signal that has come to every process from outside."""
        self.trainers.update(process.id for process in self.running())
        self._signalled |= self.trainers

    def is_saving(self) -> bool:
        return any(trainer.alive() for trainer in self.trainers)

    def end_scripts_of_finished_trainers(self) -> None:
        """Gives the paused scripts the signal. One that has a trap is then waited for in turn."""
        if self._paused and not self.is_saving():
            scripts, self._paused = self._paused, set()
            self._end(scripts)

    def end_all(self, but: str = "") -> None:
        """Sends SIGTERM to those that have had no signal, except for programs of one name."""
        self._end({each.id for each in self.running() if each.name != but} - self._signalled)

    def _end(self, doomed: set[ProcessId]) -> None:
        self.trainers |= doomed
        for process in doomed:
            self._signal_once(process, signal.SIGTERM)
        for process in doomed:
            process.kill(signal.SIGCONT)

    def _signal_once(self, process: ProcessId, number: int) -> None:
        if process not in self._signalled:
            self._signalled.add(process)
            process.kill(number)

    def _tree(self) -> dict[int, list[Process]]:
        """Returns the children of each of the job's processes, by pid."""
        everyone: dict[int, list[Process]] = {}
        for process in processes.running():
            everyone.setdefault(process.parent, []).append(process)
        tree, parents = {}, [os.getpid()]
        for parent in parents:
            tree[parent] = list(filter(self._is_work, everyone.pop(parent, ())))
            parents += (child.id.pid for child in tree[parent])
        return tree

    def _is_work(self, process: Process) -> bool:
        if process.id.pid == self._spared or re.search(_HELPER, process.read("cmdline")):
            return False
        # A job may submit the next one.
        return process.environment().get(LOCAL_JOB) in (None, os.environ.get(LOCAL_JOB))


def _trainers(
    tree: dict[int, list[Process]], parent: int, numbers: Sequence[int]
) -> Iterator[tuple[ProcessId, int, list[ProcessId]]]:
    """Yields each trainer below the parent, with its signal and the scripts above it."""
    for process in tree[parent]:
        command = process.read("cmdline")
        if "\0supervise\0" in command:  # One node's part of the job has a clock of its own.
            continue
        is_shell = os.path.basename(process.executable) in _SHELLS
        number = next((each for each in numbers if _handles(process, each)), None)
        if process.name in _GO_BETWEENS.split() or re.search(_GO_BETWEEN_COMMAND, command):
            number = None
        below = list(_trainers(tree, process.id.pid, numbers)) if is_shell or not number else []
        for trainer, own, scripts in below:
            yield trainer, own, [*scripts, process.id] if is_shell else scripts
        if number and not below:
            yield process.id, number, []
            if is_shell:  # It runs its trap only once its command has ended.
                yield from ((child.id, signal.SIGTERM, []) for child in tree[process.id.pid])


def _handles(process: Process, number: int) -> bool:
    """Whether the process catches or blocks the signal, or is waiting for some signal."""
    masks = re.findall(r"(?m)^Sig(?:Cgt|Blk):\s*(\w+)", process.read("status"))
    is_taken = any(int(mask, 16) >> (number - 1) & 1 for mask in masks)
    return is_taken or "sigtimedwait" in process.read("wchan")
