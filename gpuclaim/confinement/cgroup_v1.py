"""Denies devices with the `devices` controller of cgroup v1."""

import os
from collections.abc import Collection

from gpuclaim.base import files


def deny(folder: str, numbers: Collection[int]) -> None:
    """Adds these character devices to what the cgroup has inherited from its parent."""
    for number in numbers:
        files.append(f"{folder}/devices.deny", f"c {os.major(number)}:{os.minor(number)} rwm")
