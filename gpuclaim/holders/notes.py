"""What a holder has to say. Its standard error is a file of the ledger, which reaches the log."""

import contextlib
import os
import sys
import time

from gpuclaim.claims.folder import MAX_PART_SIZE

_INTERVAL = 1.0


def write(text: str) -> None:
    with contextlib.suppress(OSError):
        print(text, file=sys.stderr, flush=True)


def keep_short() -> None:
    """Cuts the file back whenever it has grown, so that no library fills the ledger's file system.

    A limit on file size would also cut short every other file that a back end writes.
    """
    while True:
        if os.fstat(2).st_size > MAX_PART_SIZE:
            os.ftruncate(2, MAX_PART_SIZE)
        time.sleep(_INTERVAL)
