"""Recognises gpuclaim's launchers in a scheduler's settings."""

import glob
import os
import re

from gpuclaim.base import files

_MAX_SCRIPT = 1 << 18


def runs_hook(command: str | None, launcher: str, is_here: bool = True) -> bool:
    """Whether a setting runs the launcher: itself, by a link or a glob, or from a script.

    Unless the setting `is_here`, the launcher's path counts without a file on this host.
    """
    program, *arguments = (command or "").split() or [""]
    path = program if program.startswith("/") else program.partition("@")[2]
    for real in _programs(path) or ([] if is_here else [path]):
        if (name := os.path.basename(real)).startswith("gpuclaim-"):
            if name == launcher or (
                name == "gpuclaim-chain" and launcher.endswith(tuple(arguments[:1]))
            ):
                return True
        elif launcher in " ".join(arguments) or _script_runs(real, launcher):
            return True
    return False


def _script_runs(path: str, launcher: str) -> bool:
    """Whether a script's code has the launcher's name, or a path or glob that leads to it."""
    if not os.access(path, os.R_OK):
        return False
    code = re.sub(r"(?m)(^|\s)#.*", "", files.read_text(path, _MAX_SCRIPT))
    named = (
        real for word in re.findall(r"(?<![^\s\"'=])/[\w./*-]+", code) for real in _programs(word)
    )
    return launcher in code or any(os.path.basename(real) == launcher for real in named)


def _programs(pattern: str) -> list[str]:
    """Returns the real paths of the programs that a path or a glob names."""
    found = map(os.path.realpath, glob.glob(pattern))
    return [path for path in found if os.access(path, os.X_OK) and not os.path.isdir(path)]
