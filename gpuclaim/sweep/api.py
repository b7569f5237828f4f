"""The public face of sweeps."""

import contextlib
import inspect
import logging
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

from gpuclaim.base.checks import checked
from gpuclaim.base.errors import DriverError, RequestError, SchedulerError
from gpuclaim.jobs import rendering, submitting
from gpuclaim.sweep import arrays, dispatcher, mistakes, reading, resuming, settings, sweep_file
from gpuclaim.sweep.dispatcher import Dispatcher
from gpuclaim.sweep.folder import FAILED, FINISHED, INTERRUPTED, PENDING, SweepFolder
from gpuclaim.sweep.grid import MAX_TRIALS, Trial
from gpuclaim.sweep.planning import SweepPlan
from gpuclaim.sweep.settings import BatchRun, LocalRun
from gpuclaim.sweep.slots import GpuSlots, Slots
from gpuclaim.sweep.trials import Trials
from gpuclaim.user_claims.claimant import Claimant

__all__ = ["Outcome", "Trial", "load", "plan", "resume", "run"]


class Outcome:
    """How a sweep's folder stands."""

    def __init__(
        self, folder: SweepFolder, trials: Trials, jobs: Sequence[str], waited: bool = False
    ) -> None:
        self._folder, self._waited = folder, waited
        self.jobs = tuple(jobs)
        """The array jobs that had, or still have, its trials."""
        self.exact_statuses = reading.statuses(folder, trials)
        """As `results` has them, with running and interrupted trials told from pending ones."""
        self.statuses = {n: s if s in FINISHED else PENDING for n, s in self.exact_statuses.items()}
        """For each trial's name, in order: succeeded, failed or pending."""

    @property
    def counts(self) -> dict[str, int]:
        """How many trials have each status."""
        return dict(Counter(self.statuses.values()))

    @property
    def ok(self) -> bool:
        """Whether no trial has failed, not even for want of room."""
        stopped = (name for name, status in self.exact_statuses.items() if status == INTERRUPTED)
        lacked_room = any("cause" in self._folder.record(name) for name in stopped)
        return FAILED not in self.statuses.values() and not lacked_room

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
    wanted = settings.wanted_trials(command, parameters, repeats, samples, seed)
    mistakes.refuse(wanted.grid, [command, *parameters.values()], None, "", ".")
    return iter(Trials([wanted]))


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
    workdir: "str | os.PathLike[str] | None" = None,
    **options: Any,
) -> Outcome:
    """Runs the trials that `out` has no result for. docs/sweeps.md explains the arguments.

    `options` are `time` and the filters of `gpuclaim.claim`, or with a scheduler the resources of
    `gpuclaim.submit`. With a scheduler, it returns after submitting unless told to `wait`.
    """
    options.update(gpus_per_trial=gpus_per_trial, per_gpu=per_gpu, max_parallel=max_parallel)
    options.update(leave_free=leave_free, scheduler=scheduler, wait=wait)
    planned = SweepPlan(command, parameters, out, repeats, samples, seed)
    way = planned.check(extend, retry_failed, workdir, **options)
    return _run_here(planned, way) if isinstance(way, LocalRun) else _run_as_arrays(planned, way)


def resume(out: "str | os.PathLike[str]", **changes: Any) -> Outcome:
    """Goes on with the sweep in `out`, as it last ran. `changes` are arguments of `run`."""
    return run(**resuming.arguments(checked("out", SweepFolder, out), changes), out=out)


def _run_here(planned: SweepPlan, way: LocalRun) -> Outcome:
    with contextlib.ExitStack() as stack:
        slots, needs_gpus = Slots(), way.request.need.gpu_count > 0
        # Before the folder is written, so that a request that cannot be met leaves none.
        if needs_gpus and planned.has_work:
            slots = GpuSlots(stack.enter_context(Claimant(way.request, "sweep")), way.per_gpu)
        trials, numbers, _ = planned.begin()
        limit = way.max_parallel or (MAX_TRIALS if needs_gpus else len(os.sched_getaffinity(0)))
        report = stack.enter_context(dispatcher.progress_display())
        trial_runner = Dispatcher(
            planned.folder, trials, planned.workdir, slots, limit, way.time_limit
        )
        trial_runner.run(numbers, report)
    return Outcome(planned.folder, trials, ())


def _run_as_arrays(planned: SweepPlan, way: BatchRun) -> Outcome:
    trials, numbers, again = planned.begin()
    with arrays.working_in(planned.workdir):
        jobs = arrays.submit(planned.folder, way.client, numbers, again, way.resources)
    if way.wait:
        unfinished = {trials.trial(number).name for number in numbers}
        with dispatcher.progress_display() as report:
            arrays.wait(planned.folder, way.client, jobs, len(trials), unfinished, report)
    return Outcome(planned.folder, trials, jobs, way.wait)


def load(path: "str | os.PathLike[str]") -> dict[str, Any]:
    """Returns the arguments for `run` that a TOML file gives."""
    named = inspect.signature(run).parameters.keys() - {"options"}
    return sweep_file.load(os.fspath(path), [*named, *settings.OPTIONS])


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
    planned = SweepPlan(command, parameters, out, **choice)
    try:
        way = planned.check(**options)
        if out is not None:
            _check_writable(planned.folder.path)
        try:
            _check_gpus(way, planned)
        except (DriverError, SchedulerError) as error:  # It may be meant for another machine.
            logging.getLogger("gpuclaim").warning("gpuclaim: the GPUs were not checked: %s", error)
    finally:
        show(planned.to_show())


def _check_writable(path: str) -> None:
    while not os.path.lexists(path):
        path = os.path.dirname(path)
    if not (os.path.isdir(path) and os.access(path, os.W_OK)):
        raise RequestError(f"out: cannot write in {path}")


def _check_gpus(way: LocalRun | BatchRun, planned: SweepPlan) -> None:
    if isinstance(way, BatchRun):
        with arrays.working_in(planned.workdir):
            job = arrays.job_for(planned.folder, "0", 1, way.resources)
            renderer = rendering.Renderer(job, way.client)
            renderer.script()
            way.client.array_limit()
            submitting.refuse_if_impossible(renderer, way.client)
    elif way.request.need.gpu_count:
        with Claimant(way.request):
            pass
