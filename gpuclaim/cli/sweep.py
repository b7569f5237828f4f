"""gpuclaim sweep"""

import itertools
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import click

from gpuclaim import schedulers
from gpuclaim.base import interrupts
from gpuclaim.base.checks import checked
from gpuclaim.cli import options, tables
from gpuclaim.cli.options import example
from gpuclaim.cli.results import Row, counts, print_failures

if TYPE_CHECKING:
    from gpuclaim.sweep import Outcome


_MOST_ROWS = 50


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
    help="A parameter and its values. [1,2] is a list, and \\, a comma. "
    "With --samples, it may be uniform(LOW,HIGH) or loguniform(LOW,HIGH).",
)
@click.option("-f", "--file", type=click.Path(), help="A TOML file. Options outrank it.")
@click.option("--out", type=click.Path(), help="The sweep's folder.")
@click.option(
    "--workdir", type=click.Path(), help="Where trials run.  [default: where the sweep began]"
)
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
    The same command resumes an interrupted sweep, and so does --out alone.
    """
    from gpuclaim.sweep import load, resuming, run
    from gpuclaim.sweep.api import rehearse
    from gpuclaim.sweep.folder import SweepFolder
    from gpuclaim.sweep.parameters import from_options

    settings = {"parameters": {}, **(load(file) if file else {}), **options.given(given)}
    settings["parameters"] |= from_options(parameters)
    if "command" not in settings and "out" in settings:
        settings = resuming.arguments(checked("out", SweepFolder, settings["out"]), settings)
    settings.setdefault("command", ())
    is_batch = settings.get("scheduler") in [each.name for each in schedulers.batch_clients()]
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
    from gpuclaim.sweep.views import HEADERS, figures

    rows: Iterable[Row] = map(outcome.record, outcome.statuses)
    if len(outcome.statuses) > _MOST_ROWS:
        unsuccessful = (name for name, status in outcome.statuses.items() if status != "succeeded")
        rows = (row for row in map(outcome.record, unsuccessful) if "cause" in row)
    if shown := list(itertools.islice(rows, _MOST_ROWS)):
        tables.show(tables.Table(HEADERS, lambda: map(figures, shown)))
        print_failures(shown)
    jobs = f" (array jobs: {', '.join(outcome.jobs)})" if outcome.jobs else ""
    click.echo(counts(list(outcome.exact_statuses.values())) + jobs)
