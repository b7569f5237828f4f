"""gpuclaim doctor, drain and resume"""

import json
import sys

import click

from gpuclaim.base.checks import checked
from gpuclaim.base.text import printable
from gpuclaim.cli import options
from gpuclaim.cli.wording import example
from gpuclaim.node.names import parse_names

_COLOURS = {"ok": "green", "warning": "yellow", "fault": "red"}


@click.command(epilog=example("doctor --submit"))
@options.scheduler_found_here
@click.option("--submit", is_flag=True, help="Also prove the set-up with a real job.")
@click.option("--hardware", is_flag=True, help="Also claim each free GPU, and try CUDA on it.")
@options.as_json
def doctor(scheduler: str | None, submit: bool, hardware: bool, as_json: bool) -> None:
    """Check this node's set-up. The exit status is 1 if anything is at fault."""
    from gpuclaim.admin.doctor import examine

    findings = []
    for finding in examine(scheduler, submit, hardware):
        findings.append(finding)
        if not as_json:
            level = click.style(f"{finding.level:8}", fg=_COLOURS[finding.level])
            click.echo(f"{level}{finding.check}: {printable(finding.message)}")
            if finding.remedy:
                click.echo(f"{'':8}Remedy: {finding.remedy}")
    ok = all(finding.level != "fault" for finding in findings)
    if as_json:
        click.echo(json.dumps({"ok": ok, "findings": [f._asdict() for f in findings]}, indent=2))
    sys.exit(0 if ok else 1)


@click.command(epilog=example('drain 2 --reason "ECC errors"'))
@click.argument("gpu")
@click.option("--reason", required=True, help="What `gpuclaim status` will show.")
def drain(gpu: str, reason: str) -> None:
    """Take GPU (an index, UUID, bus id or list such as 0-2) out of service. Jobs continue.

    Under Slurm this drains the whole node, since Slurm would go on granting the GPU.
    """
    from gpuclaim.admin import draining

    for name in checked("GPU", parse_names, [gpu]):
        for line in draining.drain(name, reason):
            click.echo(printable(line))


@click.command(epilog=example("resume 2"))
@click.argument("gpu")
def resume(gpu: str) -> None:
    """Put a drained GPU back in service."""
    from gpuclaim.admin import draining

    for name in checked("GPU", parse_names, [gpu]):
        for line in draining.resume(name):
            click.echo(printable(line))
