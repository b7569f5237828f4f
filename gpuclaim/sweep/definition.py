"""sweep.json: which trials a folder has, where they run, and what they were begun with."""

import contextlib
import json
import os
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from gpuclaim.base import files
from gpuclaim.base.errors import RequestError, StateError
from gpuclaim.base.quoting import word
from gpuclaim.sweep import git
from gpuclaim.sweep.folder import DEFINITION, SPARE_DEFINITION, SweepFolder, read_object
from gpuclaim.sweep.grid import Trial
from gpuclaim.sweep.trials import Stage, Trials

VERSION = 3
_LARGEST = 1 << 30


class Definition(NamedTuple):
    """What sweep.json holds. Versions 1 and 2 have only the trials."""

    trials: Trials
    first_version: int = VERSION
    """The one that it was begun with. Before 3, braces have no escape."""
    workdir: str | None = None
    out: str | None = None
    """Where the sweep's folder was when it last ran."""
    created: float | None = None
    gpuclaim: str | None = None
    """The release that began it."""
    git: dict[str, Any] | None = None

    @property
    def has_escapes(self) -> bool:
        return self.first_version >= 3

    def about(self) -> dict[str, Any]:
        """Returns what it takes to trust the results later."""
        facts = {key: getattr(self, key) for key in ("workdir", "created", "gpuclaim", "git")}
        return {"command": self.trials.stages[0].grid.command, **facts}

    def encode(self) -> str:
        first, *later = (stage.encode() for stage in self.trials.stages)
        details = {key: getattr(self, key) for key in self._fields[1:]}
        stored = {"version": VERSION, **details, **first, "extensions": later}
        return json.dumps(stored, indent=1) + "\n"


def read(folder: SweepFolder) -> Definition | None:
    """Returns the definition, from its spare copy if need be, or None if neither is sound."""
    for name in (DEFINITION, SPARE_DEFINITION):
        with folder.explained():
            stored = read_object(f"{folder.path}/{name}", _LARGEST)
        if isinstance(version := stored.get("version"), int) and version > VERSION:
            raise StateError(f"{folder.path}/{name} is of an unknown version", "upgrade gpuclaim")
        with contextlib.suppress(LookupError, TypeError, ValueError, ArithmeticError):
            return _decode(stored, folder.home)
    return None


def require(folder: SweepFolder) -> Definition:
    if stored := read(folder):
        return stored
    if folder.begun():
        raise lost(folder)
    raise RequestError(f"{folder.path} is not a sweep's folder: it has no sweep.json")


def is_from_before_version_3(folder: SweepFolder, stored: Definition | None) -> bool:
    return not stored.has_escapes if stored else folder.has_only_old_records()


def lost(folder: SweepFolder) -> StateError:
    return StateError(
        f"{folder.path}/{DEFINITION} is damaged or missing",
        "the sweep's whole command makes it again, and keeps the finished trials",
    )


def _decode(stored: dict[str, Any], home: str) -> Definition:
    details: dict[str, Any] = {"first_version": stored["version"]}
    if stored["version"] == VERSION:
        details = {key: stored[key] for key in Definition._fields[1:]}
    bare = Definition(Trials([]), **details)
    parts = [stored, *stored.get("extensions", ())]
    return bare._replace(trials=Trials([Stage.decode(p, bare.has_escapes) for p in parts], home))


class Change(NamedTuple):
    """What a command makes of a folder."""

    before: Definition | None
    after: Definition
    added: int
    """How many of the trials are new. They are the last."""


def change(folder: SweepFolder, wanted: Stage, extend: bool) -> Change:
    """Works out the definition that holds the wanted trials. It writes nothing."""
    # These looks come first, since another sweep may begin at any moment.
    begun, path = folder.begun(), f"{folder.path}/{DEFINITION}"
    has_content = os.path.isfile(path) and os.path.getsize(path) > 0
    if not (stored := read(folder)):
        if begun:
            return _begin_again(folder, wanted, begun)
        if has_content:
            raise StateError(f"{path} is damaged, or no sweep's", "move it, or use another folder")
        if extend:
            raise RequestError(f"extend: {folder.path} has no sweep", "to begin one, leave it out")
        return Change(None, Definition(Trials([wanted], folder.home)), len(wanted.chosen))
    if not (changed := stored.trials.differences(wanted)):
        return Change(stored, stored, 0)
    if not extend:
        grids = (stored.trials.stages[0].grid, wanted.grid)
        old_names, new_names = ({each.name for each in grid.parameters} for grid in grids)
        can_extend = "command" not in changed and old_names == new_names
        remedy = ", or add to this one with --extend" if can_extend else ""
        raise RequestError(
            f"{folder.path} holds a sweep with other {' and '.join(changed)} "
            f"(see its sweep.json); use another folder{remedy}"
        )
    extended = stored.trials.extended(wanted)
    return Change(stored, stored._replace(trials=extended), len(extended) - len(stored.trials))


def _begin_again(folder: SweepFolder, wanted: Stage, begun: set[str]) -> Change:
    """Gives a sweep that has lost its definition a new one, if its records fit that."""
    trials = Trials([wanted], folder.home)
    pairs = [(trial, folder.record(trial.name)) for trial in trials if trial.name in begun]
    if {_is_record_of(trial, record) for trial, record in pairs if record} != {True}:
        raise RequestError(
            f"{folder.path} has no sound sweep.json, and trials that are not this command's",
            "give the command that began them, or use another folder",
        )
    return Change(None, Definition(trials, VERSION if wanted.grid.has_escapes else 2), 0)


def _is_record_of(trial: Trial, record: dict[str, Any]) -> bool:
    """Words with the trial's folder in them do not count, since the sweep may have moved."""
    own = f"/trials/{trial.name}"
    ours, its = ([w for w in c if own not in w] for c in (trial.command, record.get("command", ())))
    return ours == its


def working_folder(folder: SweepFolder, stored: Definition | None, given: str | None) -> str:
    """Returns where the trials run: where they always have, unless the user names another."""
    if given is not None:
        if not os.path.isdir(path := files.absolute(os.path.expanduser(given))):
            raise RequestError(f"workdir: {path} is not a folder")
        return path
    if not (stored and stored.workdir and stored.out):
        return _here()
    workdir, out = stored.workdir, stored.out
    if os.path.isdir(workdir):
        # A copy of the whole project has a program of its own, which may be the one that is meant.
        was_inside = not os.path.relpath(out, workdir).startswith("..")
        if not was_inside or is_same(out, folder.path) or is_same(workdir, "."):
            return workdir
        problem = f"the sweep has moved, or been copied, from {out}"
    elif is_same(os.path.relpath(out, workdir), folder.path):
        return _here()  # The whole project has moved.
    else:
        problem = "that folder has gone"
    raise RequestError(
        f"its trials ran in {word(workdir)}, but {problem}",
        "say with --workdir where they are to run",
    )


def _here() -> str:
    """Returns the working folder as the shell names it, which more hosts are likely to know."""
    real, named = files.absolute("."), os.environ.get("PWD", "")
    return named if os.path.isabs(named) and is_same(named, real) else real


def is_same(one: str, other: str) -> bool:
    with contextlib.suppress(OSError):
        return os.path.samefile(one, other)
    return False


def store(folder: SweepFolder, decide: Callable[[], Change], workdir: str) -> Definition:
    """Stores the change. It is decided under the lock, since another sweep may have been first."""
    from importlib.metadata import version

    with folder.locked(), folder.explained():
        before, after, added = decide()
        after = after._replace(workdir=workdir, out=folder.path)
        if added and not before:
            now = time.time()
            after = after._replace(
                created=now, gpuclaim=version("gpuclaim"), git=git.state(workdir)
            )
        _write(folder, after)
    return after


def mend(folder: SweepFolder) -> None:
    """Writes a damaged sweep.json, or its copy, again from the other if it may."""
    with contextlib.suppress(StateError), folder.locked(), folder.explained():
        if (stored := read(folder)) and stored.workdir:
            _write(folder, stored)


def _write(folder: SweepFolder, stored: Definition) -> None:
    content = stored.encode().encode()
    for path in (f"{folder.path}/{name}" for name in (DEFINITION, SPARE_DEFINITION)):
        if not os.path.exists(path) or files.read_bytes(path, _LARGEST, follow=True) != content:
            with files.replacing(path, durably=True) as file:
                file.write(content)
