"""Recognises gpuclaim's hook scripts in a scheduler's settings."""

import glob
import os
import re

from gpuclaim.base import files

_MAX_SCRIPT = 1 << 18


def runs_hook(command: str | None, script: str, is_here: bool = True) -> bool:
    """Whether a setting runs the hook script: itself, by a link or a glob, or from a script.

    Unless the setting `is_here`, the hook script's path counts without a file on this host.
    """
    program, *arguments = (command or "").split() or [""]
    path = program if program.startswith("/") else program.partition("@")[2]
    for real in _programs(path) or ([] if is_here else [path]):
        if (name := os.path.basename(real)).startswith("gpuclaim-"):
            if name == script or (
                name == "gpuclaim-chain" and script.endswith(tuple(arguments[:1]))
            ):
                return True
        elif script in " ".join(arguments) or _script_runs(real, script):
            return True
    return False


def _script_runs(path: str, script: str) -> bool:
    """Whether a script's code has the hook script's name, or a path or glob that leads to it."""
    if not os.access(path, os.R_OK):
        return False
    code = re.sub(r"(?m)(^|\s)#.*", "", files.read_text(path, _MAX_SCRIPT))
    named = (
        real for word in re.findall(r"(?<![^\s\"'=])/[\w./*-]+", code) for real in _programs(word)
    )
    return script in code or any(os.path.basename(real) == script for real in named)


def _programs(pattern: str) -> list[str]:
    """Returns the real paths of the programs that a path or a glob names."""
    found = map(os.path.realpath, glob.glob(pattern))
    return [path for path in found if os.access(path, os.X_OK) and not os.path.isdir(path)]
