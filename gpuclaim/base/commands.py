"""Runs other programs, always with a deadline. Importing subprocess would slow every hook."""

import contextlib
import os
import select
import signal
import sys
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from gpuclaim.base.deadline import Deadline
from gpuclaim.base.errors import GpuClaimError, SchedulerError

SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_PACKAGE_PARENT = os.path.abspath(os.path.join(__file__, "../../.."))
_LONGEST_POLL = 2**31 - 1
RESETTABLE_SIGNALS = frozenset(range(1, 32)) - {signal.SIGKILL, signal.SIGSTOP}


class Result(NamedTuple):
    status: int
    output: bytes
    errors: str


def spawn(
    command: Sequence[str], environment: Mapping[str, str], streams: Sequence[int | None]
) -> int:
    """Starts a program in a session of its own, with `streams` (None: /dev/null) as 0, 1 and 2."""
    actions = [
        (os.POSIX_SPAWN_OPEN, number, os.devnull, os.O_RDWR, 0)
        if source is None
        else (os.POSIX_SPAWN_DUP2, source, number)
        for number, source in enumerate(streams)
    ]
    return os.posix_spawn(
        command[0],
        list(command),
        environment,
        file_actions=actions,
        setsid=True,
        setsigmask=(),
        setsigdef=RESETTABLE_SIGNALS,
    )


def module_command(module: str, *arguments: str) -> list[str]:
    """Runs one of gpuclaim's modules in a new interpreter that finds packages as this one does."""
    if sys.flags.isolated:
        return [sys.executable, "-I", "-m", module, *arguments]
    # This program may have found its packages in the user's home or on PYTHONPATH. Its own
    # folder is left out, since a user's file there could shadow a standard module.
    folders = [os.path.abspath(folder) for folder in sys.path[1:]] + [_PACKAGE_PARENT]
    program = f"import sys, runpy; sys.path[:] = {folders!r}; sys.argv.pop(0); "
    program += "runpy.run_module(sys.argv[0], run_name='__main__')"
    return [sys.executable, "-I", "-c", program, module, *arguments]


def close_other_descriptors() -> None:
    """Closes all but 0, 1 and 2. An inherited pipe would keep its reader waiting."""
    for name in os.listdir("/proc/self/fd"):
        if int(name) > 2:
            os.closerange(int(name), int(name) + 1)


def kill_group(leader: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def wait_readable(descriptors: Sequence[int], deadline: Deadline) -> list[int]:
    """Those with something to read, or none once the time is up."""
    poll = select.poll()
    for fd in descriptors:
        poll.register(fd, select.POLLIN)
    return [fd for fd, _ in poll.poll(min(deadline.left * 1000, _LONGEST_POLL))]


def run(
    command: Sequence[str],
    environment: Mapping[str, str],
    deadline: Deadline,
    failure: type[GpuClaimError] = SchedulerError,
    name: str = "",
    cancel: int | None = None,
) -> Result:
    """Kills the program at the deadline, on Ctrl-C, or once `cancel` has something to read."""
    allowed = deadline.left
    (output, output_end), (errors, errors_end) = os.pipe(), os.pipe()
    received = {output: bytearray(), errors: bytearray()}
    unfinished, pid = [output, errors], None
    try:
        try:
            pid = spawn(command, environment, (None, output_end, errors_end))
        except OSError as error:
            raise failure(f"cannot run {command[0]}: {error.strerror}") from None
        finally:
            os.close(output_end)
            os.close(errors_end)
        while unfinished:
            ready = wait_readable(unfinished if cancel is None else [*unfinished, cancel], deadline)
            if not ready or cancel in ready:
                raise failure(f"`{name or ' '.join(command)}` gave no answer in {allowed:.0f} s")
            for fd in ready:
                if chunk := os.read(fd, 1 << 16):
                    received[fd] += chunk
                else:
                    unfinished.remove(fd)
        status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
        return Result(status, bytes(received[output]), received[errors].decode(errors="replace"))
    finally:
        os.close(output)
        os.close(errors)
        if pid and unfinished:
            kill_group(pid)
            os.waitpid(pid, os.WNOHANG)
