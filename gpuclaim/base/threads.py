"""Threads for calls that may never return."""

import threading
from collections.abc import Callable, Iterable

# Grid Engine can set the stack limit, and so each thread's default stack, to all of h_vmem.
_STACK_SIZE = 1 << 20


def start(task: Callable[[], object]) -> None:
    """Runs the task in the background, for no longer than the process lives."""
    threading.stack_size(_STACK_SIZE)
    threading.Thread(target=task, daemon=True).start()


def run_each(task: Callable[[int], None], numbers: Iterable[int]) -> None:
    """Runs `task(number)` for all the numbers at once, and waits for them."""
    threading.stack_size(_STACK_SIZE)
    threads = [threading.Thread(target=task, args=(number,)) for number in numbers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
