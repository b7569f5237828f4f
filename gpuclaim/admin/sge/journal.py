"""What each setting was before an install. It is saved in the cell, ahead of each change."""

import json
import os
from typing import Any, NamedTuple

from gpuclaim.admin.sge import cell_settings
from gpuclaim.admin.sge.cell_settings import Setting
from gpuclaim.admin.sge.exec_hosts import NodeFiles
from gpuclaim.base import files
from gpuclaim.base.errors import StateError
from gpuclaim.schedulers.sge.cell import common_folder

VERSION = 1
_KINDS: dict[str, Any] = {kind.__name__: kind for kind in (*cell_settings.KINDS, NodeFiles)}


class Change(NamedTuple):
    """A setting, with the value that it has and the one that it is to get."""

    setting: Setting
    old: str | None
    new: str | None

    def __str__(self) -> str:
        return f"{self.setting}: {self.old or '(unset)'} -> {self.new or '(unset)'}"


class Journal:
    """For each setting that was changed: its first value, ours, and the queues that need it."""

    def __init__(self) -> None:
        self._path = f"{common_folder()}/gpuclaim-install.json"
        self.entries: list[dict[str, Any]] = []
        if os.path.exists(self._path):
            try:
                stored = json.loads(files.read_bytes(self._path))
                if stored["version"] != VERSION:
                    raise StateError(f"{self._path} is not of version {VERSION}; upgrade gpuclaim")
                self.entries = stored["settings"]
            except (OSError, ValueError, LookupError) as error:
                raise StateError(f"cannot read {self._path}: {error}") from None

    def note(self, change: Change, queue: str) -> None:
        """Records that the queue needs this change. Call it before making the change."""
        setting = change.setting
        entry = next((e for e in self.entries if str(setting_of(e)) == str(setting)), None)
        if not entry and change.old != change.new:
            kind, where = type(setting).__name__, list(setting)  # type: ignore[call-overload]
            entry = {"kind": kind, "where": where, "before": change.old, "queues": []}
            self.entries.append(entry)
        elif entry and change.old != entry["ours"]:
            entry["before"] = _sites_own(change, entry["before"])
        if entry:
            entry.update(ours=change.new, queues=sorted({*entry["queues"], queue}))
            self.save()

    def save(self) -> None:
        with files.explained("write", self._path, "are you root?"):
            if self.entries:
                document = {"version": VERSION, "settings": self.entries}
                files.replace(self._path, json.dumps(document, indent=1) + "\n", durably=True)
            elif os.path.exists(self._path):
                os.unlink(self._path)


def _sites_own(change: Change, earlier: str | None) -> str | None:
    """Returns what to restore in a setting that someone has changed since an earlier install."""
    setting, old = change.setting, change.old
    if isinstance(setting, cell_settings.LoadSensors):
        return ",".join(cell_settings.other_sensors(old)) or None
    if isinstance(setting, cell_settings.QueueHook) and "/gpuclaim-" not in (old or ""):
        return old
    return earlier


def setting_of(entry: dict[str, Any]) -> Setting:
    setting: Setting = _KINDS[entry["kind"]](*entry["where"])
    return setting
