"""Starts and stops gpuclaim's own background processes and threads."""

import contextlib
import os
import select
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence

from gpuclaim.base.deadline import Deadline

_PACKAGE_PARENT = os.path.abspath(os.path.join(__file__, "../../.."))
_LONGEST_POLL = 2**31 - 1
# Grid Engine can set the stack limit, and so each thread's default stack, to all of h_vmem.
_STACK_SIZE = 1 << 20
RESETTABLE_SIGNALS = frozenset(range(1, 32)) - {signal.SIGKILL, signal.SIGSTOP}


def spawn(
    command: Sequence[str], environment: Mapping[str, str], streams: Sequence[int | None]
) -> int:
    """Starts a program in a session of its own, and returns its pid.

    `streams` become its descriptors 0, 1 and 2, with None for /dev/null. It does not inherit the
    signals that a hook script ignores.
    """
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
    """Returns the command that runs a module of gpuclaim's, finding packages as we do here."""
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


def wait_readable(fd: int, deadline: Deadline) -> bool:
    """Waits until there is something to read. Returns False if the time runs out first."""
    poll = select.poll()
    poll.register(fd, select.POLLIN)
    return bool(poll.poll(min(deadline.left * 1000, _LONGEST_POLL)))


def start_thread(task: Callable[[], object]) -> threading.Thread:
    """Runs the task in the background, for no longer than the process lives."""
    threading.stack_size(_STACK_SIZE)
    (thread := threading.Thread(target=task, daemon=True)).start()
    return thread


def run_threads(task: Callable[[int], None], numbers: Iterable[int]) -> None:
    """Runs `task(number)` for all the numbers at once, and waits for them."""
    threading.stack_size(_STACK_SIZE)
    threads = [threading.Thread(target=task, args=(number,)) for number in numbers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
