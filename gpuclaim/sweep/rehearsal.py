"""--dry-run: checks all that a run would, and writes nothing."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gpuclaim.base.checks import checked, switch
from gpuclaim.base.errors import DriverError, RequestError, SchedulerError
from gpuclaim.jobs import feasibility, rendering
from gpuclaim.sweep import arrays, mistakes, settings
from gpuclaim.sweep.folder import SweepFolder
from gpuclaim.sweep.grid import Trial
from gpuclaim.sweep.settings import AsArrays, Here
from gpuclaim.sweep.trials import Stage, Trials
from gpuclaim.user_claims.claimant import Claimant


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
        mistakes.warn_of_extension(folder, wanted.grid)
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
        rendering.script(job, way.client)
        way.client.array_limit()
        feasibility.check(job, way.client)
    elif way.request.need.gpu_count:
        with Claimant(way.request):
            pass
