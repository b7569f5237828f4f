"""Shows how far a sweep has come: a bar on a terminal, and otherwise only why it waits."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from rich import progress as bars
from rich.console import Console

from gpuclaim.sweep.dispatcher import Progress


@contextlib.contextmanager
def display() -> Iterator[Callable[[Progress], None]]:
    """Gives the function to which a sweep reports its progress."""
    console = Console(stderr=True)
    columns = (
        bars.BarColumn(),
        bars.MofNCompleteColumn(),
        "{task.description}",
        bars.TimeElapsedColumn(),
    )
    bar = bars.Progress(*columns, console=console, transient=True, redirect_stdout=False)
    task, said = bar.add_task(""), ""

    def report(now: Progress) -> None:
        nonlocal said
        idle = "waiting" if now.waiting_for else ""
        running = f"{now.running} running" if now.running else idle
        bar.update(task, total=now.total, completed=now.finished, description=running)
        if now.waiting_for not in ("", said):
            said = now.waiting_for
            logging.getLogger("gpuclaim").warning("gpuclaim: waiting: %s", said)

    with bar if console.is_terminal else contextlib.nullcontext():
        yield report
