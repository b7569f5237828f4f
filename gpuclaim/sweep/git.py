"""Which code a trial runs, if its working folder is in a git repository."""

import contextlib
import hashlib
from typing import Any

from gpuclaim.base import commands
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import StateError

_ANSWER_TIME = 10
_SHORT = 7


def state(folder: str) -> dict[str, Any] | None:
    """Returns the `commit`, whether tracked files are `changed`, and a digest of the `changes`.

    What git does not tell is None. Neither command takes a lock or writes in the repository.
    """
    if not (commit := _ask(folder, "rev-parse", "--verify", "HEAD")):
        return None
    patch = _ask(folder, "diff-index", "--patch", "HEAD", "--")
    return {
        "commit": commit.strip(),
        "changed": None if patch is None else bool(patch),
        "changes": hashlib.sha256(patch.encode()).hexdigest()[:_SHORT] if patch else None,
    }


def describe(stored: dict[str, Any]) -> str:
    """Returns "1a2b3c4", or "1a2b3c4+changes.5d6e7f8"."""
    changes = f"+changes.{stored['changes']}" if stored.get("changes") else ""
    return f"{str(stored.get('commit'))[:_SHORT]}{changes}"


def _ask(folder: str, *words: str) -> str | None:
    with contextlib.suppress(StateError):
        command = ["git", "-C", folder, *words]
        done = commands.run(command, deadline=Deadline(_ANSWER_TIME), failure=StateError)
        return None if done.returncode else done.stdout
    return None
