"""Each command's help, and how errors name options."""

import shlex

import click
import pytest
from click.testing import CliRunner

from gpuclaim.cli import main


def commands(group=main, path=()):
    yield path
    for name, command in getattr(group, "commands", {}).items():
        if not command.hidden:
            yield from commands(command, (*path, name))


@pytest.mark.parametrize("path", list(commands()), ids=" ".join)
def test_h_shows_an_example_that_the_command_accepts(path):
    shown = CliRunner().invoke(main, [*path, "-h"]).output
    _, *words = shlex.split(shown.partition("Example:\n")[2])
    assert tuple(words[: len(path)]) == path
    command = main
    while isinstance(command, click.Group):
        command = command.commands[words.pop(0)]
    command.make_context("example", words, **main.context_settings)


@pytest.mark.parametrize(
    ("arguments", "start"),
    [
        ("run -n -1 true", "gpuclaim: -n/--gpus: -1 is not"),
        ("run --min-memory 20 true", "gpuclaim: --min-memory: '20' is not"),
        ("render --scheduler local --max-parallel 2 true", "Error: --max-parallel: only an array"),
        ("render --scheduler local --directive x true", "Error: --directive: 'x' is not"),
        ("render --scheduler local --pe , true", "Error: --pe: ',' has"),
        ("check node1 --min-memory 1", "Error: --min-memory: "),
    ],
)
def test_an_error_names_the_option_as_it_is_typed(arguments, start):
    assert CliRunner().invoke(main, arguments.split()).output.startswith(start)
