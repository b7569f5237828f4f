"""Locks on whole files, which belong to the open file description.

They conflict with lockf's locks. Unlike those, children inherit them, and closing another
descriptor of the same file does not drop them.
"""

import fcntl
import os
import struct

_FLOCK = struct.Struct("hhqqi0q")


def _whole_file(kind: int) -> bytes:
    """Returns a `struct flock` of that kind which covers the whole file."""
    return _FLOCK.pack(kind, os.SEEK_SET, 0, 0, 0)


def take(fd: int, exclusive: bool) -> None:
    """Locks the file, or raises BlockingIOError at once if another lock is in the way."""
    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _whole_file(fcntl.F_WRLCK if exclusive else fcntl.F_RDLCK))


def has_writer(fd: int) -> bool:
    """Returns whether someone else has the exclusive lock.

    Shared locks do not count, because anyone who can read a file can take one.
    """
    answer = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _whole_file(fcntl.F_RDLCK))
    return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)


def wait_for_writer(fd: int) -> None:
    """Waits until nobody else has the exclusive lock, and takes a shared one."""
    fcntl.fcntl(fd, fcntl.F_OFD_SETLKW, _whole_file(fcntl.F_RDLCK))


def drop(fd: int) -> None:
    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _whole_file(fcntl.F_UNLCK))
