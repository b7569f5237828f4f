"""Runs a job's command once, to its end or its time limit."""

import math
import os
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from gpuclaim.base import parenting, processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.parenting import say
from gpuclaim.jobs.supervisor import gpus
from gpuclaim.jobs.supervisor.clock import GRACE, Clock
from gpuclaim.jobs.supervisor.signals import Signal, Signals
from gpuclaim.jobs.supervisor.stopping import JobProcesses
from gpuclaim.schedulers.running_job import RunningJob
from gpuclaim.schedulers.watch import OUT_OF_TIME, JobResult
from gpuclaim.user_claims.run import HAS_ITS_GPUS, become

_INTERVAL = 0.2
_TIME_TO_END = 10


class LimitPolicy(NamedTuple):
    """How a run is to meet its time limit, and who hears of it."""

    clock: Clock
    warnings: Sequence[int]
    """The signals that may warn a trainer, the best first."""
    cuts_off: bool
    """It is killed when its grace is over, and not left to the scheduler."""
    on_start: Callable[[], object] = lambda: None
    """Hears that a local job has its GPUs."""
    record_if_killed: Callable[[JobResult], object] = lambda result: None
    """Hears how the job will have ended, should this process now be killed."""


class Command:
    """One run of a command, with all that it starts.

    It goes through up to three stages: it runs; it `_is_due`, and its trainers are warned; it
    `_is_ending`, and the rest get SIGTERM once those have gone.
    """

    def __init__(self, job: RunningJob, signals: Signals, policy: LimitPolicy) -> None:
        self._job, self._signals, self._policy = job, signals, policy
        self._processes = JobProcesses(spared=signals.echoer)
        self.stopped: JobResult | None = None
        """Why the job is being ended from outside, if it is."""
        self.is_out_of_time = False
        self._claimed: tuple[str, ...] = ()
        self._status: int | None = None
        self._is_due = self._is_ending = False
        self._kill_time = math.inf

    def run(self, words: Sequence[str], variables: Mapping[str, str]) -> int:
        """Returns the exit status, or minus the signal. Nothing that was warned outlives this."""
        self._pid = self._start(words, variables)
        while self._status is None and time.time() < self._kill_time:
            self._step()
        if HAS_ITS_GPUS in signal.sigpending():  # A short command can end before that is heard.
            self._handle(Signal(signal.sigwait([HAS_ITS_GPUS])))
        self._await_late_signal()
        was_cut_short = self._status is None or self._is_ending or bool(self._processes.warned)
        # Another node's clock may have ended its part.
        may_be_elsewhere = self._job.nodes > 1 and self._status != 0
        self.is_out_of_time = self._is_due and (was_cut_short or may_be_elsewhere)
        if was_cut_short:
            self._let_all_end()
        elif not self._job.kills_at_limit:
            self._end_leftovers()
        if self.is_out_of_time or self.stopped or not self._job.kills_at_limit:
            self._kill_all()
        return -signal.SIGKILL if self._status is None else self._status

    def own_gpus(self) -> tuple[str, ...]:
        """Returns the UUIDs of those that the command has had on this node."""
        return self._claimed or gpus.claimed_by(self._pid) or gpus.of_job()

    def _start(self, words: Sequence[str], variables: Mapping[str, str]) -> int:
        if pid := parenting.fork():
            return pid
        try:
            signal.pthread_sigmask(signal.SIG_SETMASK, self._signals.earlier_mask)
            become(words, variables, summary=False)
        except OSError as error:
            say(f"cannot run {words[0]}: {error.strerror}")
        finally:
            os._exit(parenting.CANNOT_RUN)

    def _step(self) -> None:
        """Waits for something to happen, and does what is then due."""
        is_busy = self._is_due or self._is_ending or self._processes.warned
        pause = _INTERVAL if is_busy else self._policy.clock.next_look - time.time()
        if received := self._signals.wait(pause):
            self._handle(received)
        self._status = parenting.reap().get(self._pid, self._status)
        is_running = self._status is None and not (self._is_due or self._is_ending)
        if is_running and self._policy.clock.is_due():
            self._begin_grace()
        if self._is_due and not self._is_ending:  # A trainer may only just have set its handler.
            self._processes.warn(self._pid, self._policy.warnings)
        self._processes.end_scripts_of_finished_trainers()
        if self._is_ending and not self._processes.is_saving():
            # Slurm ends the steps itself, and srun would give them no time to save.
            self._processes.end_all(but="srun" if self.stopped and self._job.warns_at_limit else "")

    def _await_late_signal(self) -> None:
        """Slurm may signal a job's processes one by one, so a script can die before we are told."""
        if self._job.warns_at_limit and self._status in (-signal.SIGTERM, 128 + signal.SIGTERM):
            late = Deadline(parenting.LATE_SIGNAL_TIME)
            while late.left and not (self.stopped or self._processes.warned):
                if received := self._signals.wait(late.left):
                    self._handle(received)

    def _begin_grace(self) -> None:
        self._is_due = True
        self._processes.warn(self._pid, self._policy.warnings)
        self._policy.record_if_killed(OUT_OF_TIME)
        self._is_ending = not self._job.kills_at_limit  # There, the limit itself has come.
        if self._policy.cuts_off:
            self._kill_time = self._policy.clock.cut_off
        steps = {each.id for each in self._processes.running() if each.name == "srun"}
        if steps and self._policy.warnings:
            self._processes.warned |= steps
            self._job.warn_steps()

    def _handle(self, received: Signal) -> None:
        if received.number == HAS_ITS_GPUS:
            self._claimed = gpus.claimed_by(self._pid)  # Its record goes soon after the command.
            self._policy.on_start()
        elif received.reached_all and not received.is_from_outside:
            return  # As a script's own `kill 0` is.
        elif received.number == signal.SIGTERM:
            self._stop(received.reached_all)
        elif not received.reached_all and self._status is None:
            os.kill(self._pid, received.number)

    def _stop(self, all_have_it: bool) -> None:
        """Passes SIGTERM on. Under Slurm it may be a mere signal, after which the job goes on."""
        if all_have_it:
            self._processes.note_all_warned()
        else:
            self._processes.warn(self._pid, [signal.SIGTERM])
        self.stopped = self.stopped or gpus.ended_as_idle() or self._job.why_stopped()
        if self.stopped:
            self._is_ending = True
            self._policy.record_if_killed(self.stopped)
            if not self._job.warns_at_limit:  # Nothing else will kill it.
                self._kill_time = min(self._kill_time, time.time() + GRACE)
        elif not self._processes.is_saving():
            self._processes.end_all()

    def _let_all_end(self) -> None:
        """Waits for the trainers, which may outlive their script, and then ends the rest."""
        self._is_ending = True
        if self._kill_time == math.inf and not self.stopped:
            self._kill_time = time.time() + GRACE
        while self._processes.running() and time.time() < self._kill_time:
            self._step()

    def _end_leftovers(self) -> None:
        if left := parenting.outlasting(self._running, Deadline(parenting.TIME_TO_FOLLOW)):
            names = ", ".join(processes.describe(process.pid) for process in left)
            say(f"ending what the job has left running: {names}")
            self._processes.end_all()
            parenting.outlasting(self._running, Deadline(_TIME_TO_END))

    def _running(self) -> list[processes.ProcessId]:
        return [process.id for process in self._processes.running()]

    def _kill_all(self) -> None:
        timeout = Deadline(_TIME_TO_END)  # A process may be stuck in the driver.
        while timeout.left and (left := self._running()):
            processes.kill_all(left, timeout)
        parenting.reap()
