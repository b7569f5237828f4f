"""How the command line words its help and its errors."""

import functools
from collections.abc import Callable
from typing import Any

import click
from click.core import ParameterSource

from gpuclaim.base.errors import GpuClaimError, RequestError

_NUMBERS_OF_GPUS = ("count", "gpus", "gpus_per_trial")


def example(command: str) -> str:
    """Returns the end of a command's help. \\b keeps click from wrapping it."""
    return f"\b\nExample:\n  gpuclaim {command}"


def as_typed(error: GpuClaimError) -> str:
    """Returns the message, with the options that start it spelled as on the command line."""
    names, colon, rest = str(error).partition(": ")
    if not (isinstance(error, RequestError) and colon):
        return str(error)
    return f"{', '.join(map(_spelling, names.split(', ')))}: {rest}"


def print_errors_in_one_line(group: click.Group) -> None:
    """Makes each of the group's commands print gpuclaim's own errors with no traceback."""
    for command in group.commands.values():
        if isinstance(command, click.Group):
            print_errors_in_one_line(command)
        elif command.callback:
            command.callback = _caught(command.callback)


def _caught(callback: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(callback)
    def call(**arguments: Any) -> Any:
        try:
            return callback(**arguments)
        except GpuClaimError as error:
            raise click.ClickException(as_typed(error)) from None

    return call


def _spelling(keyword: str) -> str:
    context = click.get_current_context()
    names = _NUMBERS_OF_GPUS if keyword in _NUMBERS_OF_GPUS else (keyword,)
    for option in context.command.params:
        if isinstance(option, click.Option) and option.name in names:
            is_typed = context.get_parameter_source(option.name) == ParameterSource.COMMANDLINE
            return "/".join(option.opts) if is_typed or not context.params.get("file") else keyword
    return keyword
