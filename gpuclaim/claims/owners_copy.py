"""Each user's own copy of their lines of history, in their home, which login hosts have too.

Each host writes a file of its own, since NFS would mix up the lines of several. A home may hang, be
full or be closed to root. So the user writes it, and nothing waits for that.
"""

import contextlib
import os
import pwd

from gpuclaim import config
from gpuclaim.base import children, files

FOLDER = ".local/state/gpuclaim/usage"
# A file of 1 MB is renamed, and so takes the place of the one before.
_SCRIPT = """
umask 077 && mkdir -p "${1%/*}" || exit
[ -z "$(find "$1" -size +1000k 2>/dev/null)" ] || mv -f "$1" "$1.1"
printf '%s\\n' "$2" >>"$1"
"""


def add(user: str | None, line: str) -> None:
    with contextlib.suppress(OSError, KeyError):
        entry = pwd.getpwnam(user or "")
        if os.geteuid() not in (0, entry.pw_uid) or not config.load_leniently()[0].record_usage:
            return
        identity = [f"--reuid={entry.pw_uid}", f"--regid={entry.pw_gid}", "--init-groups"]
        path = f"{entry.pw_dir}/{FOLDER}/{os.uname().nodename}.jsonl"
        write = [
            "setpriv",
            *(() if os.geteuid() else identity),
            "sh",
            "-c",
            _SCRIPT,
            "sh",
            path,
            line,
        ]
        # The first shell ends at once, so that a long-lived caller is left with no child.
        command = ["/bin/sh", "-c", 'cd / && timeout -s KILL 60 "$@" &', "sh", *write]
        os.waitpid(children.spawn(command, {"PATH": files.SYSTEM_PATH}, (None, None, None)), 0)
