"""Checks a job's options, before any of them reaches a script."""

import math
import os
import re
import sys
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypedDict

from gpuclaim.base.checks import (
    checked,
    one_of,
    optional,
    refuse_unknown,
    switch,
    whole_number,
    words,
)
from gpuclaim.base.errors import RequestError
from gpuclaim.base.units import MIB, parse_capability, parse_memory, parse_time_limit
from gpuclaim.jobs import setup_lines
from gpuclaim.node import models
from gpuclaim.node.names import gib_of_profile, model_and_profile, parse_profile
from gpuclaim.schedulers.job_spec import MAX_TASK, JobSpec
from gpuclaim.workloads import parse_workload

_START_A_RANK_FOR_EACH_GPU = ("torchrun", "mpi")
_MOST_REQUEUES = 1000


class _Submitted(Protocol):
    @property
    def id(self) -> str: ...


Earlier = str | int | _Submitted
"""A job, or its id."""


class JobOptions(TypedDict, total=False):
    """The keywords of `render` and `submit`. docs/jobs.md explains each."""

    gpus: int
    model: str | None
    min_memory: int | str | None
    min_capability: float | str | None
    slice: str | None
    share: bool
    summary: bool
    nodes: int
    launcher: str | None
    workload: str | None
    array_module: str | None
    name: str | None
    queue: str | None
    time: float | str | None
    memory: int | str | None
    cpus: int
    array: int | str | range | None
    max_parallel: int | None
    log: "str | os.PathLike[str] | None"
    after: "Earlier | Sequence[Earlier] | None"
    requeue: int
    grace: float | str | None
    setup: Sequence[str]
    directives: Sequence[str]
    parallel_environment: str | None
    consumable: str | None
    templates: "str | os.PathLike[str] | None"


def parse(command: Sequence[str], options: JobOptions) -> JobSpec:
    """Returns the job, or raises a RequestError that names the option at fault."""
    refuse_unknown(options, JobOptions.__annotations__)
    gpus = checked("gpus", whole_number(0, 1024), options.get("gpus", 1))
    program, title = _program(checked("command", words, command), gpus, options)
    nodes = checked("nodes", whole_number(1, 10_000), options.get("nodes", 1))
    launcher = optional("launcher", _launcher, options.get("launcher"))
    cpus = optional("cpus", whole_number(1, 100_000), options.get("cpus"))
    ranks = max(gpus, 1) if launcher in _START_A_RANK_FOR_EACH_GPU else 1
    given_pe = options.get("parallel_environment") or None
    model, profile = model_and_profile(options.get("model"), options.get("slice"))
    spec = JobSpec(
        command=program,
        gpus=gpus,
        nodes=nodes,
        launcher=launcher,
        name=optional("name", _name, options.get("name")) or _default_name(title),
        queue=optional("queue", _matching(r"[\w@*][\w.@*,+-]*"), options.get("queue")),
        time=optional("time", _seconds, options.get("time")),
        memory=optional("memory", _mib, options.get("memory")),
        cpus=cpus or ranks,
        fewest_cpus=cpus or 1,
        array=optional("array", _array, options.get("array")),
        max_parallel=optional(
            "max_parallel", whole_number(1, MAX_TASK), options.get("max_parallel")
        ),
        log=optional("log", _log, options.get("log")),
        setup=checked("setup", _setup, options.get("setup", ())),
        directives=checked("directives", _directives, options.get("directives", ())),
        parallel_environment=optional("parallel_environment", _matching(r"\w[\w.*-]*"), given_pe)
        or "",
        consumable=optional("consumable", one_of("job", "slot"), options.get("consumable")),
        templates=optional("templates", _folder, options.get("templates")),
        model=optional("model", models.parse_pattern, model),
        min_memory=optional("min_memory", _mib, options.get("min_memory")) or None,
        min_capability=optional("min_capability", parse_capability, options.get("min_capability")),
        slice=optional("slice", parse_profile, profile),
        share=checked("share", switch, options.get("share", False)),
        summary=checked("summary", switch, options.get("summary", False)),
        after=optional("after", _earlier_jobs, options.get("after")) or (),
        requeue=checked("requeue", whole_number(0, _MOST_REQUEUES), options.get("requeue", 0)),
        grace=optional("grace", _seconds, options.get("grace")),
    )
    given = {name for name, value in options.items() if value or (name, value) == ("gpus", 0)}
    spec = spec._replace(asked=frozenset(given), limit=spec.time, output=spec.log_pattern)
    _check_kind(spec)
    if options.get("workload") and launcher in _START_A_RANK_FOR_EACH_GPU:
        raise RequestError("launcher: a workload uses all of a node's GPUs, so use 'each'")
    if spec.max_parallel and not spec.array:
        raise RequestError("max_parallel: only an array has tasks to limit")
    if ("{task}" in spec.log_pattern) != bool(spec.array):
        raise RequestError("log: it must hold {task} for an array, and only for an array")
    return spec


def _check_kind(spec: JobSpec) -> None:
    if spec.slice and spec.share:
        raise RequestError("share: a slice cannot be shared, so ask for one or the other")
    if (spec.slice or spec.share) and spec.gpus != 1:
        raise RequestError(f"gpus: a job can have only one {'share' if spec.share else 'slice'}")
    if spec.slice and (spec.min_memory or 0) > 1024 * gib_of_profile(spec.slice):
        raise RequestError(f"min_memory: a {spec.slice} slice has less than that")
    if spec.asks_for_kind and not spec.gpus:
        raise RequestError("gpus: a job that asks for a kind of GPU needs at least one")


def _program(
    command: tuple[str, ...], gpus: int, options: JobOptions
) -> tuple[tuple[str, ...], str]:
    """Returns the command to run, and the word after which to name the job."""
    module = optional("array_module", one_of("cupy", "numpy"), options.get("array_module"))
    if workload := options.get("workload"):
        parse_workload(workload)
        if gpus == 0 and module != "numpy":
            raise RequestError(
                "gpus: a workload needs at least one, unless its array module is numpy"
            )
        runner = [sys.executable, "-m", "gpuclaim.workloads", "--gpus", str(gpus)]
        runner += ["--array-module", module] if module else []
        return (*runner, workload, "--", *command), workload.rpartition(":")[2]
    if module:
        raise RequestError("array_module: it is for a workload")
    if not command or not command[0] or command[0].startswith("-"):
        raise RequestError("command: give a program to run, or a workload")
    return command, next((word for word in command[:3] if word.endswith(".py")), command[0])


def _default_name(title: str) -> str:
    name = re.sub(r"[^A-Za-z0-9_.-]", "_", os.path.splitext(os.path.basename(title))[0])[:40]
    return name if name[:1].isalpha() else f"job{name}"


def _matching(
    pattern: str, rule: str = "has characters that a scheduler would misread"
) -> Callable[[Any], str]:
    """Returns a parser of text that fits the pattern. `rule` is its complaint."""

    def parse_text(value: Any) -> str:
        if not re.fullmatch(pattern, value, re.ASCII):
            raise ValueError(f"{value!r} {rule}")
        return str(value)

    return parse_text


_name = _matching(
    r"[A-Za-z_][\w.+=-]{0,199}", "must start with a letter, and hold only letters, digits and _.+=-"
)
_launcher = _matching(r"\w[\w.-]*", "is not a launcher's name, such as torchrun, mpi or each")


def _seconds(value: Any) -> int:
    return math.ceil(parse_time_limit(value))


def _mib(value: Any) -> int:
    return math.ceil(parse_memory(value) / MIB)


def _array(value: Any) -> range:
    tasks = value
    if match := re.fullmatch(r"(?:([0-9]+)-)?([0-9]+)(?::([1-9][0-9]*))?", str(value)):
        tasks = range(int(match[1] or 1), int(match[2]) + 1, int(match[3] or 1))
    if not isinstance(tasks, range) or not tasks or not 1 <= tasks[0] <= tasks[-1] <= MAX_TASK:
        raise ValueError(
            f"{value!r} is not N, FIRST-LAST or FIRST-LAST:STEP within 1 to {MAX_TASK}"
        )
    return tasks


def _log(value: Any) -> str:
    path = os.path.expanduser(os.fsdecode(value))
    if not path or not path.isprintable():
        raise ValueError(f"{path!r} is empty or has a control character")
    if path.endswith("/") or os.path.isdir(path):
        raise ValueError(f"{path!r} is a folder; name a file, such as logs/{{job}}.log")
    return path


def _setup(value: Any) -> tuple[str, ...]:
    lines = tuple(text.replace("\r\n", "\n") for text in _texts(value))
    for text in lines:
        if re.search(r"(?m)^\s*#(\$|SBATCH|SLURM|PBS|BSUB)", text):
            raise ValueError(f"{text!r} would be read as a directive; pass it as one")
    return setup_lines.commands(lines)


def _earlier_jobs(value: Any) -> tuple[str, ...]:
    is_one = hasattr(value, "id") or isinstance(value, str | int)
    texts = (str(getattr(each, "id", each)) for each in ([value] if is_one else value))
    return tuple(dict.fromkeys(job_id(each) for text in texts for each in text.split(",")))


def job_id(value: object) -> str:
    if not re.fullmatch(r"[0-9]{1,18}", text := str(value).strip()):
        raise ValueError(f"{text!r} is not a job's id, such as 4711")
    return str(int(text))


def _directives(value: Any) -> tuple[str, ...]:
    for text in (directives := _texts(value)):
        if not text.startswith("-") or not text.isprintable():
            raise ValueError(f"{text!r} is not one line of options, such as '--account=lab'")
    return directives


def _texts(value: Any) -> tuple[str, ...]:
    return words([value] if isinstance(value, str) else value)


def _folder(value: Any) -> str:
    if not os.path.isdir(value):
        raise ValueError(f"{os.fspath(value)!r} is not a folder")
    return os.fsdecode(value)
