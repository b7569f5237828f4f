"""The gpuclaim command. Each subcommand parses, calls and prints."""

from typing import Any

import click

from gpuclaim.base.errors import GpuClaimError
from gpuclaim.cli.admin import doctor, drain, resume
from gpuclaim.cli.check import check
from gpuclaim.cli.install import install, uninstall
from gpuclaim.cli.jobs import render, submit
from gpuclaim.cli.report import report
from gpuclaim.cli.run import run
from gpuclaim.cli.status import status
from gpuclaim.cli.sweep import sweep


class _Commands(click.Group):
    """Prints gpuclaim's own errors as one line, with no traceback."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except GpuClaimError as error:
            raise click.ClickException(str(error)) from None


_COMMANDS = [status, run, render, submit, sweep, check]
_COMMANDS += [install, uninstall, doctor, drain, resume, report]


@click.group(cls=_Commands, commands=_COMMANDS)
@click.version_option(package_name="gpuclaim")
def main() -> None:
    """Hand out GPUs on Grid Engine, Slurm and shared workstations."""
