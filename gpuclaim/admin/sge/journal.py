"""Changes to a cell, and the journal of what each setting was before them."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import msgspec

from gpuclaim.admin.sge import settings
from gpuclaim.admin.sge.cell_state import Cell
from gpuclaim.admin.sge.settings import LoadSensors, QueueValue, Setting, ShepherdCommand, SiteQuota
from gpuclaim.base import files, processes
from gpuclaim.base.errors import StateError
from gpuclaim.schedulers.sge import qconf
from gpuclaim.schedulers.sge.cell import common_folder

VERSION = 3
_KINDS: dict[str, Any] = {kind.__name__: kind for kind in settings.KINDS}


class Change(NamedTuple):
    """A setting, with the value that it has and the one that it is to get."""

    setting: Setting
    old: str | None
    new: str | None

    @property
    def is_needed(self) -> bool:
        return self.old != self.new

    def __str__(self) -> str:
        return f"{self.setting}: {self.old or '(unset)'} -> {self.new or '(unset)'}"


class Entry(msgspec.Struct):
    """One setting that was changed: its first value, and what gpuclaim last made of it."""

    kind: str
    where: list[str]
    before: str | None
    ours: str | None


class _Version(msgspec.Struct):
    version: int


class _Document(_Version):
    settings: list[Entry]
    hosts_without_gpus: list[str] = []


class DamagedJournalError(StateError):
    """The journal's file is not as gpuclaim writes it."""


class Journal:
    """It is saved in the cell, ahead of the changes that it notes."""

    def __init__(self) -> None:
        self.path = f"{common_folder()}/gpuclaim-install.json"
        self.entries: dict[Setting, Entry] = {}
        self.hosts_without_gpus: set[str] = set()
        """Those that an install has left out. The doctor does not miss the hooks there."""

    @staticmethod
    def load() -> "Journal":
        """Returns the cell's journal, which is empty if there is no file."""
        journal = Journal()
        if not os.path.exists(journal.path):
            return journal
        with files.explained("read", journal.path):
            content = Path(journal.path).read_bytes()
        try:
            if msgspec.json.decode(content, type=_Version).version > VERSION:
                raise StateError(f"{journal.path} is of a later release; upgrade gpuclaim")
            document = msgspec.json.decode(content, type=_Document)
            journal.entries = {_KINDS[e.kind](*e.where): e for e in document.settings}
        except (msgspec.DecodeError, ValueError, KeyError, TypeError) as error:
            raise DamagedJournalError(
                f"{journal.path} is damaged ({error})",
                "restore it, or run `gpuclaim uninstall sge` and then install again",
            ) from None
        journal.hosts_without_gpus = set(document.hosts_without_gpus)
        return journal

    def save(self) -> None:
        document = _Document(VERSION, list(self.entries.values()), sorted(self.hosts_without_gpus))
        text = msgspec.json.format(msgspec.json.encode(document).decode(), indent=1)
        files.store(self.path, f"{text}\n" if self.entries else None)

    def note(self, change: Change, cell: Cell) -> None:
        """Records the change. Call it before making that."""
        setting = change.setting
        if entry := self.entries.get(setting):
            # What the site has put there since the last install is now the value to restore.
            may_be_edited = isinstance(
                setting, LoadSensors | QueueValue | ShepherdCommand | SiteQuota
            )
            if may_be_edited and change.old != entry.ours:
                entry.before = setting.without_ours(cell, entry.ours, entry.before)
            entry.ours = change.new
        elif change.is_needed:
            where = list(dataclasses.astuple(setting))  # type: ignore[call-overload]
            self.entries[setting] = Entry(type(setting).__name__, where, change.old, change.new)

    def our_value(self, setting: Setting) -> str | None:
        return entry.ours if (entry := self.entries.get(setting)) else None

    def reversal(self, setting: Setting, cell: Cell) -> Change:
        """Returns the change that undoes ours, and keeps whatever someone has changed since."""
        entry, now = self.entries[setting], setting.read(cell)
        if now in (entry.ours, entry.before):
            return Change(setting, now, entry.before)
        return Change(setting, now, setting.without_ours(cell, entry.ours, entry.before))

    def sites_value(self, setting: Setting, cell: Cell) -> str | None:
        """Returns what the setting would be without gpuclaim."""
        return self.reversal(setting, cell).new if setting in self.entries else setting.read(cell)

    def missing_rights(self) -> Iterator[str]:
        """Yields a sentence for each right that this user lacks, to change the cell or this."""
        if (user := processes.user_name(os.geteuid())) not in qconf.lines("-sm"):
            yield f"{user} is no manager of the cell; run this as root."
        if not os.access(common_folder(), os.W_OK):
            yield f"{user} cannot write the journal in {common_folder()}; run this where root can."


class Editor:
    """Makes changes in stages. Each stage costs one save of the journal, however large it is."""

    def __init__(
        self, cell: Cell, journal: Journal, dry_run: bool, say: Callable[[str], None]
    ) -> None:
        self.cell, self.journal, self.dry_run, self.say = cell, journal, dry_run, say
        self._count = 0

    def make(self, changes: Iterable[Change]) -> None:
        for change in changes:
            self.journal.note(change, self.cell)
            self._edit(change)
        if not self.dry_run:
            self.journal.save()
            self._write_back()

    def undo(self, wanted: Iterable[Setting]) -> None:
        """Restores the settings, and takes them out of the journal."""
        for setting in (wanted := list(wanted)):
            change = self.journal.reversal(setting, self.cell)
            self._edit(change)
            if not change.is_needed and change.old not in (
                None,
                self.journal.entries[setting].before,
            ):
                self.say(f"{setting}: left as it is, since someone has changed it to {change.old}")
        if wanted and not self.dry_run:
            self._write_back()
        for setting in wanted:
            del self.journal.entries[setting]
        if wanted and not self.dry_run:
            self.journal.save()

    def summary(self) -> str:
        if not self._count:
            return "Nothing to change."
        if self.dry_run:
            return f"Dry run: {self._count} changes were not made."
        return f"Made {self._count} changes."

    def _edit(self, change: Change) -> None:
        if change.is_needed:
            self._count += 1
            self.say(str(change))
            change.setting.write(self.cell, change.new)

    def _write_back(self) -> None:
        for host, remark in self.cell.write_back().items():
            self.say(f"{host}: {remark}")
