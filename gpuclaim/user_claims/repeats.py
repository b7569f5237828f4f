"""Tells when a child process only repeats the claim at the top of its parent's script.

A worker that is started by spawn or forkserver imports the script again, and Lightning runs it
again for each further rank. Their claim comes through the same functions as the parent's did, for
as many GPUs. Any other claim in a child is a new one, within the parent's.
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


class ParentsClaim(NamedTuple):
    """What a process leaves in the environment for its children."""

    places: Sequence[str] = ()
    """Where it, and the processes that started it, have claimed."""
    indices: Sequence[int] = ()
    uuids: Sequence[str] = ()


def repeated_claim(count: int) -> ParentsClaim | None:
    """Returns the parent's claim, if the one that is being made repeats it."""
    parents = _inherited()
    return parents if _place(count) in parents.places else None


def is_spawned_worker() -> bool:
    return any(frame.f_globals.get("__name__") in _STARTERS for frame in _stack())


def variables(indices: Sequence[int], uuids: Sequence[str]) -> dict[str, str]:
    """Returns the variables by which children know the claim that is being made."""
    places = [*_inherited().places, _place(len(indices))]
    return {_VARIABLE: json.dumps(ParentsClaim(places, indices, uuids))}


def _inherited() -> ParentsClaim:
    return ParentsClaim(*json.loads(os.environ.get(_VARIABLE, "[]")))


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
