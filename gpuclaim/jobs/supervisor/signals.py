"""Receives the signals that are meant for a job."""

import contextlib
import os
import signal
from typing import NamedTuple

from gpuclaim.base import children, parenting, processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.user_claims.run import HAS_ITS_GPUS

_ECHO_TIME = 0.5
_LONGEST_WAIT = 3600


class Signal(NamedTuple):
    """One that has come."""

    number: int
    reached_all: bool = False
    """The job's other processes have it too."""
    is_from_outside: bool = False


class Signals:
    """Blocks the signals, so that they can be waited for.

    A scheduler signals the script alone, or all the job's processes, and a trainer should get
    the signal once. So an idle child echoes each signal that has reached it too.
    """

    def __init__(self) -> None:
        self._awaited = {*parenting.FORWARDED_SIGNALS, HAS_ITS_GPUS, signal.SIGCHLD}
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        self.earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, self._awaited)
        self._echoes, writer = os.pipe()
        self.echoer = parenting.fork()
        while not self.echoer:
            os.write(writer, bytes([signal.sigwait(parenting.FORWARDED_SIGNALS)]))
        os.close(writer)

    def wait(self, seconds: float) -> Signal | None:
        received = signal.sigtimedwait(self._awaited, max(0, min(seconds, _LONGEST_WAIT)))
        if not received or received.si_signo == signal.SIGCHLD:
            return None
        if received.si_signo == HAS_ITS_GPUS:
            return Signal(HAS_ITS_GPUS)
        is_echoed = children.wait_readable(self._echoes, Deadline(_ECHO_TIME))
        reached_all = is_echoed and bool(os.read(self._echoes, 1))
        return Signal(received.si_signo, reached_all, _is_outsider(received.si_pid))

    def close(self) -> None:
        """Ends the child, which a scheduler would take for something that the job has left."""
        with contextlib.suppress(OSError):
            if not os.waitpid(self.echoer, os.WNOHANG)[0]:
                os.kill(self.echoer, signal.SIGKILL)
                os.waitpid(self.echoer, 0)


def _is_outsider(sender: int) -> bool:
    """A sender that has gone is taken for one of the job's, as a script's `kill 0` is."""
    if sender in (os.getppid(), os.getsid(0)):  # The scheduler, or a local array's first process.
        return True
    return bool(processes.Process.find(sender)) and not processes.is_descendant(sender)
