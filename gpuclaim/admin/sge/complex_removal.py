"""Removes a complex, which qmaster keeps for as long as any host has a load value for it.

A value outlasts its sensor by a few load reports. qmaster can also keep it for good: if the host is
down, or if the sensor took about as long as the load interval.
"""

from collections.abc import Callable

from gpuclaim.admin.sge.cell_settings import ComplexEntry
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import SchedulerError
from gpuclaim.schedulers.sge import qconf

_PATIENCE, _REPEAT_AFTER = 300, 30
AGAIN = "Everything else is undone, so run this command again to finish."


def remove(entry: ComplexEntry, say: Callable[[str], None]) -> None:
    """Waits for the load values to go, and removes the complex. `say` hears what it waits for."""
    patience, quiet = Deadline(_PATIENCE), Deadline(0)
    while True:
        if hosts := _hosts_reporting(entry.name):
            if not patience.left:
                raise SchedulerError(f"{_describe(entry.name, hosts)} {AGAIN}")
            if not quiet.left:
                say(f"Waiting up to {patience.left:.0f} s: {_describe(entry.name, hosts)}")
                quiet = Deadline(_REPEAT_AFTER)
            patience.pause(1)
            continue
        try:
            return entry.write(None)
        except SchedulerError as error:
            # A new sensor's first report may have arrived meanwhile.
            if not _hosts_reporting(entry.name):
                raise SchedulerError(f"{str(error).rstrip('.')}. {AGAIN}") from None


def _hosts_reporting(name: str) -> list[str]:
    loads = {host: qconf.show("-se", host).get("load_values", "") for host in qconf.lines("-sel")}
    return [host for host, values in loads.items() if f",{name}=" in f",{values}"]


def _describe(name: str, hosts: list[str]) -> str:
    return (
        f"qmaster keeps the complex {name} while it has a load value for it from "
        f"{', '.join(hosts)}. That should go within a few load reports. If it stays, run "
        f"`qconf -ke {','.join(hosts)}` and start execd there again; running jobs continue."
    )
