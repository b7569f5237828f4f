"""The gpuclaim command. Each subcommand parses, calls and prints."""

import io
import os
import sys

import click

from gpuclaim.cli.check import check
from gpuclaim.cli.doctor import doctor
from gpuclaim.cli.drain import drain, resume
from gpuclaim.cli.install import install, uninstall
from gpuclaim.cli.jobs import cancel, jobs, logs
from gpuclaim.cli.options import example, print_errors_in_one_line
from gpuclaim.cli.report import report
from gpuclaim.cli.results import results
from gpuclaim.cli.run import run, summarise
from gpuclaim.cli.status import status
from gpuclaim.cli.submit import render, submit
from gpuclaim.cli.supervise import supervise
from gpuclaim.cli.sweep import sweep
from gpuclaim.cli.usage import usage

_COMMANDS = [status, run, render, submit, jobs, logs, cancel, usage, sweep, results, check]
_COMMANDS += [summarise, supervise]
_COMMANDS += [install, uninstall, doctor, drain, resume, report]


@click.group(
    commands=_COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"]},
    epilog=example("run -n 2 -- python train.py"),
)
@click.version_option(package_name="gpuclaim")
@click.pass_context
def main(context: click.Context) -> None:
    """Hand out GPUs on Grid Engine, Slurm and shared workstations."""
    if os.getuid() == 0:
        from gpuclaim.base import processes
        from gpuclaim.confinement import cgroups

        cgroups.leave_login(processes.current())
    # A job's output or a result may hold anything. A script must stay as it is.
    if isinstance(sys.stdout, io.TextIOWrapper) and context.invoked_subcommand != "render":
        sys.stdout.reconfigure(errors="backslashreplace")


print_errors_in_one_line(main)
