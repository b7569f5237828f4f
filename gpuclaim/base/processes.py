"""Processes, as /proc shows them."""

import contextlib
import os
import pwd
import signal
import time
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from gpuclaim.base import files
from gpuclaim.base.deadline import Deadline
from gpuclaim.base.text import printable


class ProcessId(NamedTuple):
    """A pid with its start time, which a later user of that pid will not share."""

    pid: int
    start: int

    def alive(self) -> bool:
        """Returns whether the process runs. One that this user may not see counts as alive."""
        if process := Process.find(self.pid):
            return process.id == self and not process.ended
        try:
            os.kill(self.pid, 0)
        except PermissionError:
            return True
        except (ProcessLookupError, OverflowError):
            pass
        return False

    def kill(self, number: int = signal.SIGKILL) -> None:
        """Sends the signal if that is allowed, and never to a later user of the pid."""
        with contextlib.suppress(OSError), contextlib.ExitStack() as cleanup:
            try:
                handle = os.pidfd_open(self.pid)
                cleanup.callback(os.close, handle)
            except (AttributeError, OSError):  # Before Linux 5.3.
                handle = None
            process = Process.find(self.pid)
            if not process or process.id != self:
                return
            if handle is None:
                os.kill(self.pid, number)
            else:
                signal.pidfd_send_signal(handle, number)

    def wait_until_gone(self, deadline: Deadline, longest_pause: float = 0.02) -> None:
        """Waits until the process has ended or the deadline has passed."""
        pause = 0.0005
        while self.alive() and deadline.pause(pause):
            pause = min(2 * pause, longest_pause)

    def sleep_until_gone(self) -> None:
        """Waits for as long as it takes, at no cost where the kernel can announce the end."""
        from gpuclaim.base import children

        forever = Deadline(float("inf"))
        # Before Linux 5.3 it cannot.
        with contextlib.suppress(AttributeError, OSError), open(os.pidfd_open(self.pid)) as handle:
            while self.alive() and not children.wait_readable(handle.fileno(), forever):
                pass
        self.wait_until_gone(forever, longest_pause=0.2)


class Process(NamedTuple):
    """A process as /proc/PID/stat showed it. Its other details are read when they are asked for."""

    id: ProcessId
    name: str
    parent: int
    state: str
    threads: int

    @staticmethod
    def find(pid: int) -> "Process | None":
        """Returns the process with that pid, or None if there is none that this user may see."""
        # The name is the process's own text, and may hold brackets and spaces.
        head, _, tail = _read(pid, "stat").rpartition(")")
        fields = tail.split()
        if len(fields) < 20:
            return None
        name = head.partition("(")[2]
        identity = ProcessId(pid, int(fields[19]))
        return Process(identity, name, int(fields[1]), fields[0], int(fields[17]))

    @property
    def ended(self) -> bool:
        # A zombie's other threads may still have the GPU open.
        return self.state in "ZX" and self.threads <= 1

    @property
    def age(self) -> float:
        """Returns the seconds since the process started."""
        return time.clock_gettime(time.CLOCK_BOOTTIME) - self.id.start / os.sysconf("SC_CLK_TCK")

    @property
    def executable(self) -> str:
        """Returns the program's path, or "". A script's `name` is its own, not its shell's."""
        with contextlib.suppress(OSError):
            return os.readlink(f"/proc/{self.id.pid}/exe")
        return ""

    @property
    def uid(self) -> int | None:
        """Returns the real user id, or None if it cannot be read."""
        return next(iter(self._status("Uid")), None)

    @property
    def groups(self) -> list[int]:
        """Returns the supplementary group ids."""
        return self._status("Groups")

    def _status(self, key: str) -> list[int]:
        """Returns the numbers on one line of /proc/PID/status."""
        line = _read(self.id.pid, "status").partition(f"\n{key}:")[2].partition("\n")[0]
        return [int(word) for word in line.split()]

    def read(self, name: str) -> str:
        """Returns the text of /proc/PID/NAME, or "" if it cannot be read."""
        return _read(self.id.pid, name)

    def environment(self) -> dict[str, str]:
        entries = (entry.partition("=") for entry in self.read("environ").split("\0"))
        return {name: value for name, _, value in entries if name}

    def children(self) -> list["Process"]:
        """Returns the children of its main thread, also those that have ended and await it."""
        listing = f"task/{self.id.pid}/children"
        is_listed = os.path.exists(f"/proc/{self.id.pid}/{listing}")  # It is a kernel's option.
        found = map(Process.find, map(int, self.read(listing).split()) if is_listed else pids())
        return [process for process in found if process and process.parent == self.id.pid]

    def ancestors(self) -> Iterator["Process"]:
        """Yields the parent, then its parent, and so on."""
        process = Process.find(self.parent)
        while process:
            yield process
            process = Process.find(process.parent)


def _read(pid: int, name: str) -> str:
    # Not files.read_text, which takes twice as long. This may run for thousands of processes.
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def current() -> Process:
    process = Process.find(os.getpid())
    if not process:
        raise OSError("/proc is not mounted")
    return process


def find_in_any_namespace(identity: ProcessId) -> Process | None:
    """Returns the process that knows itself by this id. In a container, it has another pid."""
    if (process := Process.find(identity.pid)) and process.id == identity:
        return process
    same_start = (
        p for p in mentioning("stat", f" {identity.start} ") if p.id.start == identity.start
    )
    return next((p for p in same_start if p._status("NSpid")[-1:] == [identity.pid]), None)


def is_descendant(pid: int) -> bool:
    process = Process.find(pid)
    return bool(process and any(parent.id.pid == os.getpid() for parent in process.ancestors()))


def by_parent() -> dict[int, list[Process]]:
    """Returns the running children of each process, by its pid."""
    children: dict[int, list[Process]] = {}
    for process in running():
        children.setdefault(process.parent, []).append(process)
    return children


def with_descendants(heads: Collection[ProcessId]) -> list[ProcessId]:
    """Returns these processes, and all that run below them."""
    children, found = by_parent() if heads else {}, list(heads)
    for each in found:
        found += (child.id for child in children.pop(each.pid, ()) if child.id not in heads)
    return found


def kill_all(doomed: Sequence[ProcessId], deadline: Deadline) -> None:
    """Kills the processes, and waits until they have gone or the deadline has passed."""
    for process in doomed:
        process.kill()
    for process in doomed:
        process.wait_until_gone(deadline)


def kill_and_describe(doomed: Sequence[ProcessId], deadline: Deadline) -> dict[int, str]:
    """Kills the processes. Returns a description of each one that has ended, by pid."""
    described = {process: describe(process.pid) for process in doomed}
    kill_all(doomed, deadline)
    return {process.pid: text for process, text in described.items() if not process.alive()}


def running() -> Iterator[Process]:
    """Yields every process that this user may see and that has not ended."""
    return among(pids())


def pids() -> list[int]:
    return [int(entry) for entry in os.listdir("/proc") if entry.isdigit()]


def among(candidates: Iterable[int]) -> Iterator[Process]:
    """Yields the processes with these pids that have not ended."""
    return (process for process in map(Process.find, candidates) if process and not process.ended)


def read_each(name: str) -> Iterator[tuple[int, str]]:
    """Yields each pid with its /proc/PID/NAME. This is the quick way to search a busy node."""
    return ((pid, _read(pid, name)) for pid in pids())


def mentioning(name: str, text: str) -> Iterator[Process]:
    """Yields the running processes that have the text in /proc/PID/NAME."""
    return among(pid for pid, content in read_each(name) if text in content)


def others_are_hidden() -> bool:
    """Returns whether /proc hides other users' processes from this one, as hidepid does."""
    return Process.find(1) is None


def boot_id() -> str:
    return files.read_text("/proc/sys/kernel/random/boot_id").strip()


def boot_time() -> float:
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME)


def user_name(uid: int) -> str:
    """Returns the user's name, or the uid as text if it has none."""
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def owner_name(process: Process) -> str | None:
    uid = process.uid
    return None if uid is None else user_name(uid)


def describe(pid: int) -> str:
    """Returns a description for messages, such as "pid 4242 (python, bob)"."""
    process = Process.find(pid)
    if not process:
        return f"pid {pid} (ended, or not visible from here)"
    return printable(f"pid {pid} ({process.name}, {owner_name(process)})")
