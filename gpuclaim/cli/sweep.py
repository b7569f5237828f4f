"""gpuclaim sweep"""

import re
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import click

from gpuclaim import schedulers
from gpuclaim.base import interrupts
from gpuclaim.base.errors import RequestError
from gpuclaim.base.text import counted
from gpuclaim.base.units import format_duration
from gpuclaim.cli import options

if TYPE_CHECKING:
    from gpuclaim.sweep import Outcome

_MOST_ROWS = 50


@click.command(context_settings={"allow_interspersed_args": False})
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
@click.option("--gpus-per-trial", type=int, help="0 for CPU only.  [default: 1]")
@click.option("--per-gpu", type=int, help="How many trials may share a GPU.  [default: 1]")
@click.option("--max-parallel", type=int, help="How many trials run at once, at most.")
@click.option("--leave-free", type=int, help="Never take the last N free GPUs.")
@options.gpu_filters
@options.share
@click.option("--retry-failed", is_flag=True, default=None, help="Run failed trials again.")
@click.option("--dry-run", is_flag=True, help="List the trials, and run nothing.")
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
    from gpuclaim.sweep import load, plan, run

    settings = {
        "command": (),
        "parameters": {},
        **(load(file) if file else {}),
        **options.given(given),
    }
    if parameters:
        settings["parameters"] = {**settings["parameters"], **_parse_parameters(parameters)}
    if dry_run:
        _print_plan(
            plan(settings["command"], settings["parameters"], settings.get("repeats", 1)), as_json
        )
        return
    if "out" not in settings:
        raise click.UsageError("Missing option '--out'.")
    interrupts.raise_on_any_request_to_stop()
    try:
        outcome = run(**settings)
    except KeyboardInterrupt:
        batch = settings.get("scheduler") in [each.name for each in schedulers.batch_clients()]
        aftermath = "submitted jobs go on, and " if batch else ""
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


def _parse_parameters(texts: Iterable[str]) -> dict[str, Any]:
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
    """Splits values at commas. One in brackets is a list, and a backslash keeps a comma."""
    values: list[Any] = []
    for item in re.findall(r"(\[[^\[\]]*\]|(?:\\[,\[]|[^,])*),", f"{text},"):
        if not item:
            raise RequestError(f"{text!r} has an empty value")
        is_list = re.fullmatch(r"\[[^\[\]]+\]", item)
        values.append(_split(item[1:-1]) if is_list else re.sub(r"\\([,\[])", r"\1", item))
    return values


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
    from gpuclaim.cli import tables

    names = list(outcome.statuses)
    if len(names) > _MOST_ROWS:
        names = [name for name in names if outcome.statuses[name] == "failed"][:_MOST_ROWS]
    if names:
        headers = ("Trial", "Status", "Exit", "Time", "Peak MiB", "Log")
        tables.show(tables.table(headers, (_row(outcome.record(name)) for name in names)))
    counts = ", ".join(f"{number} {status}" for status, number in outcome.counts.items())
    jobs = f" (array jobs: {', '.join(outcome.jobs)})" if outcome.jobs else ""
    click.echo(f"{counted(len(outcome.statuses), 'trial')}: {counts}{jobs}")


def _row(record: dict[str, Any]) -> list[object]:
    seconds = record.get("duration_seconds")
    return [
        record["name"],
        record["status"],
        record.get("exit_status"),
        None if seconds is None else format_duration(seconds),
        record.get("peak_gpu_memory_mib"),
        record["log"] if record["status"] == "failed" else "",
    ]
