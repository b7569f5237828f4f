"""A host's shepherd_cmd and load sensors: gpuclaim's, and the site's own that must still run."""

import time
from collections.abc import Iterator

from gpuclaim.admin.sge.cell_state import Cell
from gpuclaim.admin.sge.journal import Change, Editor, Journal
from gpuclaim.admin.sge.settings import LoadSensors, NextShepherd, ShepherdCommand, other_sensors
from gpuclaim.base.errors import Problem
from gpuclaim.base.paths import SCRIPTS_FOLDER
from gpuclaim.base.units import parse_duration
from gpuclaim.schedulers.hook_commands import runs_hook
from gpuclaim.schedulers.sge.qconf import unless_none

INSTALL = "gpuclaim install sge"
HOOKS = ("prolog", "epilog")
SHEPHERD_HOOK = f"{SCRIPTS_FOLDER}/gpuclaim-shepherd"
_STOCK_SHEPHERD = "sge_shepherd"


def is_shepherd_hook(command: str | None) -> bool:
    return runs_hook(command, "gpuclaim-shepherd", is_here=False)


def has_shepherd_hook(host: str, cell: Cell) -> bool:
    return is_shepherd_hook(cell.configured(host, "shepherd_cmd"))


def queue_runs(hook: str, queue: str, host: str, cell: Cell) -> bool:
    """Whether jobs there would run our prolog or epilog even without the shepherd hook."""
    return runs_hook(cell.hook(queue, host, hook), f"gpuclaim-{hook}", is_here=False)


def shepherd_changes(host: str, cell: Cell, journal: Journal) -> list[Change]:
    """Returns the changes that put the shepherd hook in front of the site's own shepherd_cmd."""
    setting, following = ShepherdCommand(host), NextShepherd(host)
    now, sites_own = setting.read(cell), sites_shepherd(host, cell, journal)
    if is_shepherd_hook(sites_own):
        # It was set by hand, and the two would call each other for ever.
        if now != SHEPHERD_HOOK:
            return []
        sites_own = None
    return [
        Change(following, following.read(cell), sites_own or _STOCK_SHEPHERD),
        Change(setting, now, SHEPHERD_HOOK),
    ]


def sites_shepherd(host: str, cell: Cell, journal: Journal) -> str | None:
    """Returns the shepherd_cmd that the host would have, if it were not for the installer's."""
    own = (setting := ShepherdCommand(host)).read(cell)
    if own == SHEPHERD_HOOK:
        entry = journal.entries.get(setting)
        own = entry.before if entry else hosts_own_shepherd(host, cell)
    return unless_none(own or cell.configured("global", "shepherd_cmd"))


def hosts_own_shepherd(host: str, cell: Cell) -> str | None:
    """Returns the line that the shepherd hook has replaced, by what it runs next."""
    following = cell.nodes[host].next_shepherd
    is_default = following in (_STOCK_SHEPHERD, cell.configured("global", "shepherd_cmd"))
    return None if is_default else following


def sites_sensors(host: str, cell: Cell, journal: Journal) -> list[str]:
    """Returns the site's own load sensors that the host is meant to run."""
    found = other_sensors(cell.configured(host, "load_sensor"))
    if (entry := journal.entries.get(LoadSensors(host))) and not entry.before:
        found += other_sensors(cell.configured("global", "load_sensor"))  # Our line hides that.
    return list(dict.fromkeys(found))


def read_only_spool(folder: str) -> Problem:
    return Problem(
        f"root cannot write in the spool {folder}, so the shepherd hook would let no job start",
        "move execd_spool_dir to a local disk, or wire the hooks by hand (docs/grid-engine.md)",
    )


def forbidden_by_jsv(host: str, spans_hosts: bool, has_sums: bool, cell: Cell) -> Iterator[Problem]:
    """Names each option of qalter that the host's prolog needs, and a server-side JSV forbids."""
    needs = {"ac": "a job that was only requeued starts with RESTARTED=1"}
    if spans_hosts and host not in cell.admin_hosts:
        needs["pe"] = "a job on several hosts goes into error if it has to wait"
    if spans_hosts:
        needs["a"] = "a job on several hosts that is requeued may get stuck"
    if has_sums:
        needs["a"] = "a job that is over a quota is sent again and again, with no pause"
    allowed = (cell.configured("global", "jsv_allowed_mod") or "").split(",")
    for option, harm in needs.items() if cell.configured("global", "jsv_url") else ():
        if option not in allowed:
            yield Problem(
                f"the cell's JSV forbids `qalter -{option}`, so {harm}",
                f"add {option} to jsv_allowed_mod with `qconf -mconf`",
            )


def wait_for_execds(editor: Editor) -> None:
    """An execd learns of a new configuration with its next load report, and never confirms it."""
    if editor.dry_run:
        return
    intervals = (each.get("load_report_time", "0") for each in editor.cell.configurations.values())
    seconds = round(2 * max(map(parse_duration, intervals))) + 2
    editor.say(f"Giving the execds {seconds} s to learn of their shepherd_cmd.")
    time.sleep(seconds)
    editor.cell.read_anew()
