"""What the commands share: options, and the wording of help and errors."""

import functools
import json
import sys
from collections.abc import Callable, Iterable
from typing import Any

import click
from click.core import ParameterSource

from gpuclaim import schedulers
from gpuclaim.base.errors import GpuClaimError, RequestError
from gpuclaim.config import POLICIES

Command = Callable[..., Any]
_NUMBERS_OF_GPUS = ("count", "gpus", "gpus_per_trial")


def together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    """Returns one decorator that adds all the options."""

    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


def _list_of_gpus(flag: str, meaning: str) -> Callable[[Command], Command]:
    """Returns an option whose values add up if it is repeated."""

    def join(_: click.Context, __: click.Parameter, values: tuple[str, ...]) -> str | None:
        return ",".join(values) if values else None

    return click.option(flag, multiple=True, callback=join, metavar="GPUS", help=meaning)


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
as_csv = click.option("--csv", "as_csv", is_flag=True, help="Print CSV instead of a table.")
scheduler_found_here = click.option(
    "--scheduler", type=click.Choice(schedulers.NAMES), help="[default: the one found here]"
)
min_memory = click.option("--min-memory", metavar="SIZE", help="Free memory per GPU, such as 20G.")
min_capability = click.option(
    "--min-capability", metavar="X.Y", help="The least compute capability, such as 8.0."
)
gpu_kind = together(
    click.option("--model", metavar="NAME", help="The GPUs' model, such as a100 or 'h100|a100'."),
    click.option("--min-memory", metavar="SIZE", help="Memory on each GPU, such as 20G."),
    min_capability,
    click.option("--slice", metavar="PROFILE", help="One MIG instance, such as 1g.10gb."),
)
share = click.option("--share", is_flag=True, default=None, help="One share of a GPU.")
summary = click.option(
    "--summary", is_flag=True, default=None, help="End with two lines on how the GPUs were used."
)
gpu_filters = together(
    gpu_kind,
    _list_of_gpus("--include", "Only these: 0,2-3, UUIDs or bus ids."),
    _list_of_gpus("--exclude", "Never these."),
    click.option("--policy", type=click.Choice(POLICIES), help="Which free GPUs to prefer."),
)
job_resources = together(
    click.option("--queue", help="The queue or partition."),
    click.option("--time", metavar="TIME", help="The time limit, such as 90m or 2:00:00."),
    click.option("--memory", metavar="SIZE", help="Host memory on each node, such as 32G."),
    click.option("--cpus", type=int, help="CPU cores on each node."),
    click.option("--setup", multiple=True, metavar="LINE", help="A shell line to run first."),
    click.option(
        "--directive",
        "directives",
        multiple=True,
        metavar="OPTIONS",
        help="One more #$ or #SBATCH line.",
    ),
    click.option(
        "--pe",
        "parallel_environment",
        metavar="NAME",
        help="Grid Engine's parallel environment.  [default: one that fits]",
    ),
    click.option(
        "--consumable",
        type=click.Choice(["job", "slot"]),
        help="How Grid Engine counts GPUs.  [default: ask qconf]",
    ),
    click.option("--templates", metavar="FOLDER", help="A folder of your own templates."),
)


def timeout(default: str) -> Callable[[Command], Command]:
    return click.option(
        "--timeout", default=default, show_default=True, help="The limit for each host."
    )


def hosts(meaning: str, flag: str = "--hosts") -> Callable[[Command], Command]:
    forms = "A name may be a host group or partition, as in @gpu, or a range, as in node[1-4]."
    return click.option(flag, "hosts", multiple=True, metavar="A,B", help=f"{meaning} {forms}")


def split(values: Iterable[str]) -> list[str]:
    """Returns the words of an option that may be repeated, and may be a list with commas."""
    return list(dict.fromkeys(word.strip() for value in values for word in value.split(",")))


def given(options: dict[str, Any]) -> Any:
    """Returns the options that the user gave, so that the library's defaults hold for the rest."""
    return {name: value for name, value in options.items() if value not in (None, ())}


def refuse_two_formats(**formats: bool) -> None:
    """Takes each format by its option's name, with whether it was given."""
    if len(names := [name for name, is_given in formats.items() if is_given]) > 1:
        raise click.UsageError(f"Give --{names[0]} or --{names[1]}, not both.")


def print_json_rows(head: dict[str, Any], key: str, rows: Iterable[dict[str, Any]]) -> None:
    """Prints `head` with the rows as a list under `key`, one at a time, to save memory."""
    sys.stdout.write(json.dumps({**head, key: []}).removesuffix("]}"))
    sys.stdout.writelines(f"{',' if n else ''}\n{json.dumps(row)}" for n, row in enumerate(rows))
    sys.stdout.write("\n]}\n")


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
