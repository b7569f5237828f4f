"""gpuclaim install and gpuclaim uninstall"""

import json
from typing import Any

import click

from gpuclaim.cli.options import together
from gpuclaim.cli.wording import example

_dry_run = click.option("--dry-run", is_flag=True, help="Print every change, and make none.")
_target = together(
    click.option("--queue", required=True, help="The cluster queue."),
    click.option("--hosts", metavar="A,B", default="", help="Only these of its hosts."),
    _dry_run,
)


def _split(hosts: str) -> list[str]:
    return hosts.replace(",", " ").split()


@click.group(epilog=example("install sge --queue gpu.q --dry-run"))
def install() -> None:
    """Put the hooks on a cluster."""


@click.group(epilog=example("uninstall sge --queue gpu.q"))
def uninstall() -> None:
    """Undo `gpuclaim install`."""


@install.command("sge", epilog=example("install sge --queue gpu.q --dry-run"))
@_target
@click.option("--force", is_flag=True, help="Go ahead although the set-up is unsafe.")
@click.option(
    "--task-hook/--no-task-hook",
    default=True,
    help="Set shepherd_cmd, which gives the tasks of parallel jobs their GPUs.  [default: yes]",
)
@click.option(
    "--consumable",
    type=click.Choice(["job", "slot"]),
    help="How a new complex counts GPUs. Jobs that span nodes need slot.  [default: job]",
)
@click.option(
    "--queue-per-model",
    is_flag=True,
    help="On a host with several models, make a queue for each, so that jobs can ask for one.",
)
def install_sge(queue: str, hosts: str, task_hook: bool, **options: Any) -> None:
    """Set up a Grid Engine queue. Run it as root on an admin host."""
    from gpuclaim.admin.sge import install as sge

    sge.install(queue, _split(hosts), say=click.echo, with_task_hook=task_hook, **options)


@uninstall.command("sge", epilog=example("uninstall sge --queue gpu.q --hosts node1"))
@_target
def uninstall_sge(queue: str, hosts: str, dry_run: bool) -> None:
    """Restore what a Grid Engine queue had before."""
    from gpuclaim.admin.sge import uninstall as sge

    sge.uninstall(queue, _split(hosts), dry_run, click.echo)


@install.command("slurm", epilog=example("install slurm"))
def install_slurm() -> None:
    """Print the lines for slurm.conf."""
    from gpuclaim.admin.slurm.install import conf_lines

    click.echo("\n".join(conf_lines()))


@install.command("node", epilog=example("install node"))
@_dry_run
@click.option("--inspect", is_flag=True, hidden=True)
@click.option("--next-shepherd", hidden=True)
@click.option("--note", type=(click.Choice(["resources", "queues"]), str), hidden=True)
def install_node(
    dry_run: bool, inspect: bool, next_shepherd: str | None, note: tuple[str, str] | None
) -> None:
    """Write this node's launchers and other files in /etc, and mark its GPUs as the scheduler's."""
    from gpuclaim.admin import launcher_copies, node_setup
    from gpuclaim.schedulers.sge import host_notes

    if note:
        host_notes.write(*note)
        return
    if next_shepherd is not None:
        launcher_copies.set_next_shepherd(next_shepherd)
        return
    if inspect:
        click.echo(json.dumps(node_setup.inspect(), indent=2))
        return
    click.echo("\n".join(node_setup.missing_files()) or "Nothing to change.")
    if not dry_run:
        node_setup.install()


@uninstall.command("node", epilog=example("uninstall node"))
def uninstall_node() -> None:
    """Remove this node's files in /etc. Its history and drains stay."""
    from gpuclaim.admin import node_setup

    if remains := node_setup.uninstall():
        click.echo(remains)
