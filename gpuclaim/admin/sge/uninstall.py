"""gpuclaim uninstall sge. Without a journal, it still removes what is plainly gpuclaim's."""

import contextlib
import os
import re
from collections.abc import Callable, Collection, Iterator, Sequence

from gpuclaim.admin.sge import exec_hosts, lost_journal, site_hooks
from gpuclaim.admin.sge.cell_state import Cell
from gpuclaim.admin.sge.install import pick_hosts
from gpuclaim.admin.sge.journal import DamagedJournalError, Editor, Journal
from gpuclaim.admin.sge.settings import (
    Capacity,
    ComplexEntry,
    ConfigKey,
    HostRules,
    LoadSensors,
    ModelQueue,
    NodeSetting,
    QueueMember,
    QueueValue,
    Setting,
    ShepherdCommand,
    SiteQuota,
    SubmitHost,
    host_of,
)
from gpuclaim.base import files
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import RequestError, SchedulerError
from gpuclaim.schedulers.sge import job_states, qconf, queues
from gpuclaim.schedulers.sge.cell import common_folder, host_name
from gpuclaim.schedulers.sge.qconf import pairs_text

_TRANSIT_TIME = 3
_LOAD_VALUE_TIME, _REPEAT_AFTER = 300, 30
_AGAIN = "Everything else is undone, so run this command again to finish."
_QUEUE_KEYS = ("complex_values", "load_thresholds", "suspend_thresholds")


def uninstall(
    wanted_queues: Sequence[str],
    wanted_hosts: Sequence[str],
    dry_run: bool,
    say: Callable[[str], None],
) -> None:
    """Restores the settings of the hosts that are picked, and with the last host the cell's."""
    cell, damage = Cell(), None
    try:
        journal = Journal.load()
    except DamagedJournalError as error:
        journal, damage = Journal(), error
    was_empty, noted = not journal.entries, set(filter(None, map(host_of, journal.entries)))
    hosts = set(pick_hosts(cell, wanted_queues, wanted_hosts, former=sorted(noted)))
    traced = {
        h
        for h in cell.hosts
        if any(s not in journal.entries for s in lost_journal.our_hooks(h, cell))
    }
    asked = (noted | traced) & hosts
    if (asked or damage) and (lacking := list(journal.missing_rights())):
        raise RequestError("\n".join(["nothing was changed, because", *lacking]))
    surveyed = sorted({*asked, host_name()}) if asked or noted else []
    cell.nodes, failures = exec_hosts.survey(surveyed)
    # Without a journal, only a host itself knows what it had before, so a silent one is left alone.
    silent = sorted(traced & asked & failures.keys())
    hosts -= set(silent)
    lost_journal.reconstruct(unnoted := sorted(traced & hosts), cell, journal)
    if damage:
        say(f"Warning: {damage.cause}. It is kept as {journal.path}.damaged.")
    elif was_empty:
        say(f"Warning: there is no journal of an install in {common_folder()}.")
    if (damage or unnoted) and not dry_run:
        if damage:
            os.replace(journal.path, f"{journal.path}.damaged")
        journal.save()

    editor = Editor(cell, journal, dry_run, say)
    complaints = [*(f"{failures[host]}." for host in silent), *_undo_hosts(editor, hosts, failures)]
    complaints += _undo_cell(editor) if traced <= hosts else []
    if was_empty or unnoted:
        for line in lost_journal.what_may_remain(cell, hosts):
            say(line)
    say(editor.summary() if noted or traced else "No host has a setting of the installer's.")
    if complaints:
        ending = "A real run would stop there." if dry_run else _AGAIN
        raise SchedulerError("\n".join([*complaints, ending]))


def _undo_hosts(editor: Editor, hosts: set[str], failures: dict[str, str]) -> Iterator[str]:
    """Takes gpuclaim off these hosts. Yields a sentence for each whose files have to stay."""
    cell, own_keys = editor.cell, _own_config_keys(editor.journal)
    wanted = [
        s for s in reversed(editor.journal.entries) if host_of(s) in hosts and s not in own_keys
    ]
    # No new job comes for GPUs, and only then do the hooks go.
    editor.undo(
        s for s in wanted if isinstance(s, Capacity | LoadSensors | QueueMember | HostRules)
    )
    editor.undo(s for s in wanted if isinstance(s, QueueValue | ShepherdCommand | SubmitHost))
    # A hook that is called but missing would put the queue in error.
    free = set()
    for host in sorted(hosts):
        if callers := ", ".join(_callers(host, cell)):
            yield f"jobs on {host} still run gpuclaim's hooks, by {callers}. Take them out there."
        elif host in cell.nodes:
            free.add(host)
        elif any(isinstance(s, NodeSetting) and s.host == host for s in wanted):
            yield failures.get(host, f"{host} has no gpuclaim to remove its files with") + "."
    on_nodes = [s for s in wanted if isinstance(s, NodeSetting) and s.host in free]
    if on_nodes:
        site_hooks.wait_for_execds(editor)
    # A job on its way to a host may still call the hooks, but has no shepherd yet.
    timeout = Deadline(_TRANSIT_TIME if on_nodes and not editor.dry_run else 0)
    while timeout.left and "t" in "".join(queues.states_of_jobs()):
        timeout.pause(0.2)
    editor.undo(on_nodes)


def _undo_cell(editor: Editor) -> Iterator[str]:
    """Removes what no host needs any longer. Yields a sentence for each complex that is in use."""
    cell, entries = editor.cell, editor.journal.entries
    in_use = {s.queue for s in entries if isinstance(s, QueueMember)}
    # A later copy may name earlier ones as its subordinates.
    copies = [s for s in reversed(entries) if isinstance(s, ModelQueue)]
    for setting in (each for each in copies if each.queue not in in_use):
        if editor.dry_run and queues.states_of_jobs(queue=setting.queue):
            raise SchedulerError(
                f"{setting.queue} has running jobs, so a real run would stop there"
            )
        editor.undo([setting])
    if any(host_of(s) and not isinstance(s, NodeSetting) for s in entries):
        return
    editor.undo(s for s in list(entries) if isinstance(s, SiteQuota))
    editor.undo(_own_config_keys(editor.journal))
    for each in [s for s in reversed(entries) if isinstance(s, ComplexEntry)]:
        if not editor.journal.reversal(each, cell).is_needed:
            editor.undo([each])
        elif users := ", ".join(_users(each.name, cell)):
            yield f"the complex {each.name} is still used by {users}. Take it out of those."
        else:
            _remove_complex(each, editor)


def _own_config_keys(journal: Journal) -> Collection[Setting]:
    """Returns this host's. The next install and the doctor read them, so they go last."""
    here = host_name()
    return [s for s in journal.entries if isinstance(s, ConfigKey) and s.host == here]


def _callers(host: str, cell: Cell) -> Iterator[str]:
    """Yields the settings, made by hand, that run our hooks on the host."""
    if site_hooks.has_shepherd_hook(host, cell):
        yield "its shepherd_cmd (`qconf -mconf`)"
    for queue in (queue for queue in cell.queues_by_host[host] if queue in cell.queues):
        if any(site_hooks.queue_runs(hook, queue, host, cell) for hook in site_hooks.HOOKS):
            yield f"the prolog or epilog of {queue} (`qconf -mq {queue}`, or `qconf -mconf`)"


def _users(name: str, cell: Cell) -> Iterator[str]:
    """Yields each setting that has to go before the complex can, and the command that edits it."""
    named = re.compile(rf"(?<![\w.@-]){re.escape(name)}(?![\w.@-])").search
    for host, shown in cell.exec_hosts.items():
        texts = (shown.get(key, "") for key in ("report_variables", "load_scaling"))
        if name in cell.host_values[host] or any(map(named, texts)):
            yield f"the host {host} (`qconf -me {host}`)"
    for queue, values in cell.queues.items():
        if any(name in qconf.pairs(text) for key in _QUEUE_KEYS for text in values[key].values()):
            yield f"the queue {queue} (`qconf -mq {queue}`)"
    for quota, (*_, rules) in cell.quotas.items():
        if any(named(pairs_text(rule.limits)) for rule in rules):
            yield f"the quota {quota} (`qconf -mrqs {quota}`)"
    scheduler = qconf.show("-ssconf")
    if any(named(scheduler.get(key, "")) for key in ("load_formula", "job_load_adjustments")):
        yield "the scheduler's configuration (`qconf -msconf`)"
    with contextlib.suppress(OSError):
        path = f"{common_folder()}/sge_request"
        options = re.sub("#.*", "", files.read_text(path))
        if any(map(named, re.findall(r"(?<!\S)-l\s+(\S+)", options))):
            yield f"the default request in {path}"


def _remove_complex(entry: ComplexEntry, editor: Editor) -> None:
    """Waits until no host has a load value for it, since qmaster keeps the complex that long.

    A value outlasts its sensor by a few load reports. qmaster can also keep it for good: if the
    host is down, or if the sensor took about as long as the load interval.
    """
    if jobs := job_states.waiting_for(entry.name):
        editor.say(
            f"Warning: these waiting jobs ask for {entry.name}, and cannot start without it; "
            f"`qdel` or `qalter` them: {' '.join(jobs)}"
        )
    if editor.dry_run:
        return editor.undo([entry])
    timeout, quiet = Deadline(_LOAD_VALUE_TIME), Deadline(0)
    while True:
        if hosts := _hosts_reporting(entry.name):
            advice = (
                f"qmaster keeps the complex {entry.name} while it has a load value for it from "
                f"{', '.join(hosts)}. That should go within a few load reports. If it stays, run "
                f"`qconf -ke {','.join(hosts)}` and start execd there again; running jobs continue."
            )
            if not timeout.left:
                raise SchedulerError(f"{advice} {_AGAIN}")
            if not quiet.left:
                editor.say(f"Waiting up to {timeout.left:.0f} s: {advice}")
                quiet = Deadline(_REPEAT_AFTER)
            timeout.pause(1)
            continue
        try:
            editor.cell.read_anew()
            return editor.undo([entry])
        except SchedulerError as error:
            # A new sensor's first report may have arrived meanwhile.
            if not _hosts_reporting(entry.name):
                raise SchedulerError(f"{str(error).rstrip('.')}. {_AGAIN}") from None


def _hosts_reporting(name: str) -> list[str]:
    cell = Cell()
    return [host for host in cell.hosts if name in cell.load_values(host)]
