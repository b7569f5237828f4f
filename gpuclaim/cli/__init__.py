"""The gpuclaim command. Each subcommand parses, calls and prints."""

from typing import Any

import click

from gpuclaim.base.errors import GpuClaimError
from gpuclaim.cli.check import check
from gpuclaim.cli.jobs import render, submit
from gpuclaim.cli.run import run
from gpuclaim.cli.status import status
from gpuclaim.cli.sweep import sweep


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except GpuClaimError as error:
            raise click.ClickException(str(error)) from None


@click.group(cls=_Commands, commands=[check, render, run, status, submit, sweep])
@click.version_option(package_name="gpuclaim")
def main() -> None:
    """Hand out GPUs on Grid Engine, Slurm and shared workstations."""
