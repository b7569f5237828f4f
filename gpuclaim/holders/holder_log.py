"""A holder's messages. Its standard error is a file in the ledger, which is later logged."""

import contextlib
import os
import sys
import time

from gpuclaim.claims.folder import MAX_PART_SIZE

_INTERVAL = 1.0


def write(text: str) -> None:
    """Adds a line to the log, unless that fails."""
    with contextlib.suppress(OSError):
        print(text, file=sys.stderr, flush=True)


def keep_short() -> None:
    """Keeps cutting the log back to its limit, and never returns.

    A noisy library could otherwise fill the ledger's file system. A limit on file size would also
    cut short every other file that a back end writes.
    """
    while True:
        if os.fstat(2).st_size > MAX_PART_SIZE:
            os.ftruncate(2, MAX_PART_SIZE)
        time.sleep(_INTERVAL)
