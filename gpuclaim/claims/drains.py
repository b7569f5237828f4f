"""GPUs that an admin has taken out of service: a file each, named by UUID, kept over a reboot."""

import errno
import json
import os
import time

from gpuclaim.base import files
from gpuclaim.base.paths import PERSISTENT_FOLDER
from gpuclaim.base.text import printable

FOLDER = f"{PERSISTENT_FOLDER}/drains"
VERSION = 1
MAX_REASON = 500


def read() -> dict[str, str]:
    """Returns the reasons by UUID. A file that cannot be read still drains its GPU."""
    with files.explained("read", FOLDER):
        names = files.list_folder(FOLDER)
    reasons = {}
    for name in (name for name in names if "." not in name):  # A draft has a dot.
        try:
            stored = json.loads(files.read_bytes(f"{FOLDER}/{name}"))
            reasons[name] = describe(stored["user"], stored["reason"])
        except (OSError, ValueError, LookupError, TypeError):
            reasons[name] = "drained"
    return reasons


def describe(user: str, reason: str) -> str:
    return printable(f"drained by {user}: {reason}")


def prepare() -> None:
    """Makes the folder, and raises StateError unless this user can write in it."""
    with files.explained("write in", FOLDER, "are you root?"):
        for folder in (PERSISTENT_FOLDER, FOLDER):
            files.make_folder(folder)
        if not os.access(FOLDER, os.W_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))


def add(uuid: str, reason: str, user: str) -> None:
    record = {"version": VERSION, "reason": reason, "user": user, "time": time.time()}
    prepare()
    with files.explained("write in", FOLDER):
        files.replace(f"{FOLDER}/{uuid}", json.dumps(record) + "\n", durably=True)


def remove(uuid: str) -> None:
    with files.explained("write in", FOLDER, "are you root?"):
        os.unlink(f"{FOLDER}/{uuid}")
