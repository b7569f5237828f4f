"""gpuclaim uninstall sge"""

from collections.abc import Callable, Sequence
from typing import Any

from gpuclaim.admin.sge import cell_settings, complex_removal, task_hook
from gpuclaim.admin.sge.cell_settings import Setting
from gpuclaim.admin.sge.exec_hosts import NextShepherd, NodeFiles
from gpuclaim.admin.sge.journal import Change, Journal, setting_of, summary
from gpuclaim.base.errors import SchedulerError

# These kinds of setting go last, and in this order. The others go in the reverse of their making.
_LAST = ("ShepherdCommand", "NextShepherd", "HostNote", "NodeFiles", "ModelQueue", "ComplexEntry")


def uninstall(queue: str, hosts: Sequence[str], dry_run: bool, say: Callable[[str], None]) -> None:
    """Restores each setting that no other queue needs, unless someone has changed it since."""
    journal, made, has_waited = Journal(), 0, False
    chosen = set(cell_settings.hosts_of(queue, hosts)) if hosts else None
    for entry in sorted((e for e in reversed(journal.entries) if queue in e["queues"]), key=_turn):
        setting = setting_of(entry)
        if chosen is not None and getattr(setting, "host", None) not in chosen:
            continue
        entry["queues"].remove(queue)
        if not entry["queues"]:
            # A shepherd_cmd that is missing would put the queue in error.
            if isinstance(setting, NextShepherd) and not dry_run:
                _check_unused(setting.host)
                if not has_waited:
                    task_hook.wait_for_execds(say)
                    has_waited = True
            made += _undo(entry, dry_run, say)
            journal.entries.remove(entry)
        if not dry_run:
            journal.save()
    say(summary(made, dry_run))


def _turn(entry: dict[str, Any]) -> int:
    return _LAST.index(entry["kind"]) if entry["kind"] in _LAST else -1


def _check_unused(host: str) -> None:
    if task_hook.is_set(host):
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
        if not dry_run:
            _restore(setting, restored, say)
    elif now != entry["before"]:
        say(f"{setting}: left as it is, since someone has changed it to {now}")
    return bool(restored != now)


def _restore(setting: Setting, value: str | None, say: Callable[[str], None]) -> None:
    """Writes the setting's earlier value, and says what holds that up or has to stay."""
    if isinstance(setting, cell_settings.ComplexEntry) and value is None:
        complex_removal.remove(setting, say)
    elif isinstance(setting, NodeFiles) and value is None:
        if remains := setting.remove():
            say(f"{setting.host}: {remains}")
    else:
        setting.write(value)
