"""Options that several commands share."""

from collections.abc import Callable
from typing import Any

import click

from gpuclaim.config import POLICIES

Command = Callable[..., Any]


def together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


as_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
min_memory = click.option("--min-memory", metavar="SIZE", help="Free memory per GPU, such as 20G.")
gpu_filters = together(
    min_memory,
    click.option("--model", metavar="TEXT", help="Only models whose name contains this."),
    click.option("--include", metavar="GPUS", help="Only these: indices, UUIDs or bus ids."),
    click.option("--exclude", metavar="GPUS", help="Never these."),
    click.option("--policy", type=click.Choice(POLICIES), help="Which free GPUs to prefer."),
)
