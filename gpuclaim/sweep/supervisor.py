"""Runs one trial and records how it went. It outlives a sweep that is killed.

supervisor FOLDER           for a sweep on this machine: the trial and its time limit are JSON on
                            standard input, and its lock and claim are inherited
supervisor FOLDER BATCH     for a task of an array job, whose number is in GPUCLAIM_TASK
"""

import contextlib
import json
import os
import signal
import sys
import time
from typing import Any

from gpuclaim.base import children, files, parenting, processes
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import StateError
from gpuclaim.base.families import Family
from gpuclaim.base.processes import ProcessId
from gpuclaim.base.units import format_duration
from gpuclaim.claims.usage import Usage
from gpuclaim.sweep.folder import FAILED, FINISHED, INTERRUPTED, RUNNING, SUCCEEDED, SweepFolder
from gpuclaim.sweep.grid import Trial

UNRECORDED = 3
"""The supervisor's status if it cannot write the trial's record."""
GRACE = 10
_FIRST_SAMPLE = 0.2
_CANNOT_RUN = 127
_AWAITED = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGCHLD, signal.SIGALRM)
_LONGEST_TIMER = 10**9
# Slurm signals a job's processes one by one, so a trial can die before its supervisor is told.
_STOPPED = (-signal.SIGTERM, -signal.SIGKILL, 128 + signal.SIGTERM, 128 + signal.SIGKILL)
_LATE_SIGNAL_TIME = 3
# A `tee` or a logger's helper ends by itself just after the program, and may still be writing.
_TIME_TO_FOLLOW = 1


def _measure_memory(uuids: list[str], totals: dict[str, Usage]) -> None:
    """Samples what the trial's own processes use, over all its GPUs together."""
    time.sleep(_FIRST_SAMPLE)  # A very short trial is spared these imports.
    from gpuclaim.holders.sampling import keep_sampling
    from gpuclaim.node.nvml.monitor import load_of_descendants

    keep_sampling(uuids, lambda gpus: {"all": lambda: load_of_descendants(gpus.values())}, totals)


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

    def __init__(self, time_limit: float | None) -> None:
        self.asked = self.out_of_time = False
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
        while news := self._next_signal():
            self._heed(news)
            if (status := parenting.reap().get(child)) is not None:
                late = Deadline(_LATE_SIGNAL_TIME)
                while status in _STOPPED and not self.asked and late.left:
                    self._heed(signal.sigtimedwait(_AWAITED, late.left))
                return status
        os.kill(child, signal.SIGKILL)
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])

    def _heed(self, news: signal.struct_siginfo | None) -> None:
        """Begins the stop, if the signal is the first request. A script's own `kill 0` is none."""
        is_request = news and news.si_signo != signal.SIGCHLD and not _is_in_our_group(news.si_pid)
        if self.asked or not news or not is_request:
            return
        self.asked, self._grace = True, Deadline(GRACE)
        self.out_of_time = news.si_signo == signal.SIGALRM
        os.killpg(0, signal.SIGTERM)

    def finish(self, log_path: str) -> None:
        """Ends all that the command has left, after a grace: a program may still be saving."""
        if not self.asked and (left := self._outlasting(Deadline(_TIME_TO_FOLLOW))):
            names = ", ".join(processes.describe(process.pid) for process in left)
            with contextlib.suppress(OSError), open(log_path, "a") as log:
                print(f"gpuclaim: ending what the trial has left running: {names}", file=log)
            self._grace = Deadline(GRACE)
        for process in self._leftovers():
            if not (self.asked and _is_in_our_group(process.pid)):  # Those have had the signal.
                process.kill(signal.SIGTERM)
        left = self._outlasting(self._grace)
        while left:
            processes.kill_all(left, Deadline(1))
            left = self._leftovers()
        for guard in processes.current().children():
            guard.id.kill()
        parenting.reap(block=True)

    def _outlasting(self, deadline: Deadline) -> list[ProcessId]:
        """Waits for the trial's processes to end, and returns those that have not."""
        while (left := self._leftovers()) and deadline.pause(0.05):
            pass
        return left

    def _leftovers(self) -> list[ProcessId]:
        """Returns the trial's processes. While it has any, one of them is a child of ours."""
        parenting.reap()
        own = (child.id for child in processes.current().children())
        return processes.with_descendants({each for each in own if each.pid != self._guard})

    def _next_signal(self) -> signal.struct_siginfo | None:
        if self.asked:
            return signal.sigtimedwait(_AWAITED, self._grace.left)
        return signal.sigwaitinfo(_AWAITED)


def _execute(command: list[str], log_path: str, stopper: Stopper) -> int:
    """Runs the trial's command with its output in the log, and returns its exit status."""
    with open(log_path, "a") as log:
        streams = [(os.POSIX_SPAWN_DUP2, log.fileno(), number) for number in (1, 2)]
        try:
            child = os.posix_spawnp(
                command[0],
                command,
                os.environ,
                file_actions=[(os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0), *streams],
                setsigmask=(),
                setsigdef=children.RESETTABLE_SIGNALS,
            )
        except (OSError, ValueError) as error:
            print(f"gpuclaim: cannot run {command[0]!r}: {error}", file=log)
            return _CANNOT_RUN
    return stopper.wait(child)


def supervise(folder: SweepFolder, trial: Trial, time_limit: float | None = None) -> int:
    """Runs the trial, and records its start and its end. Returns this process's exit status."""
    stopper = Stopper(time_limit)
    try:
        with folder.explained(), files.opened(f"{folder.trial_path(trial.name)}/lock") as lock:
            record = _run(folder, trial, stopper, time_limit)
            # The trial may have made its folder again, but not with our lock in it.
            if not files.is_still_at(lock, f"{folder.trial_path(trial.name)}/lock"):
                return 1
        folder.update(trial.name, record)
    except StateError as error:
        with contextlib.suppress(OSError):
            print(f"gpuclaim: {error}", file=sys.stderr, flush=True)
        return UNRECORDED
    finally:
        stopper.finish(folder.log_path(trial.name))
    # Not the trial's own status: to Grid Engine, 99 means "run me again" and 100 "keep me".
    return 1 if record["exit_status"] or stopper.asked else 0


def _run(
    folder: SweepFolder, trial: Trial, stopper: Stopper, time_limit: float | None
) -> dict[str, Any]:
    """Records the trial's start and runs it. Returns the record of its end."""
    uuids = list(filter(None, os.environ.get("GPUCLAIM_UUIDS", "").split(",")))
    record = {**trial._asdict(), "host": os.uname().nodename, "gpus": uuids, "started": time.time()}
    folder.update(trial.name, {**record, "status": RUNNING})
    os.environ["GPUCLAIM_TRIAL"] = folder.trial_path(trial.name)
    totals, began = {"all": Usage()}, time.monotonic()
    if uuids:
        children.start_thread(lambda: _measure_memory(uuids, totals))
    status = _execute(trial.command, folder.log_path(trial.name), stopper)
    outcome = FAILED if status else SUCCEEDED
    record.update(
        status=INTERRUPTED if stopper.asked else outcome,
        exit_status=status,
        duration_seconds=round(time.monotonic() - began, 3),
        peak_gpu_memory_mib=totals["all"].peak_memory_mib,
    )
    if time_limit and stopper.out_of_time:
        cause = f"it reached its time limit of {format_duration(time_limit)}"
        record.update(status=FAILED, cause=cause)
    return record


def _array_task(folder: SweepFolder, batch: str) -> int:
    """Runs the trial of this array task, unless it has finished or is running elsewhere."""
    number = folder.read(f"batches/{batch}.json")["trials"][int(os.environ["GPUCLAIM_TASK"]) - 1]
    trial = folder.trials().trial(number)
    lock = folder.lock(trial.name)
    if lock is None or folder.record(trial.name).get("status") in FINISHED:
        return 0
    os.set_inheritable(lock, True)
    return supervise(folder, trial)


def main(path: str, batch: str = "") -> int:
    folder = SweepFolder(path)
    if batch:
        return _array_task(folder, batch)
    name, parameters, command, time_limit = json.load(sys.stdin)
    return supervise(folder, Trial(name, parameters, command), time_limit)


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))
