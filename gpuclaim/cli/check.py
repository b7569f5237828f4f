"""gpuclaim check"""

import dataclasses
import json
import sys

import click

from gpuclaim.cli import options, tables
from gpuclaim.cli.options import example


@click.command(epilog=example("check node1:0-1 node2 --min-memory 10G"))
@click.argument("targets", nargs=-1, required=True, metavar="HOST[:GPUS]...")
@options.min_memory
@options.min_capability
@options.timeout("20s")
@options.as_json
def check(
    targets: tuple[str, ...],
    min_memory: str | None,
    min_capability: str | None,
    timeout: str,
    as_json: bool,
) -> None:
    """Verify GPUs on several hosts, and print their ranks."""
    from gpuclaim import hosts

    result = hosts.check(
        targets, min_memory=min_memory, min_capability=min_capability, timeout=timeout
    )
    if as_json:
        summary = {"ok": result.ok, "world_size": result.world_size}
        click.echo(json.dumps({**summary, **dataclasses.asdict(result)}, indent=2))
    else:
        rows = list(map(dataclasses.astuple, result.ranks))
        tables.show(tables.Table(("Rank", "Host", "GPU", "UUID"), lambda: rows))
        click.echo(f"World size: {result.world_size}")
        for shortfall in result.shortfalls:
            click.echo(f"Shortfall: {shortfall}", err=True)
    sys.exit(0 if result.ok else 1)
