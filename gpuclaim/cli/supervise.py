"""gpuclaim supervise, which job scripts call"""

from typing import Any

import click

from gpuclaim import schedulers


@click.command(hidden=True, context_settings={"allow_interspersed_args": False})
@click.option("--scheduler", type=click.Choice(schedulers.NAMES), required=True)
@click.option("--record", metavar="FOLDER", help="Where to note how the job ends.")
@click.option("--after", multiple=True, metavar="FOLDER", help="The record of an earlier job.")
@click.option("--time", type=int, metavar="SECONDS", help="The time limit.")
@click.option("--grace", type=int, metavar="SECONDS", help="The time in which to save.")
@click.option("--requeue", default=0, help="How often to run again after the limit or a fault.")
@click.option("--requeue-on-fault", default=0, help="How often after a GPU's fault, if more.")
@click.option("--nodes", default=1, help="How many nodes the job has.")
@click.option("--awaits-gpus", is_flag=True, help="The time counts from `run --notify`.")
@click.option("--has-parts", is_flag=True, help="A launcher runs a --part on each node.")
@click.option("--part", is_flag=True, help="COMMAND is one node's part of a job.")
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED)
def supervise(command: tuple[str, ...], part: bool, **options: Any) -> None:
    """Run COMMAND as a job: warn it of its time limit, requeue it, and record its ending."""
    from gpuclaim.jobs.supervisor import main

    if part:
        main.supervise_part(command, options["scheduler"])
    main.supervise(command, main.SupervisorOptions(**options))
