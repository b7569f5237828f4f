"""Checks a sweep's arguments before anything is run."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

from gpuclaim import schedulers
from gpuclaim.base import files
from gpuclaim.base.checks import checked, optional, refuse_unknown, switch, whole_number, words
from gpuclaim.base.errors import RequestError
from gpuclaim.base.units import parse_time_limit
from gpuclaim.jobs import spec
from gpuclaim.jobs.spec import JobOptions
from gpuclaim.schedulers.client import BatchClient
from gpuclaim.schedulers.job_spec import KIND_OF_GPU
from gpuclaim.sweep import parameters
from gpuclaim.sweep.grid import MAX_TRIALS, Grid
from gpuclaim.sweep.shells import find_program
from gpuclaim.sweep.trials import Stage
from gpuclaim.user_claims import request as requests
from gpuclaim.user_claims.request import MAX_GPUS, Request

_LOCAL = {*KIND_OF_GPU, "include", "exclude", "policy", "time"}
_SET_BY_THE_SWEEP = {"gpus", "workload", "array_module", "name", "array", "max_parallel", "log"}
_FOR_ONE_JOB = {"nodes", "launcher", "summary", "after", "requeue", "grace"}
_BATCH = JobOptions.__annotations__.keys() - _SET_BY_THE_SWEEP - _FOR_ONE_JOB
OPTIONS = _LOCAL | _BATCH
"""What `run` takes besides its named arguments."""
_NAMED = ("gpus_per_trial", "per_gpu", "max_parallel", "leave_free", "repeats", "retry_failed")


class LocalRun(NamedTuple):
    """How to run trials on this machine."""

    request: Request
    per_gpu: int
    max_parallel: int | None
    time_limit: float | None


class BatchRun(NamedTuple):
    """How to send trials to a scheduler."""

    client: BatchClient
    resources: JobOptions
    wait: bool


def wanted_trials(
    command: Sequence[str],
    given: Mapping[str, Any],
    repeats: int = 1,
    samples: int | None = None,
    seed: int | None = None,
    has_escapes: bool = True,
) -> Stage:
    samples = optional("samples", whole_number(1, MAX_TRIALS), samples)
    seed = optional("seed", whole_number(0, 2**64), seed)
    if seed is not None and not samples:
        raise RequestError("seed: it is for drawing samples; a seed for the command is a parameter")
    if not (program := checked("command", words, command)):
        raise RequestError("command: give a program to run")
    repeats = checked("repeats", whole_number(1, MAX_TRIALS), repeats)
    grid = Grid(program, parameters.parse(given, repeats, bool(samples)), repeats, has_escapes)
    return Stage.drawn(grid, samples, seed or 0) if samples else Stage(grid)


def parse_run_options(
    gpus_per_trial: int = 1,
    per_gpu: int = 1,
    max_parallel: int | None = None,
    leave_free: int = 0,
    scheduler: str = "local",
    wait: bool = False,
    **options: Any,
) -> LocalRun | BatchRun:
    gpus = checked("gpus_per_trial", whole_number(0, MAX_GPUS), gpus_per_trial)
    per_gpu = checked("per_gpu", whole_number(1, 1024), per_gpu)
    leave_free = checked("leave_free", whole_number(0, MAX_GPUS), leave_free)
    max_parallel = optional("max_parallel", whole_number(1, MAX_TRIALS), max_parallel)
    wait = checked("wait", switch, wait)
    client = schedulers.client_for(str(scheduler))
    refuse_unknown(options, [*OPTIONS, *_NAMED])
    if isinstance(client, BatchClient):
        local_only = {"per_gpu": per_gpu > 1, "leave_free": leave_free}
        _refuse({*options.keys() - _BATCH, *filter(local_only.get, local_only)}, client.name)
        resources = cast(JobOptions, {**options, "gpus": gpus, "max_parallel": max_parallel})
        if templates := spec.parse(["true"], {**resources, "array": 1}).templates:
            resources["templates"] = files.absolute(templates)  # Jobs are sent from the workdir.
        return BatchRun(client, resources, wait)
    _refuse(options.keys() - _LOCAL, client.name)
    time_limit = optional("time", parse_time_limit, options.pop("time", None))
    request = requests.parse(gpus, leave_free=leave_free, **options)
    return LocalRun(request, per_gpu, max_parallel, time_limit)


def _refuse(options: set[str], scheduler: str) -> None:
    if options:
        raise RequestError(
            f"{', '.join(sorted(options))}: not available with scheduler {scheduler}"
        )


def check_program(program: str, workdir: str, way: LocalRun | BatchRun, is_new: bool) -> None:
    """A sweep that is already on its nodes has shown that they have its program."""
    if not program:
        raise RequestError("command: give a program to run")
    if find_program(program, workdir):
        return
    if isinstance(way, LocalRun):
        raise RequestError(f"command: there is no program {program!r}")
    if is_new and not way.resources.get("setup"):
        raise RequestError(
            f"command: there is no program {program!r} here",
            f"if only the nodes have it, write `env {program}`",
        )
