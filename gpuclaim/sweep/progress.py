"""Shows how far a sweep has come: a bar on a terminal, and otherwise only why it waits."""

import contextlib
import logging
from collections.abc import Callable, Iterator

from rich import progress as bars
from rich.console import Console

from gpuclaim.sweep.here import Progress


@contextlib.contextmanager
def display() -> Iterator[Callable[[Progress], None]]:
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
        running = f"{now.running} running" if now.running else "waiting" if now.waiting_for else ""
        bar.update(task, total=now.total, completed=now.finished, description=running)
        if now.waiting_for not in ("", said):
            logging.getLogger("gpuclaim").warning("gpuclaim: waiting: %s", said := now.waiting_for)

    with bar if console.is_terminal else contextlib.nullcontext():
        yield report
