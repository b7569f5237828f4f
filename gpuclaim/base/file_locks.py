"""Open-file-description locks. They conflict with lockf's, but children inherit them, and closing
another descriptor of the same file does not drop them."""

import fcntl
import os
import struct

_FLOCK = struct.Struct("hhqqi0q")


def _whole_file(kind: int) -> bytes:
    return _FLOCK.pack(kind, os.SEEK_SET, 0, 0, 0)


def take(fd: int, exclusive: bool) -> None:
    """Raises BlockingIOError rather than wait."""
    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _whole_file(fcntl.F_WRLCK if exclusive else fcntl.F_RDLCK))


def has_writer(fd: int) -> bool:
    """Shared locks do not count: anyone who can read a file can take one."""
    answer = fcntl.fcntl(fd, fcntl.F_OFD_GETLK, _whole_file(fcntl.F_RDLCK))
    return bool(_FLOCK.unpack(answer)[0] != fcntl.F_UNLCK)


def wait_for_writer(fd: int) -> None:
    """Returns once nobody has the exclusive lock."""
    fcntl.fcntl(fd, fcntl.F_OFD_SETLKW, _whole_file(fcntl.F_RDLCK))


def drop(fd: int) -> None:
    fcntl.fcntl(fd, fcntl.F_OFD_SETLK, _whole_file(fcntl.F_UNLCK))
