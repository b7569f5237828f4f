"""Divides a job's `setup` into its commands, so that the script can check each one's status.

`set -e` alone would go on after `source env/bin/activate && cd data` had failed halfway.
"""

import re
import subprocess
from collections.abc import Sequence

MAX_LINES = 1000


def commands(lines: Sequence[str]) -> tuple[str, ...]:
    """Returns each command whole, though it may have several lines. Raises ValueError."""
    pieces = re.findall(r"[^;\n]*[;\n]", "".join(f"{line}\n" for line in lines))
    if len(pieces) > MAX_LINES:
        raise ValueError(f"it has over {MAX_LINES} lines; put them in a file, and `source` that")
    found, unfinished = [], ""
    for piece in pieces:
        unfinished += piece
        if not _syntax_error(unfinished):
            found.append(unfinished[:-1].strip())
            unfinished = ""
    if unfinished:
        raise ValueError(f"bash cannot read {unfinished.strip()!r}; check its quotes and brackets")
    return tuple(filter(None, found))


def _syntax_error(text: str) -> bool:
    """Whether the text is no complete command. With -n, bash runs nothing."""
    checked = subprocess.run(
        ["/bin/bash", "-n", "-O", "extglob"],
        input=f"{{ :\n{text}}}\n",
        env={},
        capture_output=True,
        errors="surrogateescape",
        check=False,
    )
    return bool(checked.returncode or checked.stderr)
