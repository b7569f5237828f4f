"""gpuclaim uninstall sge"""

from collections.abc import Callable, Sequence
from typing import Any

from gpuclaim.admin.sge import (
    cell_settings,
    complex_removal,
    complex_users,
    rights,
    targets,
    task_hook,
)
from gpuclaim.admin.sge.cell_settings import ComplexEntry, Setting, ShepherdCommand
from gpuclaim.admin.sge.exec_hosts import NextShepherd, NodeFiles
from gpuclaim.admin.sge.journal import Change, Journal, setting_of, summary
from gpuclaim.base.errors import RequestError, SchedulerError
from gpuclaim.schedulers.sge import job_states, queues

# These kinds of setting go last, and in this order. The others go in the reverse of their making.
_LAST = "ShepherdCommand NextShepherd HostNote ConfigKey NodeFiles ModelQueue ComplexEntry".split()


def uninstall(
    wanted_queues: Sequence[str], hosts: Sequence[str], dry_run: bool, say: Callable[[str], None]
) -> None:
    """Restores each setting that no other queue needs, unless someone has changed it since."""
    journal, has_waited = Journal(), False
    entries = _entries(journal, wanted_queues, hosts, say)
    if entries and (obstacles := list(rights.missing({}))):
        raise RequestError("\n".join(["nothing was changed, because", *obstacles]))
    undone: list[Setting] = []
    in_use: list[str] = []
    for entry in entries:
        setting = setting_of(entry)
        if not (others := [queue for queue in entry["queues"] if queue not in wanted_queues]):
            if complaint := _why_it_stays(entry, undone if dry_run else []):
                in_use.append(complaint)
                continue
            if dry_run and isinstance(setting, cell_settings.ModelQueue):
                setting.check_is_empty()
            # A shepherd_cmd that is missing would put the queue in error.
            if isinstance(setting, NextShepherd):
                _check_unused(setting.host, journal, undone if dry_run else [])
                if not (has_waited or dry_run):
                    task_hook.wait_for_execds(say)
                    has_waited = True
            undone += [setting] if _undo(entry, dry_run, say) else []
        entry["queues"] = others
        if not dry_run:
            journal.entries = [each for each in journal.entries if each["queues"]]
            journal.save()
    say(summary(len(undone), dry_run))
    if in_use:
        ending = "A real run would stop there." if dry_run else complex_removal.AGAIN
        raise SchedulerError("\n".join([*in_use, f"Take it out of those. {ending}"]))


def _entries(
    journal: Journal, wanted: Sequence[str], hosts: Sequence[str], say: Callable[[str], None]
) -> list[dict[str, Any]]:
    """Returns the journal's entries for these queues and hosts, in the order of their undoing."""
    installed = sorted({queue for entry in journal.entries for queue in entry["queues"]})
    for queue in (queue for queue in wanted if installed and queue not in installed):
        say(f"Note: nothing was installed for {queue}, but only for {', '.join(installed)}.")
    entries = [e for e in reversed(journal.entries) if not set(wanted).isdisjoint(e["queues"])]
    if any(map(str.strip, hosts)):
        members = {host for q in wanted for host in (*queues.hosts(q), *journal.hosts(q))}
        chosen = targets.choose(sorted(members), hosts, " or ".join(wanted))
        entries = [e for e in entries if getattr(setting_of(e), "host", None) in chosen]
    return sorted(entries, key=_turn)


def _why_it_stays(entry: dict[str, Any], as_if_undone: list[Setting]) -> str | None:
    """Names what still uses a complex that is to be removed."""
    setting = setting_of(entry)
    if not isinstance(setting, ComplexEntry) or entry["before"] or setting.read() != entry["ours"]:
        return None
    users = ", ".join(complex_users.settings(setting.name, as_if_undone))
    return f"the complex {setting.name} is still used by {users}." if users else None


def _turn(entry: dict[str, Any]) -> int:
    return _LAST.index(entry["kind"]) if entry["kind"] in _LAST else -1


def _check_unused(host: str, journal: Journal, as_if_undone: list[Setting]) -> None:
    is_restored = any(type(each) is ShepherdCommand and each.host == host for each in as_if_undone)
    command = (
        task_hook.displaced(host, journal)
        if is_restored
        else cell_settings.configured(host, "shepherd_cmd")
    )
    if task_hook.runs_ours(command):
        raise SchedulerError(
            f"someone has set a shepherd_cmd for {host} that runs the task hook. Change that with "
            "`qconf -mconf`, and run this command again to finish."
        )


def _undo(entry: dict[str, Any], dry_run: bool, say: Callable[[str], None]) -> bool:
    """Restores one setting, and returns whether that was a change."""
    setting = setting_of(entry)
    now = entry["ours"] if isinstance(setting, NodeFiles | NextShepherd) else setting.read()
    restored = entry["before"] if now == entry["ours"] else now
    if isinstance(setting, cell_settings.QueueValue) and now not in (
        entry["ours"],
        entry["before"],
    ):
        restored = setting.without_ours(now, entry["ours"], entry["before"])
    if restored != now:
        say(str(Change(setting, now, restored)))
        if isinstance(setting, ComplexEntry) and (jobs := job_states.waiting_for(setting.name)):
            say(
                f"Warning: these waiting jobs ask for {setting.name}, and cannot start without it; "
                f"`qdel` or `qalter` them: {' '.join(jobs)}"
            )
        if not dry_run:
            _restore(setting, restored, say)
    elif now != entry["before"]:
        say(f"{setting}: left as it is, since someone has changed it to {now}")
    return bool(restored != now)


def _restore(setting: Setting, value: str | None, say: Callable[[str], None]) -> None:
    """Writes the setting's earlier value, and says what holds that up or has to stay."""
    if isinstance(setting, ComplexEntry) and value is None:
        complex_removal.remove(setting, say)
    elif isinstance(setting, NodeFiles) and value is None:
        if remains := setting.remove():
            say(f"{setting.host}: {remains}")
    else:
        setting.write(value)
