"""Runs one trial and records how it went. It outlives a sweep that is killed.

supervisor FOLDER           for a sweep on this machine: its orders are JSON on standard input, and
                            the trial's lock and claim are inherited
supervisor FOLDER BATCH     for a task of an array job, whose number is in GPUCLAIM_TASK
"""

import contextlib
import json
import os
import sys
import time
from typing import Any, NamedTuple

from gpuclaim.base import children, files
from gpuclaim.base.errors import GpuClaimError, StateError
from gpuclaim.base.parenting import CANNOT_RUN, say
from gpuclaim.claims.usage import Usage
from gpuclaim.sweep import endings, git
from gpuclaim.sweep.folder import FINISHED, INTERRUPTED, RUNNING, SUCCEEDED, SweepFolder
from gpuclaim.sweep.grid import Trial
from gpuclaim.sweep.stopping import Stopper

UNRECORDED = 3
"""The supervisor's status if it cannot write the trial's record."""
_FIRST_SAMPLE = 0.2


class TrialOptions(NamedTuple):
    """How a trial is to run."""

    time_limit: float | None = None
    may_share: bool = False
    """Other trials may be on its GPUs."""
    is_array_task: bool = False


def _measure_memory(uuids: list[str], totals: dict[str, Usage]) -> None:
    """Samples what the trial's own processes use, over all its GPUs together."""
    time.sleep(_FIRST_SAMPLE)  # A very short trial is spared these imports.
    from gpuclaim.monitor.sampling import keep_sampling
    from gpuclaim.node.nvml.monitor import load_of_descendants

    keep_sampling(uuids, lambda gpus: {"all": lambda: load_of_descendants(gpus.values())}, totals)


def _execute(command: list[str], log: int, stopper: Stopper) -> int:
    """Runs the trial's command with its output in the log, and returns its exit status."""
    streams = [(os.POSIX_SPAWN_DUP2, log, number) for number in (1, 2)]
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
        say(f"cannot run {command[0]!r}: {error}", log)
        return CANNOT_RUN
    return stopper.wait(child)


def supervise(folder: SweepFolder, trial: Trial, orders: TrialOptions) -> int:
    """Runs the trial, and records its start and its end. Returns this process's exit status."""
    record = {**trial._asdict(), "git": git.state(".")}
    stopper = Stopper(orders.time_limit, orders.is_array_task)
    lock_path = folder.lock_path(trial.name)
    with contextlib.ExitStack() as stack:
        try:
            with folder.explained():
                lock = stack.enter_context(files.opened(lock_path))
                log = stack.enter_context(folder.open_log(trial.name)).fileno()
                stack.callback(folder.hand_over_log, trial.name)
                stack.callback(stopper.finish, log)
                record = _run(folder, record, log, stopper, orders)
            if not files.is_still_at(lock, lock_path):  # Another sweep may have the folder now.
                return UNRECORDED
            folder.update(trial.name, record)
        except StateError as error:
            say(str(error))
            return UNRECORDED
    # Not the trial's own status: to Grid Engine, 99 means "run me again" and 100 "keep me".
    return 0 if record["status"] == SUCCEEDED else 1


def _run(
    folder: SweepFolder, record: dict[str, Any], log: int, stopper: Stopper, orders: TrialOptions
) -> dict[str, Any]:
    """Records the trial's start and runs it. Returns the record of its end."""
    name, uuids = record["name"], list(filter(None, os.getenv("GPUCLAIM_UUIDS", "").split(",")))
    record.update(host=os.uname().nodename, gpus=uuids, started=time.time())
    earlier = folder.record(name)
    attempt = endings.Attempt(
        name,
        os.fstat(log).st_size,
        orders.may_share,
        earlier.get("cause"),
        uuids,
        earlier.get("gpu_faults", 0) if earlier.get("status") == INTERRUPTED else 0,
    )
    folder.update(name, {**record, "status": RUNNING})
    os.environ["GPUCLAIM_TRIAL"] = folder.trial_path(name)
    # Python would otherwise lose its last output if it is stopped.
    os.environ["PYTHONUNBUFFERED"] = os.getenv("PYTHONUNBUFFERED") or "1"
    totals, began = {"all": Usage()}, time.monotonic()
    if uuids:
        children.start_thread(lambda: _measure_memory(uuids, totals))
    status = _execute(record["command"], log, stopper)
    record.update(
        exit_status=status,
        duration_seconds=round((stopper.end_time or time.monotonic()) - began, 3),
        peak_gpu_memory_mib=totals["all"].peak_memory_mib,
    )
    if orders.time_limit and stopper.out_of_time:
        return record | endings.out_of_time(orders.time_limit)
    if stopper.asked:
        return record | {"status": INTERRUPTED}
    return record | endings.of_exit(folder, attempt, status)


def _array_task(folder: SweepFolder, batch: str) -> int:
    """Runs the trial of this array task, unless it has finished or is running elsewhere."""
    from gpuclaim.sweep import definition

    if not (numbers := folder.read(f"batches/{batch}.json").get("trials")):
        raise StateError(f"{folder.path}/batches/{batch}.json is damaged", "resume the sweep")
    trial = definition.require(folder).trials.trial(numbers[int(os.environ["GPUCLAIM_TASK"]) - 1])
    lock = folder.lock(trial.name)
    if lock is None or folder.record(trial.name).get("status") in FINISHED:
        return 0
    os.set_inheritable(lock, True)
    say(f"the output of trial {trial.name} goes to {folder.trial_path(trial.name)}/output.log")
    return supervise(folder, trial, TrialOptions(is_array_task=True))


def main(path: str, batch: str = "") -> int:
    folder = SweepFolder(path)
    if not batch:
        trial, orders = json.load(sys.stdin)
        return supervise(folder, Trial(*trial), TrialOptions(*orders))
    try:
        return _array_task(folder, batch)
    except GpuClaimError as error:
        say(str(error))
        return 1


if __name__ == "__main__":
    os._exit(main(*sys.argv[1:]))
