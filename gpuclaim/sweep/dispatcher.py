"""Runs a sweep's trials on this machine."""

import json
import os
import subprocess
import tempfile
import time
from collections import deque
from collections.abc import Callable, Iterable
from typing import NamedTuple

from gpuclaim.base import children, interrupts
from gpuclaim.base.deadline import Deadline
from gpuclaim.node import containers
from gpuclaim.sweep.folder import FAILED, FINISHED, PENDING, SweepFolder
from gpuclaim.sweep.grid import Grid, Trial
from gpuclaim.sweep.seats import Seat, Seats

_INTERVAL, _ELSEWHERE_INTERVAL = 0.02, 0.5


class Progress(NamedTuple):
    """How far a sweep has come."""

    total: int
    finished: int
    running: int
    waiting_for: str


class Running(NamedTuple):
    """A trial that this process has started."""

    trial: Trial
    seat: Seat
    supervisor: "subprocess.Popen[bytes]"


class Dispatcher:
    """Starts each trial under a supervisor, as soon as there is a seat for it."""

    def __init__(self, folder: SweepFolder, grid: Grid, seats: Seats, max_parallel: int) -> None:
        self._folder, self._grid, self._seats = folder, grid, seats
        self._max_parallel = max_parallel
        self._pending: deque[int] = deque()
        self._elsewhere: list[int] = []
        self._running: list[Running] = []
        self._next: tuple[Trial, int] | None = None
        """The trial that is waiting for a seat, and its lock."""

    def run(self, numbers: Iterable[int], report: Callable[[Progress], None]) -> None:
        """Runs the trials with these numbers. Those that another sweep has locked are awaited."""
        self._pending.extend(numbers)
        look_again = Deadline(_ELSEWHERE_INTERVAL)
        try:
            while unfinished := self._count_unfinished():
                total, running = len(self._grid), len(self._running) + len(self._elsewhere)
                report(Progress(total, total - unfinished, running, self._seats.waiting_for))
                self._collect()
                if not look_again.left:
                    self._pending.extendleft(reversed(self._elsewhere))
                    self._elsewhere, look_again = [], Deadline(_ELSEWHERE_INTERVAL)
                while len(self._running) < self._max_parallel and self._start_next():
                    pass
                self._seats.release_unused()
                time.sleep(_INTERVAL)
        finally:
            self._stop()

    def _count_unfinished(self) -> int:
        unseated = 1 if self._next else 0
        return len(self._pending) + unseated + len(self._running) + len(self._elsewhere)

    def _start_next(self) -> bool:
        """Starts one trial. Returns False if there is no trial or no seat."""
        with interrupts.postponed():
            self._next = self._next or self._lock_next()
        if not self._next or not (seat := self._seats.take()):
            return False
        trial, lock = self._next
        # A trial that nobody knew of would run on, on GPUs that had been given back.
        with interrupts.postponed():
            self._running.append(Running(trial, seat, self._start_supervisor(trial, lock, seat)))
            self._next = None
            os.close(lock)
        return True

    def _start_supervisor(self, trial: Trial, lock: int, seat: Seat) -> "subprocess.Popen[bytes]":
        with (
            self._folder.explained(),
            tempfile.TemporaryFile("w+") as orders,
            open(self._folder.log_path(trial.name), "a") as log,
        ):
            json.dump(trial, orders)
            orders.seek(0)
            return subprocess.Popen(
                children.module_command("gpuclaim.sweep.supervisor", self._folder.path),
                env={**os.environ, **containers.within(os.environ, seat.variables)},
                stdin=orders,
                stdout=log,
                stderr=log,
                pass_fds=[lock, *seat.descriptors],
                start_new_session=True,
            )

    def _lock_next(self) -> tuple[Trial, int] | None:
        """Returns the next trial that is neither finished nor running elsewhere, and its lock."""
        while self._pending:
            trial = self._grid.trial(number := self._pending.popleft())
            lock = self._folder.lock(trial.name)
            if (status := self._folder.record(trial.name).get("status")) in FINISHED:
                self._folder.mark(trial.name, status)
                if lock is not None:
                    os.close(lock)
            elif lock is None:
                self._elsewhere.append(number)
            else:
                return trial, lock
        return None

    def _collect(self) -> None:
        """Frees the seats of the trials that have ended."""
        with interrupts.postponed():  # Interrupted, `poll` can keep a lock that `wait` needs.
            for ended in [each for each in self._running if each.supervisor.poll() is not None]:
                self._running.remove(ended)
                self._settle(ended)
                self._seats.give_back(ended.seat)

    def _settle(self, ended: Running) -> None:
        """Fails a trial whose supervisor has died without recording its end."""
        record = self._folder.record(name := ended.trial.name)
        if "exit_status" not in record or record["status"] == PENDING:
            # Unwatched, the trial must not stay on the GPU.
            children.kill_group(ended.supervisor.pid)
            failure = {"status": FAILED, "exit_status": ended.supervisor.returncode}
            if self._folder.has(name):  # Whoever deleted its folder wants it run again.
                self._folder.update(name, {**ended.trial._asdict(), **record, **failure})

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
                self._seats.release_all()
                if self._next:
                    os.close(self._next[1])
