"""gpuclaim sweep"""

import itertools
import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import click

from gpuclaim import schedulers
from gpuclaim.base import interrupts
from gpuclaim.base.errors import RequestError
from gpuclaim.cli import options, tables
from gpuclaim.cli.options import example
from gpuclaim.cli.results import HEADERS, Row, figures, print_counts, print_failures

if TYPE_CHECKING:
    from gpuclaim.sweep import Outcome


_MOST_ROWS = 50


def parse_parameters(texts: Iterable[str]) -> dict[str, Any]:
    """Reads the parameters as they are written after -p."""
    parameters = {}
    for text in texts:
        head, equals, tail = text.partition("=")
        name, colon, label = head.partition(":")
        if not equals or not tail:
            raise RequestError(f"{text!r} is not NAME=VALUE,VALUE")
        if name in parameters:
            raise RequestError(f"the parameter {name} is given twice")
        parameters[name] = {"values": _split(tail), "label": label if colon else None}
    return parameters


def _split(text: str) -> list[Any]:
    """Splits values at commas, except in ${...} or after a backslash. Brackets make a list."""
    values: list[Any] = []
    for item in re.findall(r"(\[[^\[\]]*\]|(?:\\[,\[]|\$\{[^{}]*\}|[^,])*),", f"{text},"):
        if not item:
            raise RequestError(f"{text!r} has an empty value")
        if len(re.findall(r"(?<!\\)\[", item)) > item.count("]"):
            raise RequestError(
                f"{text!r} has a list that is not closed, at {item!r}; "
                r"as plain text, write \[ for a bracket and \, for a comma"
            )
        if re.fullmatch(r"\[[^\[\]]*\]", item):
            values.append(_split(item[1:-1]) if item != "[]" else [])
        else:
            values.append(re.sub(r"\\([,\[])", r"\1", item))
    return values


@click.command(
    context_settings={"allow_interspersed_args": False},
    epilog=example("sweep -p lr=0.1,0.01 --out runs/a -- python train.py"),
)
@click.option(
    "-p",
    "--parameter",
    "parameters",
    multiple=True,
    metavar="NAME[:LABEL]=A,B",
    help="A parameter and its values. [1,2] is a list, and \\, a comma.",
)
@click.option("-f", "--file", type=click.Path(), help="A TOML file. Options outrank it.")
@click.option("--out", type=click.Path(), help="The sweep's folder.")
@click.option("--repeats", type=int, help="Run each combination this often.")
@click.option("--samples", type=int, help="Run only this many combinations, drawn at random.")
@click.option("--seed", type=int, help="The seed for that draw.  [default: 0]")
@click.option("--extend", is_flag=True, default=None, help="Add trials to the folder's sweep.")
@click.option("--gpus-per-trial", type=int, help="0 for CPU only.  [default: 1]")
@click.option("--per-gpu", type=int, help="How many trials may share a GPU.  [default: 1]")
@click.option("--max-parallel", type=int, help="How many trials run at once, at most.")
@click.option("--leave-free", type=int, help="Never take the last N free GPUs.")
@options.gpu_filters
@options.share
@click.option("--retry-failed", is_flag=True, default=None, help="Run failed trials again.")
@click.option(
    "--dry-run", is_flag=True, help="Check everything and list the trials, but run nothing."
)
@options.as_json
@click.option("--scheduler", type=click.Choice(schedulers.NAMES), help="[default: local]")
@click.option("--wait", is_flag=True, default=None, help="With a scheduler, wait for the jobs.")
@options.job_resources
@click.argument("command", nargs=-1, type=click.UNPROCESSED)
def sweep(
    parameters: tuple[str, ...], file: str | None, dry_run: bool, as_json: bool, **given: Any
) -> None:
    """Run COMMAND for each combination of parameters.

    {NAME} in COMMAND becomes a value, and a parameter without one is appended as --NAME VALUE.
    The same command resumes an interrupted sweep.
    """
    from gpuclaim.sweep import load, run
    from gpuclaim.sweep.api import rehearse

    settings = {
        "command": (),
        "parameters": {},
        **(load(file) if file else {}),
        **options.given(given),
    }
    if parameters:
        settings["parameters"] = {**settings["parameters"], **parse_parameters(parameters)}
    is_batch = settings.get("scheduler") in [each.name for each in schedulers.batch_clients()]
    _check_time_from_file(settings, is_batch)
    if dry_run:
        rehearse(lambda trials: _print_plan(trials, as_json), **settings)
        return
    if "out" not in settings:
        raise click.UsageError("Missing option '--out'.")
    interrupts.raise_on_any_request_to_stop()
    try:
        outcome = run(**settings)
    except KeyboardInterrupt:
        aftermath = "submitted jobs go on, and " if is_batch else ""
        click.echo(
            f"gpuclaim: interrupted; {aftermath}the same command resumes the sweep", err=True
        )
        sys.exit(130)
    if as_json:
        _print_json(outcome)
    else:
        _print_table(outcome)
    left_undone = "pending" in outcome.counts and (settings.get("wait") or not outcome.jobs)
    sys.exit(1 if left_undone or not outcome.ok else 0)


def _check_time_from_file(settings: dict[str, Any], is_batch: bool) -> None:
    """Catches a bare number, which could be minutes. Array sweeps have always read seconds."""
    if isinstance(seconds := settings.get("time"), int | float):
        message = f'time: {seconds} needs a unit, as in "30m" or "2h"'
        if not is_batch:
            raise RequestError(message)
        click.echo(f"gpuclaim: {message}; it is taken as seconds", err=True)


def _print_plan(trials: Iterable[Any], as_json: bool) -> None:
    from gpuclaim.base.quoting import word

    if as_json:
        options.print_json_rows({}, "trials", (trial._asdict() for trial in trials))
    else:
        sys.stdout.writelines(f"{t.name}  {' '.join(map(word, t.command))}\n" for t in trials)


def _print_json(outcome: "Outcome") -> None:
    head = {"ok": outcome.ok, "counts": outcome.counts, "jobs": outcome.jobs}
    options.print_json_rows(head, "trials", map(outcome.record, outcome.statuses))


def _print_table(outcome: "Outcome") -> None:
    rows: Iterable[Row] = map(outcome.record, outcome.statuses)
    if len(outcome.statuses) > _MOST_ROWS:
        unsuccessful = (name for name, status in outcome.statuses.items() if status != "succeeded")
        rows = (row for row in map(outcome.record, unsuccessful) if "cause" in row)
    if shown := list(itertools.islice(rows, _MOST_ROWS)):
        tables.show(tables.Table(HEADERS, lambda: map(figures, shown)))
        print_failures(shown)
    jobs = f" (array jobs: {', '.join(outcome.jobs)})" if outcome.jobs else ""
    print_counts(list(outcome.statuses.values()), jobs)
