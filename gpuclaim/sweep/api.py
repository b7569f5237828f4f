"""The public face of sweeps."""

import contextlib
import inspect
import logging
import os
import shlex
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from gpuclaim.base import toml
from gpuclaim.base.checks import checked, switch
from gpuclaim.base.errors import ConfigError, DriverError, RequestError, SchedulerError
from gpuclaim.base.text import suggestion
from gpuclaim.jobs import rendering, submitting
from gpuclaim.sweep import arrays, dispatcher, reading, settings
from gpuclaim.sweep.dispatcher import Dispatcher
from gpuclaim.sweep.folder import FAILED, PENDING, SweepFolder
from gpuclaim.sweep.grid import MAX_TRIALS, Trial
from gpuclaim.sweep.settings import AsArrays, Here
from gpuclaim.sweep.slots import GpuSlots, Slots
from gpuclaim.sweep.trials import Stage, Trials
from gpuclaim.user_claims.claimant import Claimant

__all__ = ["Outcome", "Trial", "load", "plan", "run"]


class Outcome:
    """How a sweep's folder stands."""

    def __init__(
        self, folder: SweepFolder, trials: Trials, jobs: Sequence[str], waited: bool = False
    ) -> None:
        self._folder, self._waited = folder, waited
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
        """Returns the trial's trial.json, with the path of its `log` and any failure's `cause`."""
        stored = {"name": name, "status": self.statuses[name], **self._folder.standing(name)}
        stored["log"] = self._folder.log_path(name)
        return reading.with_cause(stored, self._job_logs.get(name), self._waited)

    @cached_property
    def _job_logs(self) -> dict[str, str]:
        logs = self._folder.job_logs()
        return {name: logs[number] for number, name in enumerate(self.statuses) if number in logs}


def plan(
    command: Sequence[str],
    parameters: Mapping[str, Any],
    repeats: int = 1,
    *,
    samples: int | None = None,
    seed: int | None = None,
) -> Iterator[Trial]:
    """Returns the trials, last parameter fastest or else as they are drawn. It runs nothing."""
    return iter(Trials([settings.wanted_trials(command, parameters, repeats, samples, seed)]))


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
    extend: bool = False,
    samples: int | None = None,
    seed: int | None = None,
    **options: Any,
) -> Outcome:
    """Runs the trials that `out` has no result for. docs/sweeps.md explains the arguments.

    `options` are `time` and the filters of `gpuclaim.claim`, or with a scheduler the resources of
    `gpuclaim.submit`. With a scheduler, it returns after submitting unless told to `wait`.
    """
    wanted = settings.wanted_trials(command, parameters, repeats, samples, seed)
    for name, value in {"retry_failed": retry_failed, "wait": wait, "extend": extend}.items():
        checked(name, switch, value)
    way = settings.way_to_run(
        wanted, gpus_per_trial, per_gpu, max_parallel, leave_free, scheduler, **options
    )
    folder = checked("out", SweepFolder, out)
    if extend:
        settings.warn_of_extension(folder, wanted.grid)
    if isinstance(way, AsArrays):
        trials = folder.prepare(wanted, extend)
        numbers, again = _unfinished(folder, trials, retry_failed)
        jobs = arrays.submit(folder, way.client, numbers, again, way.resources)
        if wait:
            with dispatcher.progress_display() as report:
                arrays.wait(folder, way.client, jobs, len(trials), report)
        return Outcome(folder, trials, jobs, wait)

    with contextlib.ExitStack() as stack:
        slots, (trials, _) = Slots(), folder.with_stage(wanted, extend)
        # Before the folder is written, so that a request that cannot be met leaves none.
        if gpus_per_trial and (retry_failed or len(folder.finished()) < len(trials)):
            slots = GpuSlots(stack.enter_context(Claimant(way.request, "sweep")), way.per_gpu)
        trials = folder.prepare(wanted, extend)
        numbers, _ = _unfinished(folder, trials, retry_failed)
        limit = way.max_parallel or (MAX_TRIALS if gpus_per_trial else len(os.sched_getaffinity(0)))
        report = stack.enter_context(dispatcher.progress_display())
        Dispatcher(folder, trials, slots, limit, way.time_limit).run(numbers, report)
    return Outcome(folder, trials, ())


def _unfinished(
    folder: SweepFolder, trials: Trials, retry_failed: bool
) -> tuple[list[int], set[int]]:
    """Returns the trials to run, and those of them that have failed before."""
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
    return [*inspect.signature(run).parameters.keys() - {"options"}, *settings.OPTIONS]


def load(path: "str | os.PathLike[str]") -> dict[str, Any]:
    """Returns the arguments for `run` that a TOML file gives."""
    given = toml.load(os.fspath(path))
    for key in given:
        if key not in _keys():
            raise ConfigError(f"{path}: unknown key {key!r}{suggestion(key, _keys())}")
    if not isinstance(given.get("parameters", {}), dict):
        raise ConfigError(f"{path}: parameters: it must be a table, such as [parameters]")
    if isinstance(given.get("command"), str):
        try:
            given["command"] = shlex.split(given["command"])
        except ValueError as error:
            raise ConfigError(f"{path}: command: {error}") from None
    settings.warn_of_file(os.fspath(path), given.get("parameters", {}), _keys())
    return {"parameters": {}, **given}


def rehearse(
    show: Callable[[Iterator[Trial]], None],
    command: Sequence[str],
    parameters: Mapping[str, Any],
    out: str | None = None,
    **options: Any,
) -> None:
    """Takes `run`'s arguments, and shows the trials or, with `extend`, those that it would add.

    The trials are shown even if a check fails, for programs that want only the list.
    """
    choice = {key: options.pop(key) for key in ("repeats", "samples", "seed") if key in options}
    wanted = settings.wanted_trials(command, parameters, **choice)
    trials = iter(Trials([wanted]))
    try:
        switches = ("extend", "wait", "retry_failed")
        extend, *_ = [checked(key, switch, options.pop(key, False)) for key in switches]
        way = settings.way_to_run(wanted, **options)
        folder = checked("out", SweepFolder, "." if out is None else out)
        if out is not None:
            trials = _trials_in(folder, wanted, extend)
        try:
            _check_gpus(way, folder)
        except (DriverError, SchedulerError) as error:  # It may be meant for another machine.
            logging.getLogger("gpuclaim").warning("gpuclaim: the GPUs were not checked: %s", error)
    finally:
        show(trials)


def _trials_in(folder: SweepFolder, wanted: Stage, extend: bool) -> Iterator[Trial]:
    if extend:
        settings.warn_of_extension(folder, wanted.grid)
    trials, new = folder.with_stage(wanted, extend)
    _check_writable(folder.path)
    return map(trials.trial, range(len(trials) - new if extend else 0, len(trials)))


def _check_writable(path: str) -> None:
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    if not (os.path.isdir(path) and os.access(path, os.W_OK)):
        raise RequestError(f"out: cannot write in {path}")


def _check_gpus(way: Here | AsArrays, folder: SweepFolder) -> None:
    if isinstance(way, AsArrays):
        job = arrays.job_for(folder, "0", 1, way.resources)
        renderer = rendering.Renderer(job, way.client)
        renderer.script()
        way.client.array_limit()
        submitting.refuse_if_impossible(renderer, way.client)
    elif way.request.need.gpu_count:
        with Claimant(way.request):
            pass
