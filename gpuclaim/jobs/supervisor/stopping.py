"""Warns a job's trainers, and then ends the rest of it.

The scripts above a trainer are paused while it saves. A script would die of the signal, and
without one it would go on as if the training were complete.
"""

import os
import re
import signal
from collections.abc import Sequence

from gpuclaim.base import processes
from gpuclaim.base.processes import Process, ProcessId
from gpuclaim.jobs.supervisor.trainers import TrainerSearch, Tree
from gpuclaim.schedulers.local.watch import local_job_of

# These end by themselves once the job's processes have.
_HELPER = r"\0gpuclaim\.(holders|node\.nvml\.awake|user_claims\.keeper)\0"


class JobProcesses:
    """All that runs below this process, which has to adopt orphans."""

    def __init__(self, spared: int) -> None:
        self._spared, self._search = spared, TrainerSearch()
        self._local_job = local_job_of(processes.current())
        self._scripts: set[ProcessId] = set()
        self.warned: set[ProcessId] = set()
        """Those that have had a signal. None gets a second."""

    def running(self) -> list[Process]:
        return [process for children in self._tree().values() for process in children]

    def warn(self, command: int, signals: Sequence[int]) -> None:
        """Gives each new trainer the first of the signals that it handles."""
        tree = self._tree()
        # What has lost its parent is not being waited for, and so is only some helper.
        tree = {**tree, os.getpid(): [p for p in tree[os.getpid()] if p.id.pid == command]}
        trainers = self._search.below(os.getpid(), tree, signals)
        for script in (script for trainer in trainers for script in trainer.scripts):
            if script.id not in self._scripts | self.warned:
                self._scripts.add(script.id)
                # One that reads its trainer's output has to go on, or the trainer would block.
                if not re.search("pipe|poll|select", script.read("wchan")):
                    script.id.kill(signal.SIGSTOP)
        for trainer in trainers:
            self._signal_once(trainer.process, trainer.signal)

    def note_all_warned(self) -> None:
        """Takes note of a signal that has come to every process from outside."""
        self.warned.update(process.id for process in self.running())

    def is_saving(self) -> bool:
        return any(process.alive() for process in self.warned)

    def end_scripts_of_finished_trainers(self) -> None:
        """Gives the paused scripts the signal. One that has a trap is then waited for in turn."""
        if self._scripts and not self.is_saving():
            scripts, self._scripts = self._scripts, set()
            self._end(scripts)

    def end_all(self, but: str = "") -> None:
        """Sends SIGTERM to those that have had no signal, except for programs of one name."""
        self._end({each.id for each in self.running() if each.name != but} - self.warned)

    def _end(self, doomed: set[ProcessId]) -> None:
        for process in doomed:
            self._signal_once(process, signal.SIGTERM)
        for process in doomed:
            process.kill(signal.SIGCONT)

    def _signal_once(self, process: ProcessId, number: int) -> None:
        if process not in self.warned:
            self.warned.add(process)
            process.kill(number)

    def _tree(self) -> Tree:
        everyone, tree, parents = processes.by_parent(), {}, [os.getpid()]
        for parent in parents:
            tree[parent] = list(filter(self._is_work, everyone.pop(parent, ())))
            parents += (child.id.pid for child in tree[parent])
        return tree

    def _is_work(self, process: Process) -> bool:
        if process.id.pid == self._spared or re.search(_HELPER, process.read("cmdline")):
            return False
        return local_job_of(process) in (None, self._local_job)  # A job may submit the next one.
