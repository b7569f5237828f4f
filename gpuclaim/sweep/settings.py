"""Checks a sweep's arguments before anything is run, and warns of what is seldom meant."""

import contextlib
import logging
import os
import re
import shutil
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from decimal import Decimal
from typing import Any, NamedTuple, cast

from gpuclaim import schedulers
from gpuclaim.base.checks import checked, optional, refuse_unknown, switch, whole_number
from gpuclaim.base.errors import RequestError
from gpuclaim.base.text import suggestion
from gpuclaim.base.units import parse_time_limit
from gpuclaim.jobs import spec
from gpuclaim.jobs.spec import JobOptions
from gpuclaim.schedulers.client import BatchClient
from gpuclaim.schedulers.job_spec import KIND_OF_GPU
from gpuclaim.sweep import grid
from gpuclaim.sweep.folder import SweepFolder
from gpuclaim.sweep.grid import MAX_TRIALS, Grid, Value, items_of, looks_like_option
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
_OPTIONS_WITH_LISTS = ("command", "setup", "directives", "include", "exclude")
_ONLY_ON_THE_COMMAND_LINE = ("dry_run", "pe", "directive")


class Here(NamedTuple):
    """How to run trials on this machine."""

    request: Request
    per_gpu: int
    max_parallel: int | None
    time_limit: float | None


class AsArrays(NamedTuple):
    """How to send trials to a scheduler."""

    client: BatchClient
    resources: JobOptions


def wanted_trials(
    command: Sequence[str],
    parameters: Mapping[str, Any],
    repeats: int = 1,
    samples: int | None = None,
    seed: int | None = None,
) -> Stage:
    samples = optional("samples", whole_number(1, MAX_TRIALS), samples)
    seed = optional("seed", whole_number(0, 2**64), seed)
    if seed is not None and not samples:
        raise RequestError("seed: it is for drawing samples; a seed for the command is a parameter")
    whole = grid.parse(command, parameters, repeats, is_sampled=bool(samples))
    warn_of_grid(whole)
    return Stage.drawn(whole, samples, seed or 0) if samples else Stage(whole)


def way_to_run(
    wanted: Stage,
    gpus_per_trial: int = 1,
    per_gpu: int = 1,
    max_parallel: int | None = None,
    leave_free: int = 0,
    scheduler: str = "local",
    **options: Any,
) -> Here | AsArrays:
    if not (program := next(iter(wanted.grid.trial(0).command), None)):
        raise RequestError("command: give a program to run")
    gpus = checked("gpus_per_trial", whole_number(0, MAX_GPUS), gpus_per_trial)
    per_gpu = checked("per_gpu", whole_number(1, 1024), per_gpu)
    leave_free = checked("leave_free", whole_number(0, MAX_GPUS), leave_free)
    max_parallel = optional("max_parallel", whole_number(1, MAX_TRIALS), max_parallel)
    client = schedulers.client_for(str(scheduler))
    refuse_unknown(options, [*OPTIONS, *_NAMED])
    if isinstance(client, BatchClient):
        local_only = {"per_gpu": per_gpu > 1, "leave_free": leave_free}
        _refuse({*options.keys() - _BATCH, *filter(local_only.get, local_only)}, client.name)
        resources = cast(JobOptions, {**options, "gpus": gpus, "max_parallel": max_parallel})
        spec.parse(["true"], {**resources, "array": 1})
        if not (shutil.which(program) or options.get("setup")):
            message = "gpuclaim: there is no program %r here; the nodes must have it"
            logging.getLogger("gpuclaim").warning(message, program)
        return AsArrays(client, resources)
    _refuse(options.keys() - _LOCAL, client.name)
    time_limit = optional("time", parse_time_limit, options.pop("time", None))
    checked("share", switch, options.get("share", False))
    request = requests.parse(gpus, leave_free=leave_free, **options)
    if not shutil.which(program):
        raise RequestError(f"command: there is no program {program!r}")
    return Here(request, per_gpu, max_parallel, time_limit)


def _refuse(options: set[str], scheduler: str) -> None:
    if options:
        raise RequestError(
            f"{', '.join(sorted(options))}: not available with scheduler {scheduler}"
        )


def warn_of_grid(grid: Grid) -> None:
    _warn_of_placeholders(grid)
    for name, values, _ in grid.parameters:
        ((value, times),) = Counter(map(_meaning, values)).most_common(1)
        if times > 1:
            _warn(f"{name}: the value {str(value)!r} is repeated, so its trials run {times} times")
        texts = (text for each in values for text in items_of(each))
        if torn := next(filter(_looks_torn, texts), None):
            _warn(f"{name}: {torn!r} has an odd bracket or an outer space; is a comma astray?")
        if grid.appended.get(name) is False and (odd := list(filter(_is_odd_to_append, values))):
            _warn(f"{name}: {odd[0]!r} is added after --{name}; to pass it alone, write {{{name}}}")


def warn_of_extension(folder: SweepFolder, added: Grid) -> None:
    if not os.path.exists(f"{folder.path}/sweep.json"):
        _warn(f"{folder.path} has no sweep to extend, so this is a new one")
        return
    stored = folder.trials()
    for name, values, _ in added.parameters:
        known = [value for each in stored.parameters_named(name) for value in each.values]
        spellings, meanings = set(map(str, known)), {_meaning(value): value for value in known}
        for value in (v for v in values if str(v) not in spellings and _meaning(v) in meanings):
            _warn(f"{name}: {value} counts as new, although there is {meanings[_meaning(value)]}")


def warn_of_file(path: str, parameters: Mapping[str, Any], options: Collection[str]) -> None:
    """Warns of options that TOML has made parameters, since they stand below [parameters]."""
    for name, value in parameters.items():
        key = name.replace("-", "_")
        is_like_option = not isinstance(value, list) or key in _OPTIONS_WITH_LISTS
        is_known = key in options or key in _ONLY_ON_THE_COMMAND_LINE
        if is_known and is_like_option and not isinstance(value, dict):
            _warn(
                f"{path}: {name} stands below [parameters], so it is passed to the command. "
                f"If you mean the option, move it up. If not, write {name} = {{ values = ... }}"
            )


def _warn_of_placeholders(grid: Grid) -> None:
    pattern = r"(?<![$%])(\{ *([A-Za-z_][\w.-]*) *(?:[:!][^{}]*)?\})"
    written = dict(found for word in grid.command for found in re.findall(pattern, word))
    for text, name in written.items():
        is_plain, is_known = text == f"{{{name}}}", name in grid.placeholders
        if is_plain and not is_known:
            hint = suggestion(name, grid.placeholders)
            _warn(f"{text} names no parameter, and stays as it is{hint}")
        elif is_known and not is_plain:
            _warn(f"{text} stays as it is; only {{{name}}} is filled in")


def _looks_torn(text: str) -> bool:
    """Whether the text may be a piece of a value that was split at a comma."""
    is_unbalanced = any(text.count(pair[0]) != text.count(pair[1]) for pair in ("()", "[]", "{}"))
    return is_unbalanced or text != text.strip()


def _is_odd_to_append(value: Value) -> bool:
    if isinstance(value, str):
        return value.startswith("--")
    return not value or any(map(looks_like_option, value))


def _warn(message: str) -> None:
    logging.getLogger("gpuclaim").warning("gpuclaim: %s", message)


def _meaning(value: Value) -> object:
    """Returns the value so that 0.001 and 1e-3 are equal."""
    if not isinstance(value, str):
        return tuple(value)
    with contextlib.suppress(ArithmeticError):
        if (number := Decimal(value)).is_finite():
            return number
    return value
