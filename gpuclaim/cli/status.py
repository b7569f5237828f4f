"""gpuclaim status"""

import json
from typing import Any

import click


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON instead of a table.")
def status(as_json: bool) -> None:
    """Show each GPU, who has it, and why it is not free."""
    from gpuclaim.status import collect

    document: dict[str, Any] = collect()
    if as_json:
        click.echo(json.dumps(document, indent=2))
    else:
        from gpuclaim.cli import status_table, tables

        tables.show(status_table.render(document))
