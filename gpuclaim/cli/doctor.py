"""gpuclaim doctor"""

import json
import sys
from collections.abc import Iterable, Mapping, Sequence

import click

from gpuclaim.admin.findings import FAULT, OK, WARNING, Finding
from gpuclaim.base.checks import checked
from gpuclaim.base.text import counted, printable
from gpuclaim.base.units import parse_duration
from gpuclaim.cli import options, tables
from gpuclaim.cli.options import example

_COLOURS = {OK: "green", WARNING: "yellow", FAULT: "red"}
_MARGIN = " " * 8


@click.command(epilog=example("doctor --hosts @all --submit"))
@options.scheduler_found_here
@click.option("--submit", is_flag=True, help="Also prove the set-up with a real job.")
@click.option("--hardware", is_flag=True, help="Also claim each free GPU, and try CUDA on it.")
@options.hosts("Check these hosts over ssh instead, and show only what is amiss.")
@options.timeout("10m")
@options.as_json
def doctor(
    scheduler: str | None,
    submit: bool,
    hardware: bool,
    hosts: tuple[str, ...],
    timeout: str,
    as_json: bool,
) -> None:
    """Check this host's set-up. The exit status is 1 if anything is at fault."""
    from gpuclaim.admin.doctor import examine, examine_hosts

    if hosts:
        from gpuclaim.hosts import names

        given = {"--submit": submit, "--hardware": hardware, f"--scheduler={scheduler}": scheduler}
        flags = [flag for flag, is_given in given.items() if is_given]
        seconds = checked("timeout", parse_duration, timeout)
        by_host = examine_hosts(names.expand(hosts, scheduler), flags, seconds)
        sys.exit(0 if _report_hosts(by_host, as_json) else 1)
    findings = []
    for finding in examine(scheduler, submit, hardware):
        findings.append(finding)
        if not as_json:
            _print(finding.level, f"{finding.check}: {finding.message}", finding.remedy)
    if as_json:
        click.echo(json.dumps(_document(findings), indent=2))
    sys.exit(0 if _is_sound(findings) else 1)


def _report_hosts(by_host: Mapping[str, Sequence[Finding]], as_json: bool) -> bool:
    """Prints each host's job and what is amiss there. Returns whether none has a fault."""
    is_sound = all(map(_is_sound, by_host.values()))
    if as_json:
        hosts = [{"host": host, **_document(findings)} for host, findings in by_host.items()]
        click.echo(json.dumps({"ok": is_sound, "hosts": hosts}, indent=2))
        return is_sound
    for host, findings in by_host.items():
        amiss = [finding for finding in findings if finding.level != OK]
        for finding in (each for each in findings if each in amiss or each.check == "job"):
            _print(finding.level, f"{host}: {finding.check}: {finding.message}", finding.remedy)
        if not amiss:
            _print(OK, f"{host}: {counted(len(findings), 'check')} passed", None)
    return is_sound


def _is_sound(findings: Iterable[Finding]) -> bool:
    return all(finding.level != FAULT for finding in findings)


def _document(findings: Sequence[Finding]) -> dict[str, object]:
    return {"ok": _is_sound(findings), "findings": [finding._asdict() for finding in findings]}


def _print(level: str, text: str, remedy: str | None) -> None:
    width = tables.terminal_width()
    lines = tables.wrapped(printable(text), width, _MARGIN, _MARGIN)
    lines[0] = click.style(f"{printable(level):8}", _COLOURS.get(level)) + lines[0].lstrip()
    if remedy:
        lines += tables.wrapped(f"Remedy: {printable(remedy)}", width, _MARGIN, _MARGIN)
    click.echo("\n".join(lines))
