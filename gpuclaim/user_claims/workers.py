"""Lets multiprocessing's workers have their parent's GPUs.

A worker that is started by spawn or forkserver imports the script again, and so repeats any claim
at its top. A claim counts as such a repeat if it comes through the same functions as the parent's
did, and asks for as many GPUs. Any other claim in a worker is a new one, within the parent's.
"""

import json
import os
import sys
import traceback
from collections.abc import Iterator, Sequence
from types import FrameType
from typing import NamedTuple

_VARIABLE = "GPUCLAIM_FOR_WORKERS"
_STARTERS = ("multiprocessing.spawn", "multiprocessing.forkserver")


class Note(NamedTuple):
    """What a process leaves in the environment for its workers."""

    places: Sequence[str] = ()
    """Where it, and the processes that started it, have claimed."""
    indices: Sequence[int] = ()
    uuids: Sequence[str] = ()


def note_of_parent(count: int) -> Note | None:
    """Returns the parent's note, if the claim that is being made only repeats the parent's."""
    modules = (frame.f_globals.get("__name__") for frame in _stack())
    is_worker = any(name in _STARTERS for name in modules)
    return _note() if is_worker and _place(count) in _note().places else None


def variables(indices: Sequence[int], uuids: Sequence[str]) -> dict[str, str]:
    """Returns the note on the claim that is being made."""
    return {_VARIABLE: json.dumps(Note([*_note().places, _place(len(indices))], indices, uuids))}


def _note() -> Note:
    return Note(*json.loads(os.environ.get(_VARIABLE, "[]")))


def _place(count: int) -> str:
    """Returns the count, and the user's functions that lead here from the top of a module.

    Line numbers would not do, since a script may be edited while it runs.
    """
    calls = [str(count)]
    for frame in _stack():
        if not frame.f_globals.get("__name__", "").startswith("gpuclaim."):
            calls.append(f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_code.co_name}")
        if frame.f_code.co_name == "<module>":
            break
    return " ".join(calls)


def _stack() -> Iterator[FrameType]:
    return (frame for frame, _ in traceback.walk_stack(sys._getframe(1)))
