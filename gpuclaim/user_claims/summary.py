"""--summary: stays beside a command, and says at its end how it used its GPUs."""

import contextlib
import os
import signal
import sys
import time
from collections.abc import Mapping
from functools import partial

from gpuclaim import config
from gpuclaim.base import children, parenting
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import GpuClaimError
from gpuclaim.claims import usage
from gpuclaim.claims.usage import Usage
from gpuclaim.monitor.sampling import Readers, keep_sampling
from gpuclaim.node import visible
from gpuclaim.node.nvml.monitor import WatchedGpu, load_of_descendants
from gpuclaim.node.probe import Probe

_FROM_KEYBOARD = {signal.SIGINT, signal.SIGQUIT}


def fork(environment: Mapping[str, str], is_shared: bool) -> None:
    """Returns in a child, which is to become the command. The parent ends as that child does."""
    totals = dict.fromkeys(_uuids(environment), Usage())
    awaited = {*parenting.FORWARDED_SIGNALS, signal.SIGCHLD}
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    earlier_mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    if not (child := parenting.fork()):
        signal.pthread_sigmask(signal.SIG_SETMASK, earlier_mask)
        return
    began = time.monotonic()
    if totals:
        children.start_thread(
            lambda: keep_sampling(list(totals), partial(_readers, is_shared=is_shared), totals)
        )
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        received = signal.sigwaitinfo(awaited)
        # The terminal has sent its signals to the command too.
        has_it = received.si_pid == child or (
            received.si_signo in _FROM_KEYBOARD and received.si_code > 0
        )
        if received.si_signo in parenting.FORWARDED_SIGNALS and not has_it:
            os.kill(child, received.si_signo)
    here = f" on {os.uname().nodename}" if environment.get("GPUCLAIM_NODES", "1") != "1" else ""
    with contextlib.suppress(OSError):
        lines = usage.summary(f"the command{here}", totals.values(), time.monotonic() - began)
        print(_end_of_line() + lines, file=sys.stderr, flush=True)
    parenting.end_as(os.waitstatus_to_exitcode(ended[1]))


def _uuids(environment: Mapping[str, str]) -> list[str]:
    if "GPUCLAIM_UUIDS" in environment:
        return list(filter(None, environment["GPUCLAIM_UUIDS"].split(",")))
    # Slurm gives GPUs without gpuclaim's hooks too.
    with contextlib.suppress(GpuClaimError), Probe() as probe:
        deadline = Deadline(config.load().driver_wait)
        return [gpu.uuid for gpu in visible.gpus(environment, probe.snapshot(deadline), deadline)]
    return []


def _readers(gpus: dict[str, WatchedGpu], is_shared: bool) -> Readers:
    """On a shared GPU, only memory can be told from the others'."""
    own_memory = {uuid: partial(load_of_descendants, [gpu]) for uuid, gpu in gpus.items()}
    return own_memory if is_shared else {uuid: gpu.load for uuid, gpu in gpus.items()}


def _end_of_line() -> str:
    """Returns a newline if standard error is a log whose last line has none."""
    if os.path.isfile(path := "/proc/self/fd/2"):
        with contextlib.suppress(OSError), open(path, "rb") as log:
            log.seek(-1, os.SEEK_END)
            return "" if log.read(1) == b"\n" else "\n"
    return ""
