"""Sets a command against its folder: checks it, and works out which trials are left to run."""

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from gpuclaim.base.checks import checked, optional, switch
from gpuclaim.base.quoting import word
from gpuclaim.sweep import definition, mistakes, reading, resuming, settings
from gpuclaim.sweep.definition import Change, Definition
from gpuclaim.sweep.folder import FAILED, FINISHED, SweepFolder
from gpuclaim.sweep.grid import Trial
from gpuclaim.sweep.settings import BatchRun, LocalRun
from gpuclaim.sweep.trials import Trials


class SweepPlan:
    """One command for one folder. Nothing is written before `begin`, which follows `check`."""

    def __init__(
        self,
        command: Sequence[str],
        parameters: Mapping[str, Any],
        out: "str | os.PathLike[str] | None",
        repeats: int = 1,
        samples: int | None = None,
        seed: int | None = None,
    ) -> None:
        """A dry run may have no `out`."""
        self._has_folder = out is not None
        self.folder = checked("out", SweepFolder, out if self._has_folder else ".")
        stored = definition.read(self.folder) if self._has_folder else None
        has_escapes, given = True, (command, parameters)
        if self._has_folder and definition.is_from_before_version_3(self.folder, stored):
            has_escapes, given = False, resuming.as_spelled_in(self.folder, stored, *given)
        self._wanted = settings.wanted_trials(*given, repeats, samples, seed, has_escapes)
        self._as_written = [command, *parameters.values()]
        trials = Trials([self._wanted])
        self._change, self._extends = Change(None, Definition(trials), len(trials)), False
        # `check` finds out the rest.
        self.has_work, self.workdir = False, "."
        self._retries, self._program = False, ""
        self._options: dict[str, Any] = {}
        self._statuses: dict[str, str] = {}

    def check(
        self,
        extend: bool = False,
        retry_failed: bool = False,
        workdir: "str | os.PathLike[str] | None" = None,
        **options: Any,
    ) -> LocalRun | BatchRun:
        """Raises whatever can be known before a GPU is asked for. Returns how the trials run."""
        self._extends = checked("extend", switch, extend)
        self._retries, self._options = checked("retry_failed", switch, retry_failed), options
        way = settings.parse_run_options(**options)
        if self._has_folder:
            self._change = self._decide()
        before, after, added = self._change
        self._statuses = reading.statuses(self.folder, after.trials) if self._has_folder else {}
        # A folder whose trials have all finished is only looked at, from anywhere.
        is_changed = not before or added > 0
        self.has_work = is_changed or any(map(self._is_to_run, self._statuses.values()))
        if self.has_work:
            given = optional("workdir", os.fsdecode, workdir)
            self.workdir = definition.working_folder(self.folder, before, given)
            self._program = next(iter(after.trials.trial(0).command), "")
            settings.check_program(self._program, self.workdir, way, is_new=not before)
        if added:
            earlier = before.trials if before else None
            home = self.folder.home if self._has_folder else ""
            mistakes.refuse(self._wanted.grid, self._as_written, earlier, home, self.workdir)
        return way

    def to_show(self) -> Iterator[Trial]:
        """Returns the trials, or those that an extension adds."""
        trials = self._change.after.trials
        first = len(trials) - self._change.added if self._extends else 0
        return map(trials.trial, range(first, len(trials)))

    def begin(self) -> tuple[Trials, list[int], set[int]]:
        """Writes the folder. Returns its trials, those to run, and those that are retried."""
        trials = self._change.after.trials
        if self.has_work:
            trials = definition.store(self.folder, self._decide, self.workdir).trials
            resuming.remember(self.folder, self._options, self._program, self.workdir)
            if not definition.is_same(self.workdir, "."):
                message = "gpuclaim: the sweep's trials run in %s"
                logging.getLogger("gpuclaim").warning(message, word(self.workdir))
        else:
            definition.mend(self.folder)
            if FAILED in self._statuses.values():
                message = "gpuclaim: no trial is left to run; --retry-failed runs the failed ones"
                logging.getLogger("gpuclaim").warning(message)
        numbers, again = [], set()
        for number, name in enumerate(trials.names()):
            if self._is_to_run(status := self._statuses.get(name)):
                numbers.append(number)
                if status == FAILED and self.folder.reopen(name):
                    again.add(number)
        return trials, numbers, again

    def _decide(self) -> Change:
        return definition.change(self.folder, self._wanted, self._extends)

    def _is_to_run(self, status: str | None) -> bool:
        return status not in FINISHED or (self._retries and status == FAILED)
