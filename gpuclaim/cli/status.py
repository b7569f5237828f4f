"""gpuclaim status"""

import json
from typing import Any

import click

from gpuclaim.cli import options


@click.command()
@options.as_json
@click.option("--hosts", metavar="A,B", help="Ask these hosts over ssh instead.")
@options.timeout
def status(as_json: bool, hosts: str | None, timeout: str) -> None:
    """Show each GPU, who has it, and why it is not free."""
    document = _collect(hosts, timeout)
    if as_json:
        click.echo(json.dumps(document, indent=2))
    else:
        from gpuclaim.cli import status_table, tables

        tables.show(status_table.render(document))


def _collect(hosts: str | None, timeout: str) -> dict[str, Any]:
    if hosts is None:
        from gpuclaim.status import collect

        return collect()
    from gpuclaim.hosts.remote import survey

    return {"hosts": survey([host.strip() for host in hosts.split(",")], timeout)}
