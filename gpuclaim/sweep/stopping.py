"""Waits for a trial's command, and ends all its processes."""

import contextlib
import os
import signal
import time

from gpuclaim.base import children, parenting, processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.families import Family
from gpuclaim.base.processes import ProcessId

GRACE = 10
_AWAITED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD, signal.SIGALRM)
_LONGEST_TIMER = 10**9
# After such a status a signal is likely to follow, but a trial that catches it may end with any.
_STOPPED = (-signal.SIGTERM, -signal.SIGKILL, 128 + signal.SIGTERM, 128 + signal.SIGKILL)
_LATE_SIGNAL_TIME_IN_ANY_JOB = 1


def _is_in_our_group(pid: int) -> bool:
    with contextlib.suppress(ProcessLookupError):
        return pid not in (0, os.getpid()) and os.getpgid(pid) == os.getpid()
    return False


def kill_leftovers(supervisor: ProcessId) -> bool:
    """Kills what remains of a trial whose supervisor has gone. Returns whether there was any."""
    family = {member.id for member in Family.of_trial(supervisor).members()}
    # A sweep within the trial gives its own trials other marks.
    doomed = [each for each in processes.with_descendants(family) if each.pid != os.getpid()]
    for process in doomed:
        process.kill()
    return bool(doomed)


def _start_guard() -> int:
    """Forks a process that ends the trial if this one is killed, and returns its pid.

    Until then it keeps the trial's lock and claim, also if the sweep has gone too.
    """
    supervisor = processes.current().id
    if guard := os.fork():
        return guard
    try:
        os.setsid()
        supervisor.sleep_until_gone()
        children.kill_group(supervisor.pid)
        while kill_leftovers(supervisor):
            time.sleep(0.05)
    finally:
        os._exit(0)


class Stopper:
    """Ends the trial's processes, on request or once its command has ended.

    They start in this process's group, so that a scheduler which kills the group gets them too.
    Those that lose their parents become its children, so none can slip away.
    """

    def __init__(self, time_limit: float | None, is_array_task: bool) -> None:
        self.asked = self.out_of_time = False
        self.end_time = 0.0
        """When the command ended, by the monotonic clock."""
        self._usual_delay = _LATE_SIGNAL_TIME_IN_ANY_JOB if is_array_task else 0
        self._grace = Deadline(0)
        if os.getpgrp() != os.getpid():
            os.setpgid(0, 0)
        signal.pthread_sigmask(signal.SIG_BLOCK, _AWAITED)
        parenting.adopt_orphans()
        Family.of_trial(processes.current().id).join()
        self._guard = _start_guard()
        signal.setitimer(signal.ITIMER_REAL, min(time_limit or 0, _LONGEST_TIMER))

    def wait(self, child: int) -> int:
        """Waits for the child, and returns its exit status."""
        while received := self._next_signal():
            self._handle(received)
            if (status := parenting.reap().get(child)) is not None:
                self.end_time = time.monotonic()
                signal.setitimer(signal.ITIMER_REAL, 0)
                late = Deadline(
                    parenting.LATE_SIGNAL_TIME if status in _STOPPED else self._usual_delay
                )
                while not self.asked and late.left:
                    self._handle(signal.sigtimedwait(_AWAITED, late.left))
                return status
        os.kill(child, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def _handle(self, received: signal.struct_siginfo | None) -> None:
        """Begins the stop, if the signal is the first request. A script's own `kill 0` is none."""
        is_request = (
            received
            and received.si_signo != signal.SIGCHLD
            and not _is_in_our_group(received.si_pid)
        )
        if self.asked or not received or not is_request:
            return
        self.asked, self._grace = True, Deadline(GRACE)
        self.out_of_time = received.si_signo == signal.SIGALRM
        os.killpg(0, signal.SIGTERM)

    def finish(self, log: int) -> None:
        """Ends all that the command has left, after a grace: a program may still be saving."""
        if not self.asked and (
            left := parenting.outlasting(self._leftovers, Deadline(parenting.TIME_TO_FOLLOW))
        ):
            names = ", ".join(processes.describe(process.pid) for process in left)
            parenting.say(f"ending what the trial has left running: {names}", log)
            self._grace = Deadline(GRACE)
        for process in self._leftovers():
            if not (self.asked and _is_in_our_group(process.pid)):  # Those have had the signal.
                process.kill(signal.SIGTERM)
        left = parenting.outlasting(self._leftovers, self._grace)
        while left:
            processes.kill_all(left, Deadline(1))
            left = self._leftovers()
        for guard in processes.current().children():
            guard.id.kill()
        parenting.reap(block=True)

    def _leftovers(self) -> list[ProcessId]:
        """Returns the trial's processes. While it has any, one of them is a child of ours."""
        parenting.reap()
        own = (child.id for child in processes.current().children())
        return processes.with_descendants({each for each in own if each.pid != self._guard})

    def _next_signal(self) -> signal.struct_siginfo | None:
        if self.asked:
            return signal.sigtimedwait(_AWAITED, self._grace.left)
        return signal.sigwaitinfo(_AWAITED)
