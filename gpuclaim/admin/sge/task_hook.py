"""Sets up the task hook, which is a host's shepherd_cmd."""

import time
from collections.abc import Callable, Sequence

from gpuclaim.admin.node_setup import NodeFacts
from gpuclaim.admin.sge import cell_settings
from gpuclaim.admin.sge.cell_settings import ShepherdCommand, unless_none
from gpuclaim.admin.sge.exec_hosts import NextShepherd
from gpuclaim.admin.sge.journal import Change, Journal
from gpuclaim.base.text import comma_list
from gpuclaim.claims.paths import LAUNCHERS_FOLDER
from gpuclaim.schedulers.launchers import runs_hook
from gpuclaim.schedulers.sge import qconf
from gpuclaim.schedulers.sge.cell import common_folder

_NAME = "gpuclaim-shepherd"


def terminal_bug(admin_user: str) -> str:
    return (
        f"with admin_user {admin_user} and no task hook, Grid Engine 8.1.9 kills any hook of a job "
        "that has a terminal (qrsh, qlogin, qsub -pty y), and the queue goes into error"
    )


def terminal_remedy() -> str:
    return (
        f"install the task hook, or set `admin_user none` in {common_folder()}/bootstrap and "
        "restart the daemons"
    )


def is_available(node: NodeFacts) -> bool:
    """Whether the node's release of gpuclaim has the hook."""
    return "next_shepherd" in node


def is_set(host: str) -> bool:
    return runs_ours(cell_settings.configured(host, "shepherd_cmd"))


def runs_ours(command: str | None) -> bool:
    return bool(command and (command.endswith(f"/{_NAME}") or runs_hook(command, _NAME)))


def changes(host: str, node: NodeFacts, journal: Journal) -> list[Change]:
    """Returns the changes that put the hook in front of the host's own shepherd_cmd."""
    setting, ours = ShepherdCommand(host), f"{node['launchers']}/{_NAME}"
    now, sites_own = setting.read(), displaced(host, journal)
    if runs_ours(sites_own):
        # It was set by hand, and the two would call each other for ever.
        if now != ours:
            return []
        sites_own = None
    following = Change(NextShepherd(host), node["next_shepherd"], sites_own or "sge_shepherd")
    return [following, Change(setting, now, ours)]


def displaced(host: str, journal: Journal) -> str | None:
    """Returns the shepherd_cmd that the host would have, if it were not for the installer's."""
    now = (setting := ShepherdCommand(host)).read()
    hosts_own = journal.first_value(setting) if now == f"{LAUNCHERS_FOLDER}/{_NAME}" else now
    return unless_none(hosts_own or qconf.show("-sconf").get("shepherd_cmd"))


def hidden(host: str, next_shepherd: str | None, journal: Journal) -> str | None:
    """Returns the site's own shepherd_cmd, if the task hook does not hand over to it."""
    sites_own = displaced(host, journal)
    return None if runs_ours(sites_own) or sites_own == next_shepherd else sites_own


def is_changed_by(change: Change) -> bool:
    return change.is_needed and isinstance(change.setting, ShepherdCommand)


def wait_for_execds(say: Callable[[str], None]) -> None:
    """An execd learns of a new configuration with its next load report, and never confirms it."""
    configurations = ["global", *cell_settings.local_configurations()]
    intervals = (qconf.show("-sconf", name).get("load_report_time", "0") for name in configurations)
    seconds = 2 * max(map(_seconds, intervals)) + 2
    say(f"Giving the execds {seconds} s to learn of their shepherd_cmd.")
    time.sleep(seconds)


def _seconds(interval: str) -> int:
    """Reads Grid Engine's SECONDS or HOURS:MINUTES:SECONDS, in which a part may be empty."""
    parts = reversed(interval.split(":"))
    return round(sum(float(part or 0) * 60**place for place, part in enumerate(parts)))


def mention_admin_hosts(hosts: Sequence[str], say: Callable[[str], None]) -> None:
    """Leaves it to the admin to make admin hosts, since root on one can change the whole cell."""
    if others := sorted(set(hosts) - set(qconf.lines("-sh"))):
        say(
            "Note: if a job that spans nodes cannot have its GPUs, only an admin host can put it "
            f"off. Elsewhere it goes into error. To prevent that: qconf -ah {comma_list(others)}"
        )
