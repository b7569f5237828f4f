"""File operations that are safe for root, and cheap enough for a hook."""

import contextlib
import os
import stat
from collections.abc import Iterator

from gpuclaim.base.errors import RequestError, StateError

MAX_READ = 16 << 20


@contextlib.contextmanager
def explained(action: str, path: str, remedy: str = "", precise: bool = False) -> Iterator[None]:
    """Turns an OSError into "cannot ACTION PATH: cause; REMEDY". `precise` names the very file."""
    try:
        yield
    except OSError as error:
        cause = f"cannot {action} {(precise and error.filename) or path}: {error.strerror}"
        raise StateError(f"{cause}; {remedy}" if remedy else cause) from None


@contextlib.contextmanager
def opened(path: str) -> Iterator[int]:
    """A descriptor for reading. It follows no final link and never waits for a pipe."""
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        yield fd
    finally:
        os.close(fd)


def read_bytes(path: str, limit: int = MAX_READ) -> bytes:
    content = b""
    with opened(path) as fd:
        while chunk := os.read(fd, min(1 << 16, limit - len(content))):
            content += chunk
    return content


def read_text(path: str, limit: int = MAX_READ) -> str:
    return read_bytes(path, limit).decode(errors="replace")


def absolute(path: str) -> str:
    try:
        return os.path.abspath(path)
    except FileNotFoundError:
        raise RequestError("the working folder has been deleted; change to another") from None


def create(path: str, mode: int = 0o644) -> int:
    """A descriptor of a new file that has exactly `mode`, whatever the umask."""
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode)
    os.fchmod(fd, mode)
    return fd


def write_all(fd: int, text: str) -> None:
    rest = text.encode()
    while rest:
        rest = rest[os.write(fd, rest) :]


def append(path: str, text: str) -> None:
    fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        write_all(fd, text)
    finally:
        os.close(fd)


def append_line(path: str, line: str, mode: int) -> None:
    """Opens the file anew, so it may be rotated. A torn line before this one stays on its own."""
    fd = os.open(path, os.O_RDWR | os.O_APPEND | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, mode)
    try:
        torn = (size := os.fstat(fd).st_size) and os.pread(fd, 1, size - 1) != b"\n"
        write_all(fd, "\n" * bool(torn) + line + "\n")
    finally:
        os.close(fd)


def make_folder(path: str) -> None:
    """A new one is readable by everyone, whatever the umask."""
    with contextlib.suppress(FileExistsError):
        os.mkdir(path, 0o755)
        os.chmod(path, 0o755)


def replace(path: str, text: str, durably: bool = False) -> None:
    """Readers see the old content or the new, never a part."""
    draft = f"{path}.{os.getpid()}.draft"
    remove(draft)
    fd = create(draft)
    try:
        write_all(fd, text)
        if durably:
            os.fsync(fd)
        os.rename(draft, path)
    except OSError:
        remove(draft)
        raise
    finally:
        os.close(fd)


def remove(path: str) -> bool:
    """False if the file was missing, or is not ours to remove."""
    with contextlib.suppress(OSError):
        os.unlink(path)
        return True
    return False


def list_folder(path: str) -> list[str]:
    try:
        return os.listdir(path)
    except FileNotFoundError:
        return []


def is_protected(status: os.stat_result) -> bool:
    """Whether an ordinary user, other than this process's own, is kept from changing the file."""
    return status.st_uid in (0, os.geteuid()) and not status.st_mode & stat.S_IWOTH


def resolve_protected(path: str) -> str | None:
    """The real path, if no ordinary user can have chosen what it leads to."""
    real = part = os.path.realpath(path)
    try:
        while is_protected(os.stat(part)):
            if part == "/":
                return real
            part = os.path.dirname(part)
    except OSError:
        pass
    return None
