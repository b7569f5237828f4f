"""Runs a sweep's trials on this machine."""

import contextlib
import json
import logging
import os
import subprocess
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from rich import progress as bars
from rich.console import Console

from gpuclaim.base import children, interrupts
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import StateError
from gpuclaim.base.processes import Process, ProcessId
from gpuclaim.node import containers
from gpuclaim.sweep import endings
from gpuclaim.sweep.folder import FAILED, FINISHED, INTERRUPTED, SweepFolder
from gpuclaim.sweep.grid import Trial
from gpuclaim.sweep.slots import Slot, Slots
from gpuclaim.sweep.stopping import kill_leftovers
from gpuclaim.sweep.supervisor import UNRECORDED, TrialOptions
from gpuclaim.sweep.trials import Trials

_INTERVAL, _ELSEWHERE_INTERVAL, _PAUSE_AFTER_FAULT = 0.02, 0.5, 1.0
_KILL_TIME = 5.0


class Progress(NamedTuple):
    """How far a sweep has come."""

    total: int
    finished: int
    running: int
    waiting_for: str


class Running(NamedTuple):
    """A trial that this process has started."""

    number: int
    slot: Slot
    supervisor: "subprocess.Popen[bytes]"
    identity: ProcessId
    """The supervisor's, by which the trial's processes can be found without it."""
    record_before: dict[str, Any]

    def is_over(self) -> bool:
        """Whether all its processes have gone. It kills those of a supervisor that was killed."""
        status = self.supervisor.poll()
        return status is not None and (status >= 0 or not kill_leftovers(self.identity))


class Dispatcher:
    """Starts each trial under a supervisor, as soon as there is a slot for it."""

    def __init__(
        self,
        folder: SweepFolder,
        trials: Trials,
        workdir: str,
        slots: Slots,
        max_parallel: int,
        time_limit: float | None = None,
    ) -> None:
        self._folder, self._trials, self._slots = folder, trials, slots
        self._workdir = workdir
        self._max_parallel, self._time_limit = max_parallel, time_limit
        self._fault, self._pause = "", Deadline(0)
        """Why the folder could not be written, and until when no trial starts because of that."""
        self._pending: deque[int] = deque()
        self._alone: set[int] = set()
        """Those that have run out of memory beside others. They come last, so no GPU idles."""
        self._elsewhere: list[int] = []
        self._running: list[Running] = []
        self._next: tuple[int, int] | None = None
        """The number of the trial that is waiting for a slot, and its lock."""

    def run(self, numbers: Iterable[int], report: Callable[[Progress], None]) -> None:
        """Runs the trials with these numbers. Those that another sweep has locked are awaited."""
        self._pending.extend(numbers)
        look_again = Deadline(_ELSEWHERE_INTERVAL)
        try:
            while unfinished := self._count_unfinished():
                total, running = len(self._trials), len(self._running) + len(self._elsewhere)
                obstacle = self._fault if self._pause.left else self._slots.waiting_for
                report(Progress(total, total - unfinished, running, obstacle))
                self._collect()
                if not look_again.left:
                    self._pending.extendleft(reversed(self._elsewhere))
                    self._elsewhere, look_again = [], Deadline(_ELSEWHERE_INTERVAL)
                self._start_all()
                self._slots.release_unused()
                time.sleep(_INTERVAL)
        finally:
            self._stop()

    def _count_unfinished(self) -> int:
        waiting = 1 if self._next else 0
        return len(self._pending) + waiting + len(self._running) + len(self._elsewhere)

    def _start_all(self) -> None:
        """Starts as many trials as there are slots. A full disk must not harm the running ones."""
        try:
            while not self._pause.left and len(self._running) < self._max_parallel:
                if not self._start_next():
                    break
        except StateError as error:
            self._note_fault(str(error))
        if self._pause.left and not self._running:
            raise StateError(f"{self._fault}; the same command resumes the sweep")

    def _note_fault(self, fault: str) -> None:
        self._fault, self._pause = fault, Deadline(_PAUSE_AFTER_FAULT)

    def _start_next(self) -> bool:
        """Starts one trial. Returns False if there is no trial or no slot."""
        with interrupts.postponed():
            self._next = self._next or self._lock_next()
        if not self._next:
            return False
        number, lock = self._next
        if self._fault:
            self._folder.check_room()
            self._fault = ""
        if not (slot := self._slots.take(alone=number in self._alone)):
            return False
        trial = self._trials.trial(number)
        record_before = self._folder.record(trial.name)
        # A trial that nobody knew of would run on, on GPUs that had been given back.
        with interrupts.postponed():
            try:
                supervisor = self._start_supervisor(trial, lock, slot)
            except StateError:
                self._slots.give_back(slot)
                raise
            process = Process.find(supervisor.pid)
            identity = process.id if process else ProcessId(supervisor.pid, 0)
            self._running.append(Running(number, slot, supervisor, identity, record_before))
            self._next = None
            os.close(lock)
        return True

    def _start_supervisor(self, trial: Trial, lock: int, slot: Slot) -> "subprocess.Popen[bytes]":
        variables = containers.within(os.environ, slot.variables)
        with (
            self._folder.explained(),
            open(os.memfd_create("orders"), "w+") as orders,  # It needs no room on any disk.
            self._folder.open_log(trial.name) as log,
        ):
            json.dump([trial, TrialOptions(self._time_limit, slot.may_share)], orders)
            orders.seek(0)
            return subprocess.Popen(
                children.module_command("gpuclaim.sweep.supervisor", self._folder.path),
                cwd=self._workdir,
                env={**os.environ, "PWD": self._workdir, **variables},
                stdin=orders,
                stdout=log,
                stderr=log,
                pass_fds=[lock, *slot.descriptors],
                start_new_session=True,
            )

    def _lock_next(self) -> tuple[int, int] | None:
        """Returns the next trial that is neither finished nor running elsewhere, and its lock."""
        while self._pending:
            name = self._trials.trial(number := self._pending[0]).name
            with contextlib.ExitStack() as unless_started:
                if (lock := self._folder.lock(name)) is not None:
                    unless_started.callback(os.close, lock)
                record = self._folder.record(name)
                if record.get("status") in FINISHED:
                    pass
                elif lock is None:
                    self._elsewhere.append(number)
                elif record.get("cause") == endings.CROWDED_OUT and number not in self._alone:
                    self._run_alone_later(number)
                else:
                    unless_started.pop_all()
                    return self._pending.popleft(), lock
            self._pending.popleft()
        return None

    def _run_alone_later(self, number: int) -> None:
        self._alone.add(number)
        self._pending.append(number)

    def _collect(self) -> None:
        """Frees the slots of the trials that have ended."""
        with interrupts.postponed():  # Interrupted, `poll` can keep a lock that `wait` needs.
            for ended in [each for each in self._running if each.is_over()]:
                self._running.remove(ended)
                try:
                    self._settle(ended)
                except StateError as error:
                    self._note_fault(str(error))
                    self._pending.appendleft(ended.number)
                self._slots.give_back(ended.slot)

    def _settle(self, ended: Running) -> None:
        """Deals with a trial whose end is not recorded, or is not final."""
        trial, status = self._trials.trial(ended.number), ended.supervisor.returncode
        if status == UNRECORDED:
            self._folder.check_room()
            raise StateError(f"cannot keep the record of {trial.name} in {self._folder.path}")
        record = self._folder.record(trial.name)
        if status and ("exit_status" not in record or record == ended.record_before):
            failure = {"status": FAILED, "exit_status": status}  # The supervisor itself has died.
            self._folder.update(trial.name, {**trial._asdict(), **record, **failure})
        elif record.get("cause") == endings.NO_ROOM:
            self._fault = endings.NO_ROOM  # So that the next trial starts only if there is room.
        elif record.get("gpu_faults") and record["status"] == INTERRUPTED:
            self._pending.appendleft(ended.number)
        elif record.get("cause") == endings.CROWDED_OUT and self._slots.had_company(ended.slot):
            self._run_alone_later(ended.number)
        elif record.get("cause") == endings.CROWDED_OUT:
            del record["cause"]  # It had its GPUs to itself all along.
            self._folder.update(trial.name, {**record, "status": FAILED})

    def _stop(self) -> None:
        """Asks the running trials to end, waits for them, and releases the GPUs."""
        try:
            for each in self._running:
                each.supervisor.terminate()
            for each in self._running:
                each.supervisor.wait()
        finally:  # A second Ctrl-C means now.
            with interrupts.postponed():
                for each in self._running:
                    if each.supervisor.poll() is None:
                        children.kill_group(each.supervisor.pid)
                timeout = Deadline(_KILL_TIME)
                while [each for each in self._running if not each.is_over()] and timeout.left:
                    timeout.pause(_INTERVAL)
                self._slots.release_all()
                if self._next:
                    os.close(self._next[1])


@contextlib.contextmanager
def progress_display() -> Iterator[Callable[[Progress], None]]:
    """Gives the function to which a sweep reports its progress."""
    console = Console(stderr=True)
    columns = (
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        "{task.description}",
        bars.TimeElapsedColumn(),
    )
    bar = bars.Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task, said = bar.add_task(""), ""

    def report(now: Progress) -> None:
        nonlocal said
        idle = "waiting" if now.waiting_for else ""
        running = f"{now.running} running" if now.running else idle
        bar.update(task, total=now.total, completed=now.finished, description=running)
        if now.waiting_for not in ("", said):
            said = now.waiting_for
            logging.getLogger("gpuclaim").warning("gpuclaim: waiting: %s", said)

    with bar if console.is_terminal else contextlib.nullcontext():
        yield report
