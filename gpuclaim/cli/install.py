"""gpuclaim install and gpuclaim uninstall"""

from typing import Any

import click

from gpuclaim.base.errors import StateError
from gpuclaim.cli import options, tables
from gpuclaim.cli.options import example, together

_dry_run = click.option("--dry-run", is_flag=True, help="Print every change, and make none.")
_target = together(
    click.option(
        "--queue", "queues", multiple=True, help="Only this queue's hosts. Repeat it for more."
    ),
    options.hosts("Only these hosts."),
    _dry_run,
)


@click.group(epilog=example("install sge --dry-run"))
def install() -> None:
    """Put the hooks on a cluster."""


@click.group(epilog=example("uninstall sge"))
def uninstall() -> None:
    """Undo `gpuclaim install`."""


@install.command("sge", epilog=example("install sge --dry-run"))
@_target
@click.option("--force", is_flag=True, help="Go ahead although the set-up is unsafe.")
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
@click.option(
    "--preempt/--no-preempt",
    default=None,
    help="Whether a job requeues those of subordinate queues to get their GPUs, or waits for them.",
)
@click.option(
    "--complex",
    "complex_name",
    metavar="NAME",
    help="The consumable by which jobs ask for GPUs. One that exists is adopted.  [default: gpu]",
)
@click.option(
    "--no-confine-logins",
    is_flag=True,
    help="Let ssh logins open every GPU, now and after later installs.",
)
def install_sge(queues: tuple[str, ...], hosts: tuple[str, ...], **wishes: Any) -> None:
    """Set up a Grid Engine cell's GPU hosts. Run it as root on an admin host."""
    from gpuclaim.admin.sge import install as sge

    sge.install(options.split(queues), hosts, say=tables.say, **wishes)


@uninstall.command("sge", epilog=example("uninstall sge --hosts node1"))
@_target
def uninstall_sge(queues: tuple[str, ...], hosts: tuple[str, ...], dry_run: bool) -> None:
    """Restore what a Grid Engine cell had before."""
    from gpuclaim.admin.sge import uninstall as sge

    sge.uninstall(options.split(queues), hosts, dry_run, tables.say)


@install.command("slurm", epilog=example("install slurm"))
def install_slurm() -> None:
    """Print the lines for slurm.conf."""
    from gpuclaim.admin.slurm.install import conf_lines

    click.echo("\n".join(conf_lines()))


@install.command("node", epilog=example("install node"))
@_dry_run
@click.option("--inspect", is_flag=True, hidden=True)
@click.option("--apply", "changes", hidden=True)
def install_node(dry_run: bool, inspect: bool, changes: str | None) -> None:
    """Write this node's hooks and other files in /etc, and mark its GPUs as the scheduler's."""
    import msgspec

    from gpuclaim.admin import login_setup, node_setup

    # The hidden options are how `install sge` asks and changes other hosts.
    if inspect:
        click.echo(msgspec.json.encode(node_setup.inspect()))
        return
    if changes:
        click.echo(node_setup.apply(msgspec.json.decode(changes, type=node_setup.NodeChanges)))
        return
    missing, logins = node_setup.missing_files(), node_setup.wants_login_hook()
    login_files = login_setup.outdated() if logins else login_setup.present()
    click.echo("\n".join([*missing, *login_files]) or "Nothing to change.")
    if missing and (folder := node_setup.read_only_folder()):
        raise StateError(f"cannot change {folder}; are you root?")
    if not dry_run:
        node_setup.apply(node_setup.NodeChanges(files=True, logins=logins))


@uninstall.command("node", epilog=example("uninstall node"))
def uninstall_node() -> None:
    """Remove this node's files in /etc. Its history and drains stay."""
    from gpuclaim.admin import hook_scripts, node_setup

    hook_scripts.refuse_if_in_use()
    if remains := node_setup.uninstall():
        click.echo(remains)
