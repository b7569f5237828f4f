"""Recognises gpuclaim's launchers in a scheduler's settings."""

import glob
import os

from gpuclaim.base import files


def runs_hook(command: str, launcher: str) -> bool:
    """Whether a setting runs the launcher: itself, by a link or a glob, or from a script."""
    program, *arguments = command.split() or [""]
    for path in glob.glob(program if program.startswith("/") else program.partition("@")[2]):
        real = os.path.realpath(path)
        if not os.access(real, os.X_OK) or os.path.isdir(real):
            continue
        if (name := os.path.basename(real)).startswith("gpuclaim-"):
            if name == launcher or (
                name == "gpuclaim-chain" and launcher.endswith(tuple(arguments[:1]))
            ):
                return True
        elif launcher in command or (
            os.access(real, os.R_OK) and launcher in files.read_text(real)
        ):
            return True
    return False
