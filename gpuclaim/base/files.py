"""File operations that are safe for root, and cheap enough for a hook."""

import contextlib
import errno
import os
import stat
from collections.abc import Iterator
from typing import BinaryIO

from gpuclaim.base.errors import RequestError, StateError

MAX_READ = 16 << 20
SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
SHARE_STATE = "set XDG_STATE_HOME to a folder of yours that the nodes share"


@contextlib.contextmanager
def explained(action: str, path: str, remedy: str = "", precise: bool = False) -> Iterator[None]:
    """Turns an OSError into "cannot ACTION PATH: cause; REMEDY". `precise` names the very file."""
    try:
        yield
    except OSError as error:
        cause = f"cannot {action} {(precise and error.filename) or path}: {error.strerror}"
        raise StateError(cause, remedy) from None


@contextlib.contextmanager
def opened(path: str, follow: bool = False) -> Iterator[int]:
    """Gives a descriptor for reading. It never waits for a pipe, nor follows a link unless told."""
    fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK | (0 if follow else os.O_NOFOLLOW))
    try:
        yield fd
    finally:
        os.close(fd)


def read_bytes(path: str, limit: int = MAX_READ, follow: bool = False) -> bytes:
    content = bytearray()
    with opened(path, follow) as fd:
        while chunk := os.read(fd, min(1 << 16, limit - len(content))):
            content += chunk
    return bytes(content)


def read_text(path: str, limit: int = MAX_READ) -> str:
    return read_bytes(path, limit).decode(errors="replace")


def read_or_empty(path: str) -> str:
    """Returns text that os.fsencode turns into the same bytes. An unreadable file is empty."""
    with contextlib.suppress(OSError):
        return os.fsdecode(read_bytes(path, follow=True))
    return ""


def read_tail(path: str, most_bytes: int, start: int = 0) -> str:
    """Returns the end of a log, but nothing from before `start`. An unreadable one is empty."""
    with contextlib.suppress(OSError), opened(path, follow=True) as fd:
        end = os.pread(fd, most_bytes, max(start, os.fstat(fd).st_size - most_bytes))
        return end.decode(errors="replace")
    return ""


def absolute(path: str) -> str:
    """Returns the absolute path, or raises RequestError if the working folder has gone."""
    try:
        return os.path.abspath(path)
    except FileNotFoundError:
        raise RequestError("the working folder has been deleted; change to another") from None


def create(path: str, mode: int = 0o644) -> int:
    """Creates a file with exactly `mode`, whatever the umask, and returns its descriptor."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
    os.fchmod(fd, mode)
    return fd


def write_all(fd: int, text: str) -> None:
    rest = text.encode()
    while rest:
        rest = rest[os.write(fd, rest) :]


def append(path: str, text: str) -> None:
    """Adds the text to a file that exists."""
    fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        write_all(fd, text)
    finally:
        os.close(fd)


def append_line(path: str, line: str, mode: int) -> None:
    """Adds a line to a log, which may be rotated. A full disk leaves no part of it there.

    A torn line before it stays on its own.
    """
    fd = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, mode)
    try:
        size = os.fstat(fd).st_size
        torn = size > 0 and os.pread(fd, 1, size - 1) != b"\n"
        content = (f"\n{line}\n" if torn else f"{line}\n").encode()
        if (written := os.write(fd, content)) < len(content):
            os.ftruncate(fd, os.lseek(fd, 0, os.SEEK_CUR) - written)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    finally:
        os.close(fd)


def make_folder(path: str) -> None:
    """Makes the folder if it is missing, readable by everyone whatever the umask."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, 0o755)
        os.chmod(path, 0o755)


def state_folder(name: str) -> str:
    """Returns where this user's own files of that kind belong."""
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return absolute(f"{state}/gpuclaim/{name}")


def make_private_folder(path: str) -> None:
    """Makes the folder and its parents, where they are missing, for this user alone."""
    if not os.path.exists(path):
        make_private_folder(os.path.dirname(path))
        with contextlib.suppress(FileExistsError):
            os.mkdir(path, 0o700)
            os.chmod(path, 0o700)
    elif os.geteuid() == 0 and os.stat(path).st_uid:  # sudo may have kept another user's HOME.
        raise PermissionError(0, "it is another user's")


@contextlib.contextmanager
def replacing(path: str, mode: int | None = None, durably: bool = False) -> Iterator[BinaryIO]:
    """Gives a new file, which takes the place of `path` if the block succeeds.

    Readers see the old content or the new, never a part. Without a `mode`, the umask decides.
    """
    folder, name = os.path.split(path)
    # Processes on several hosts may share the folder, so a pid would not be unique.
    draft = os.path.join(folder, f".{name[:50]}.{os.urandom(8).hex()}.draft")
    try:
        with open(draft, "xb") as file:
            if mode is not None:
                os.fchmod(file.fileno(), mode)
            yield file
            if durably:
                file.flush()
                os.fsync(file.fileno())
        os.replace(draft, path)
    except BaseException:
        remove(draft)
        raise


def replace(path: str, text: str, mode: int | None = 0o644, durably: bool = False) -> None:
    """Writes the text as `replacing` does. By default, everyone can read the file."""
    with replacing(path, mode, durably) as file:
        file.write(text.encode())


def store(path: str, text: str | None) -> None:
    """Writes one of the installer's files, so that it outlasts a crash. With no text, it goes."""
    with explained("change", path, "are you root?"):
        if text:
            replace(path, text, durably=True)
        elif os.path.exists(path):
            os.unlink(path)


def remove(path: str) -> bool:
    """Removes the file. Returns False if it was missing, or is not ours to remove."""
    with contextlib.suppress(OSError):
        os.unlink(path)
        return True
    return False


def list_folder(path: str) -> list[str]:
    """Returns the names in the folder, or none if it is missing."""
    try:
        return os.listdir(path)
    except FileNotFoundError:
        return []


def path_of_errors() -> str | None:
    """Returns the path of this process's standard error, if that is a file or a terminal."""
    with contextlib.suppress(OSError):
        if os.isatty(2) or stat.S_ISREG(os.fstat(2).st_mode):
            return os.readlink("/proc/self/fd/2")
    return None


def is_still_at(fd: int, path: str) -> bool:
    """Whether the open file has been neither deleted nor replaced."""
    with contextlib.suppress(OSError):
        return os.path.samestat(os.fstat(fd), os.lstat(path))
    return False


def is_protected(status: os.stat_result) -> bool:
    """Whether an ordinary user, other than this process's own, is kept from changing the file."""
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & stat.S_IWOTH


def resolve_protected(path: str) -> str | None:
    """Returns the real path, if no ordinary user can have chosen what it leads to."""
    real = part = os.path.realpath(path)
    try:
        while is_protected(os.stat(part)):
            if part == "/":
                return real
            part = os.path.dirname(part)
    except OSError:
        pass
    return None
