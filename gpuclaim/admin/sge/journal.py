"""What each setting was before an install. It is saved in the cell, ahead of each change."""

import json
import os
from typing import Any, NamedTuple

from gpuclaim.admin.sge import cell_settings
from gpuclaim.admin.sge.cell_settings import Setting
from gpuclaim.admin.sge.exec_hosts import ConfigKey, HostNote, NextShepherd, NodeFiles
from gpuclaim.base import files
from gpuclaim.base.errors import StateError
from gpuclaim.schedulers.sge.cell import common_folder

VERSION = 2
# A journal without these is written as version 1, which an earlier release can still undo.
_NEW_IN_VERSION_2 = (*cell_settings.KINDS_OF_VERSION_2, NextShepherd, HostNote, ConfigKey)
_KINDS: dict[str, Any] = {
    kind.__name__: kind for kind in (*cell_settings.KINDS, NodeFiles, *_NEW_IN_VERSION_2)
}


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


def summary(count: int, dry_run: bool) -> str:
    if not count:
        return "Nothing to change."
    return f"Dry run: {count} changes were not made." if dry_run else f"Made {count} changes."


class Journal:
    """For each setting that was changed: its first value, ours, and the queues that need it."""

    def __init__(self) -> None:
        self._path = f"{common_folder()}/gpuclaim-install.json"
        self.entries: list[dict[str, Any]] = []
        self.hosts_without_gpus: set[str] = set()
        """Those that an install has left out. The doctor does not miss the hooks there."""
        if os.path.exists(self._path):
            try:
                stored = json.loads(files.read_bytes(self._path))
                if stored["version"] not in (1, VERSION):
                    raise StateError(f"{self._path} is not of version 1 or 2; upgrade gpuclaim")
                self.entries = stored["settings"]
                self.hosts_without_gpus = set(stored.get("hosts_without_gpus", ()))
            except (OSError, ValueError, LookupError) as error:
                raise StateError(f"cannot read {self._path}: {error}") from None

    def note(self, change: Change, queue: str) -> None:
        """Records that the queue needs this change. Call it before making the change."""
        setting = change.setting
        entry = self._entry(setting)
        if not entry and change.is_needed:
            kind, where = type(setting).__name__, list(setting)  # type: ignore[call-overload]
            entry = {"kind": kind, "where": where, "before": change.old, "queues": []}
            self.entries.append(entry)
        elif entry and change.old != entry["ours"]:
            entry["before"] = _sites_own(change, entry["ours"], entry["before"])
        if entry:
            entry.update(ours=change.new, queues=sorted({*entry["queues"], queue}))
            self.save()

    def first_value(self, setting: Setting) -> str | None:
        """Returns what the setting was before gpuclaim changed it."""
        entry = self._entry(setting)
        return entry["before"] if entry else None

    def our_value(self, setting: Setting) -> str | None:
        """Returns what gpuclaim last made of the setting."""
        entry = self._entry(setting)
        return entry["ours"] if entry else None

    def has(self, setting: Setting) -> bool:
        return bool(self._entry(setting))

    def settings(self, queue: str, host: str) -> list[Setting]:
        """Returns the host's settings that were changed for the queue."""
        changed = (setting_of(entry) for entry in self.entries if queue in entry["queues"])
        return [setting for setting in changed if getattr(setting, "host", None) == host]

    def hosts(self, queue: str) -> set[str]:
        """Returns the hosts on which anything was changed for the queue."""
        changed = (setting_of(entry) for entry in self.entries if queue in entry["queues"])
        return {host for setting in changed if (host := getattr(setting, "host", None))}

    def _entry(self, setting: Setting) -> dict[str, Any] | None:
        return next((e for e in self.entries if str(setting_of(e)) == str(setting)), None)

    def save(self) -> None:
        with files.explained("write", self._path, "are you root?"):
            if self.entries:
                is_new = any(_KINDS[entry["kind"]] in _NEW_IN_VERSION_2 for entry in self.entries)
                document = {"version": VERSION if is_new else 1, "settings": self.entries}
                if self.hosts_without_gpus:
                    document["hosts_without_gpus"] = sorted(self.hosts_without_gpus)
                files.replace(self._path, json.dumps(document, indent=1) + "\n", durably=True)
            elif os.path.exists(self._path):
                os.unlink(self._path)


def _sites_own(change: Change, ours: str | None, earlier: str | None) -> str | None:
    """Returns what to restore in a setting that someone has changed since an earlier install."""
    setting, old = change.setting, change.old
    if isinstance(setting, cell_settings.LoadSensors):
        return ",".join(cell_settings.other_sensors(old)) or None
    if isinstance(setting, cell_settings.QueueValue):
        return setting.without_ours(old, ours, earlier)
    is_hook = type(setting) in (cell_settings.QueueHook, cell_settings.ShepherdCommand)
    if is_hook and "/gpuclaim-" not in (old or ""):
        return old
    return earlier


def setting_of(entry: dict[str, Any]) -> Setting:
    setting: Setting = _KINDS[entry["kind"]](*entry["where"])
    return setting
