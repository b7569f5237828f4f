"""What lets a sweep go on as it began: its last options, and its values as it has stored them."""

import contextlib
import json
import operator
import os
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from gpuclaim.base import files
from gpuclaim.base.checks import is_whole_number
from gpuclaim.base.errors import RequestError, StateError
from gpuclaim.base.quoting import word
from gpuclaim.sweep import definition, parameters
from gpuclaim.sweep.definition import Definition
from gpuclaim.sweep.folder import SweepFolder
from gpuclaim.sweep.placeholders import Value, items_of
from gpuclaim.sweep.shells import find_program
from gpuclaim.sweep.sweep_file import Literal
from gpuclaim.sweep.trials import Trials

_FILE = "options.json"
_MAY_HOLD_SECRETS = ("setup", "directives")


def remember(folder: SweepFolder, options: Mapping[str, Any], program: str, workdir: str) -> None:
    """Stores the options of this run, and which file its program is."""
    plain = json.loads(json.dumps(options, default=_plain))
    if plain.get("templates"):
        plain["templates"] = files.absolute(plain["templates"])
    is_on_path = "/" not in program and not options.get("setup")
    content = {"options": plain, "program": find_program(program, workdir) if is_on_path else None}
    with contextlib.suppress(StateError):  # It may be another user's, and private.
        if folder.read(_FILE) == content:
            return
    folder.write(_FILE, content, 0o600 if any(map(options.get, _MAY_HOLD_SECRETS)) else None)


def _plain(value: object) -> object:
    if is_whole_number(value):
        return operator.index(value)  # type: ignore[arg-type]
    return list(value) if isinstance(value, Iterable) else str(value)


def arguments(folder: SweepFolder, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the arguments of the folder's last run, with the changes."""
    if not folder.begun() and not definition.read(folder):
        raise RequestError(f"command: give a program to run, since {folder.path} has no sweep")
    stored, last = definition.require(folder), folder.read(_FILE)
    stage = stored.trials.stages[-1]
    if not stored.workdir or not isinstance(last.get("options"), dict):
        raise RequestError(
            f"{folder.path} has no record of its options and its working folder",
            "give its whole command, in the folder where it ran",
        )
    if isinstance(was := last.get("program"), str):
        name = os.path.basename(was)
        if (now := find_program(name, stored.workdir)) != was:
            raise RequestError(
                f"its {name} was {word(was)}, and here it is {word(now) if now else 'missing'}",
                "activate that environment, or give the whole command to use this one",
            )
    request, own = stage.request(), stage.grid.parameters
    if changes.get("extend") and not stage.samples:  # What is not named keeps all that it has had.
        own = [each._replace(values=_all_values(stored.trials, each.name)) for each in own]
        request["repeats"] = max(each.grid.repeats for each in stored.trials.stages)
    given = {each.name: parameters.as_argument(each) for each in own}
    given.update(changes.get("parameters", {}))
    return {**last["options"], **request, **changes, "parameters": given}


def _all_values(trials: Trials, name: str) -> list[Value]:
    earlier = trials.parameters_named(name)
    return list({str(value): value for each in earlier for value in each.values}.values())


def as_spelled_in(
    folder: SweepFolder, stored: Definition | None, command: Any, given: Any
) -> tuple[Any, Any]:
    """Returns a file's command and parameters as a folder of version 1 or 2 has them.

    That has 0.001 where the file says 1e-3, and its trials keep their names and their values.
    """
    words, texts = set[str](), defaultdict[str, set[str]](set)
    if stored:
        words.update(stored.trials.stages[0].grid.command)
        for each in (each for stage in stored.trials.stages for each in stage.grid.parameters):
            texts[each.name].update([each.label or ""], *map(items_of, each.values))
    else:  # It has lost its definition.
        for record in map(folder.record, folder.begun()):
            words.update(record.get("command", ()))
            for name, value in record.get("parameters", {}).items():
                texts[name].update(items_of(value))
    if isinstance(given, Mapping):
        given = {name: _respelled(given[name], texts[name]) for name in given}
    return _respelled(command, words), given


def _respelled(item: Any, stored: Collection[str]) -> Any:
    if isinstance(item, Literal):
        return item.pythons_spelling if item.pythons_spelling in stored else item
    if isinstance(item, dict):
        return {key: _respelled(value, stored) for key, value in item.items()}
    return [_respelled(each, stored) for each in item] if isinstance(item, list) else item
