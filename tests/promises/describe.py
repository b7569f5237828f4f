"""Prints the public surface of the gpuclaim that this interpreter imports.

usage: python describe.py [FOLDER_OF_HOOKS]

Each subject has a line, and below it an indented line for each fact that programs may rely on.
It runs under every release, so it uses only public names, and imports nothing from the tests.
"""

import argparse
import contextlib
import dataclasses
import importlib.metadata
import importlib.util
import inspect
import io
import os
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

import click
import jinja2
import numpy

import gpuclaim
from gpuclaim import sweep
from gpuclaim.compat import safe_gpu
from gpuclaim.pool import ThreadPool

MODULES = [
    "gpuclaim",
    "gpuclaim.compat.gpu_allocator",
    "gpuclaim.compat.safe_gpu",
    "gpuclaim.hosts",
    "gpuclaim.placement",
    "gpuclaim.pool",
    "gpuclaim.sweep",
]
# Launchers, queued jobs and rendered scripts run these by name.
PROGRAMS = ["gpuclaim", "gpuclaim.lifecycle", "gpuclaim.sweep.supervisor", "gpuclaim.workloads"]
# Only gpuclaim makes these, so their constructors are not public.
NEVER_CONSTRUCTED = ["Claim", "Outcome"]
PROTOCOLS = ["__call__", "__enter__", "__exit__", "__iter__", "__len__"]

# Signatures hide these behind **options.
JOB_KEYWORDS = {
    "gpus": 2,
    "name": "fit",
    "queue": "long",
    "time": "90m",
    "memory": "2G",
    "cpus": 1,
    "array": "1-9:2",
    "max_parallel": 3,
    "log": "{job}.{task}.log",
    "setup": ["module load cuda"],
    "directives": ["-A lab"],
    "parallel_environment": "mpi",
    "consumable": "job",
    "workload": None,
    "array_module": None,
}
SWEEP_OPTIONS = ["min_memory", "model", "include", "exclude", "policy", "templates", *JOB_KEYWORDS]


def parameters(function, skip_self=False):
    listed = list(inspect.signature(function).parameters.values())[skip_self:]
    for position, parameter in enumerate(listed, 1):
        name, kind = parameter.name, parameter.kind
        if kind == parameter.VAR_POSITIONAL:
            yield f"takes any arguments from position {position}"
            continue
        if kind == parameter.VAR_KEYWORD:
            yield "takes further keywords"
            continue
        if kind != parameter.KEYWORD_ONLY:
            yield f"{name} is at position {position}"
        if kind != parameter.POSITIONAL_ONLY:
            yield f"{name} is a keyword"
        if parameter.default is parameter.empty:
            yield f"{name} is required"
        else:
            yield f"{name} defaults to {parameter.default!r}"


def public_names(thing):
    """Leaves out what every tuple has, such as `count`."""
    return [name for name in dir(thing) if name[0] != "_" and not hasattr(tuple, name)]


def exception_bases(error):
    public = [getattr(gpuclaim, name) for name in gpuclaim.__all__]
    for base in error.__mro__[: error.__mro__.index(BaseException)]:
        if base in public or base.__module__ == "builtins":
            yield f"is caught by {base.__name__}"


def class_facts(cls, example):
    if cls.__name__ not in NEVER_CONSTRUCTED:
        yield from parameters(cls)
    if issubclass(cls, tuple):
        yield f"unpacks as {', '.join(cls._fields)}"
    names = {*public_names(cls), *public_names(example)}
    if dataclasses.is_dataclass(cls):
        yield "is a dataclass"
        names.update(field.name for field in dataclasses.fields(cls))
    for name in sorted(names) + [name for name in PROTOCOLS if name in dir(cls)]:
        is_method = inspect.isroutine(getattr(cls, name, None)) and callable(getattr(cls, name))
        yield f"has the {'method' if is_method else 'attribute'} {name}"


def examples():
    """Instances, for the attributes that their classes do not show. None needs a GPU."""
    with gpuclaim.claim(0) as claim, ThreadPool(1, xp=numpy) as pool:
        outcome = sweep.run(["true"], {"n": [1]}, out="sweep", gpus_per_trial=0)
    return {type(each): each for each in (claim, pool, outcome, safe_gpu.PyCudaPlaceholder())}


def python_interface():
    instances = examples()
    for module in map(importlib.import_module, MODULES):
        for name in sorted(module.__all__):
            subject, thing = f"{module.__name__}.{name}", getattr(module, name)
            if not inspect.isclass(thing):
                yield subject, parameters(thing) if callable(thing) else [f"starts as {thing!r}"]
            elif issubclass(thing, Exception):
                yield subject, exception_bases(thing)
            else:
                yield subject, class_facts(thing, instances.get(thing))
                for method in public_names(thing):
                    if inspect.isfunction(function := getattr(thing, method)):
                        yield f"{subject}.{method}", parameters(function, skip_self=True)


def option_facts(names, takes, required, default, choices):
    """The option goes by its first long name. The others are described as aliases."""
    name, *aliases = sorted(names, key=lambda name: not name.startswith("--"))
    yield f"{name} takes {takes}"
    yield from (f"{alias} stands for {name}" for alias in aliases)
    yield from (f"{name} accepts {choice}" for choice in sorted(choices or ()))
    if required:
        yield f"{name} is required"
    # Versions of click differ in how they mark the lack of a default.
    if type(default) in (int, float, str) or default is True:
        yield f"{name} defaults to {default!r}"


def click_facts(command, context):
    if not context.allow_interspersed_args and not isinstance(command, click.Group):
        yield "its options end at the first argument"
    position = 0
    for parameter in command.params:
        if isinstance(parameter, click.Argument):
            names = [f"argument {(position := position + 1)}"]
            takes = "many values" if parameter.nargs == -1 else "a value"
        else:
            names = parameter.opts
            takes = "no value" if parameter.is_flag else "a value"
            if parameter.multiple:
                takes += ", and may be repeated"
        choices = getattr(parameter.type, "choices", ())
        yield from option_facts(names, takes, parameter.required, parameter.default, choices)


def click_commands(name, command):
    context = click.Context(command, **command.context_settings)
    yield f"$ {name}", click_facts(command, context)
    if isinstance(command, click.Group):
        for word in command.list_commands(context):
            yield from click_commands(f"{name} {word}", command.get_command(context, word))


def argparse_facts(parser):
    position = 0
    for action in parser._actions:
        names = action.option_strings or [f"argument {(position := position + 1)}"]
        takes = "no value" if action.nargs == 0 else "a value"
        default = None if action.default == argparse.SUPPRESS else action.default
        yield from option_facts(names, takes, action.required, default, action.choices)


def workload_commands():
    """Asks each workload for its help, and notes the parsers that the request passes through."""
    parse = argparse.ArgumentParser.parse_known_args
    for workload in ("bandwidth", "kmeans"):
        words = ["workloads", "--gpus", "1", "--array-module", "numpy", workload, "--", "--help"]
        with (
            mock.patch.object(
                argparse.ArgumentParser, "parse_known_args", autospec=True, side_effect=parse
            ) as spy,
            mock.patch.object(sys, "argv", words),
            contextlib.redirect_stdout(io.StringIO()),
            contextlib.redirect_stderr(io.StringIO()),
            contextlib.suppress(SystemExit),
        ):
            runpy.run_module("gpuclaim.workloads", run_name="__main__")
        runner, own = (call.args[0] for call in spy.call_args_list)
        yield "$ python -m gpuclaim.workloads", argparse_facts(runner)
        yield f"$ python -m gpuclaim.workloads {workload}", argparse_facts(own)


def is_runnable(module):
    found = importlib.util.find_spec(module)
    if found and found.submodule_search_locations:
        found = importlib.util.find_spec(f"{module}.__main__")
    return bool(found)


def commands(hooks):
    scripts = importlib.metadata.distribution("gpuclaim").entry_points
    yield "console scripts", sorted(script.name for script in scripts if callable(script.load()))
    yield (
        "hook files",
        [
            f"{file.name} can be {'run' if os.access(file, os.X_OK) else 'sourced'}"
            for file in sorted(hooks.glob("gpuclaim-*"))
            if file.name not in scripts.names
        ],
    )
    yield "modules for python -m", filter(is_runnable, PROGRAMS)
    yield from click_commands("gpuclaim", scripts["gpuclaim"].load())
    yield from workload_commands()


def template_context(scheduler, **keywords):
    """What a template that extends the built-in one can use."""
    contexts = []
    Path(f"{scheduler}.sh.j2").write_text(
        f'{{% extends "gpuclaim/{scheduler}.sh.j2" %}}'
        "{% block run %}{{ job | spy }}{% endblock %}"
    )
    spy = jinja2.pass_context(lambda context, _: contexts.append(context))
    with mock.patch.dict(jinja2.defaults.DEFAULT_FILTERS, spy=spy):
        gpuclaim.render(["train"], scheduler=scheduler, templates=".", **keywords)
    return contexts[0]


def template_facts(context):
    filters = context.environment.filters.keys() - {"spy", *jinja2.defaults.DEFAULT_FILTERS}
    variables = context.get_all().keys() - jinja2.defaults.DEFAULT_NAMESPACE.keys()
    for kind, names in [("block", context.blocks), ("filter", filters), ("variable", variables)]:
        yield from (f"has the {kind} {name}" for name in sorted(names))


def attributes(thing, verb):
    return [f"{name} {verb} {getattr(thing, name)!r}" for name in public_names(thing)]


def templates_and_settings():
    for scheduler in ("local", "sge", "slurm"):
        yield f"template {scheduler}.sh.j2", template_facts(template_context(scheduler))
    plain, full = template_context("slurm"), template_context("slurm", **JOB_KEYWORDS)
    yield "`job` in templates, with no keyword of render()", attributes(plain["job"], "is")
    yield "`job` in templates, with every keyword of render()", attributes(full["job"], "is")
    yield "config.toml, and `site` in templates", attributes(plain["site"], "defaults to")


def sweep_file_keys():
    for key in sorted({*inspect.signature(sweep.run).parameters, *SWEEP_OPTIONS}):
        Path("sweep.toml").write_text(f"{key} = {{}}\n")
        try:
            sweep.load("sweep.toml")
        except gpuclaim.ConfigError as error:
            if "unknown" in str(error):
                continue
        yield key


def main(hooks=Path(sys.executable).parent):
    hooks, surface = Path(hooks).absolute(), {}
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["XDG_CONFIG_HOME"] = scratch
        for part in (python_interface(), commands(hooks), templates_and_settings()):
            surface.update((subject, list(facts)) for subject, facts in part)
        surface["keys of a sweep's file"] = list(sweep_file_keys())
    for subject, facts in surface.items():
        print(subject, *facts, sep="\n    ")


if __name__ == "__main__":
    main(*sys.argv[1:])
