"""The public face of sweeps."""

import contextlib
import inspect
import logging
import os
import shlex
import shutil
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

from gpuclaim import schedulers
from gpuclaim.base import toml
from gpuclaim.base.checks import checked, optional, refuse_unknown, switch, whole_number
from gpuclaim.base.errors import ConfigError, RequestError
from gpuclaim.base.text import suggestion
from gpuclaim.jobs.spec import JobOptions
from gpuclaim.schedulers.client import BatchClient, Client
from gpuclaim.sweep import arrays, grid, progress
from gpuclaim.sweep.dispatcher import Dispatcher
from gpuclaim.sweep.folder import FAILED, INTERRUPTED, PENDING, RUNNING, SweepFolder
from gpuclaim.sweep.grid import MAX_TRIALS, Grid, Trial
from gpuclaim.sweep.seats import GpuSeats, Seats
from gpuclaim.user_claims import request as requests
from gpuclaim.user_claims.claimant import Claimant

__all__ = ["Outcome", "Trial", "load", "plan", "run"]

_FILTERS = {"min_memory", "model", "slice", "include", "exclude", "policy"}
_SET_BY_THE_SWEEP = {"gpus", "workload", "array_module", "name", "array", "max_parallel", "log"}
_RESOURCES = JobOptions.__annotations__.keys() - _SET_BY_THE_SWEEP - {"nodes", "launcher"}


class Outcome:
    """How a sweep's folder stands."""

    def __init__(self, folder: SweepFolder, trials: Grid, jobs: Sequence[str]) -> None:
        self._folder = folder
        self.jobs = tuple(jobs)
        """The array jobs that had, or still have, its trials."""
        finished = folder.finished()
        self.statuses = {name: finished.get(name, PENDING) for name in trials.names()}
        """For each trial's name, in order: succeeded, failed or pending."""

    @property
    def counts(self) -> dict[str, int]:
        """How many trials have each status."""
        return dict(Counter(self.statuses.values()))

    @property
    def ok(self) -> bool:
        """Whether no trial has failed."""
        return FAILED not in self.statuses.values()

    def record(self, name: str) -> dict[str, Any]:
        """Returns the trial's trial.json, with the path of its `log`."""
        stored = {"name": name, "status": self.statuses[name], **self._folder.record(name)}
        if stored["status"] == RUNNING and not self._folder.is_running(name):
            stored.update(self._folder.record(name))  # It may have ended just now.
            if stored["status"] == RUNNING:
                stored["status"] = INTERRUPTED
        return {**stored, "log": self._folder.log_path(name)}


def plan(
    command: Sequence[str], parameters: Mapping[str, Any], repeats: int = 1
) -> Iterator[Trial]:
    """Returns the trials, last parameter fastest. It runs nothing."""
    return iter(grid.parse(command, parameters, repeats))


def run(
    command: Sequence[str],
    parameters: Mapping[str, Any],
    *,
    out: "str | os.PathLike[str]",
    repeats: int = 1,
    gpus_per_trial: int = 1,
    per_gpu: int = 1,
    max_parallel: int | None = None,
    leave_free: int = 0,
    retry_failed: bool = False,
    scheduler: str = "local",
    wait: bool = False,
    **options: Any,
) -> Outcome:
    """Runs the trials that `out` has no result for. docs/sweeps.md explains the arguments.

    `options` are the filters of `gpuclaim.claim`, or with a scheduler the resources of
    `gpuclaim.submit`. With a scheduler, it returns after submitting unless told to `wait`.
    """
    trials = grid.parse(command, parameters, repeats)
    gpus = checked("gpus_per_trial", whole_number(0, requests.MAX_GPUS), gpus_per_trial)
    per_gpu = checked("per_gpu", whole_number(1, 1024), per_gpu)
    leave_free = checked("leave_free", whole_number(0, requests.MAX_GPUS), leave_free)
    max_parallel = optional("max_parallel", whole_number(1, MAX_TRIALS), max_parallel)
    checked("retry_failed", switch, retry_failed)
    checked("wait", switch, wait)
    client = schedulers.client_for(str(scheduler))
    _check_options(options, {"per_gpu": per_gpu > 1, "leave_free": leave_free}, client)
    folder = checked("out", SweepFolder, out)
    program = trials.trial(0).command[0]
    if isinstance(client, BatchClient):
        if not (shutil.which(program) or options.get("setup")):
            message = "gpuclaim: there is no program %r here; the nodes must have it"
            logging.getLogger("gpuclaim").warning(message, program)
        resources = cast(JobOptions, {**options, "gpus": gpus, "max_parallel": max_parallel})
        numbers, again = _unfinished(folder, trials, retry_failed)
        jobs = arrays.submit(folder, client, numbers, again, resources)
        if wait:
            with progress.display() as report:
                arrays.wait(folder, client, jobs, len(trials), report)
        return Outcome(folder, trials, jobs)

    request = requests.parse(gpus, leave_free=leave_free, **options)
    # Found out later, these would leave a folder that refuses the corrected command.
    if not shutil.which(program):
        raise RequestError(f"command: there is no program {program!r}")
    with contextlib.ExitStack() as stack:
        seats = Seats()
        if gpus and (retry_failed or len(folder.finished()) < len(trials)):
            seats = GpuSeats(stack.enter_context(Claimant(request, "sweep")), per_gpu)
        numbers, _ = _unfinished(folder, trials, retry_failed)
        limit = max_parallel or (MAX_TRIALS if gpus else len(os.sched_getaffinity(0)))
        report = stack.enter_context(progress.display())
        Dispatcher(folder, trials, seats, limit).run(numbers, report)
    return Outcome(folder, trials, ())


def _check_options(options: dict[str, Any], local_only: dict[str, Any], client: Client) -> None:
    """Raises RequestError for an option that is unknown, or that this scheduler cannot serve."""
    refuse_unknown(options, _keys())
    used = {*options, *(key for key, is_set in local_only.items() if is_set)}
    is_batch = isinstance(client, BatchClient)
    wrong = used & ({*_FILTERS - _RESOURCES, *local_only} if is_batch else _RESOURCES - _FILTERS)
    if names := ", ".join(sorted(wrong)):
        raise RequestError(f"{names}: not available with scheduler {client.name}")


def _unfinished(
    folder: SweepFolder, trials: Grid, retry_failed: bool
) -> tuple[list[int], set[int]]:
    """Prepares the folder. Returns the trials to run, and those of them that have failed before."""
    folder.prepare(trials)
    finished, numbers, again = folder.finished(), [], set()
    for number, name in enumerate(trials.names()):
        if retry_failed and finished.get(name) == FAILED:
            folder.reopen(name)
            again.add(number)
        if name not in finished or number in again:
            numbers.append(number)
    return numbers, again


def _keys() -> list[str]:
    """Returns the names of all of `run`'s arguments and options."""
    return [*inspect.signature(run).parameters.keys() - {"options"}, *_FILTERS, *_RESOURCES]


def load(path: "str | os.PathLike[str]") -> dict[str, Any]:
    """Returns the arguments for `run` that a TOML file gives."""
    settings = toml.load(os.fspath(path))
    for key in settings:
        if key not in _keys():
            raise ConfigError(f"{path}: unknown key {key!r}{suggestion(key, _keys())}")
    if not isinstance(settings.get("parameters", {}), dict):
        raise ConfigError(f"{path}: parameters: it must be a table, such as [parameters]")
    if isinstance(settings.get("command"), str):
        try:
            settings["command"] = shlex.split(settings["command"])
        except ValueError as error:
            raise ConfigError(f"{path}: command: {error}") from None
    return {"parameters": {}, **settings}
