"""Keeps Ctrl-C from coming between starting something and taking note of it."""

import contextlib
import signal
import threading
from collections.abc import Iterator

_REQUESTS_TO_STOP = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """A request to stop takes effect after the block. A second one takes effect at once.

    Blocking the signals would not do: children would inherit that, and other threads get them.
    """
    asked = False

    def note(number: int, _: object) -> None:
        nonlocal asked
        pending.callback(signal.raise_signal, number)
        if asked:
            undo.close()
        asked = True

    with contextlib.ExitStack() as undo:
        pending = undo.enter_context(contextlib.ExitStack())
        if threading.current_thread() is threading.main_thread():
            for number in _REQUESTS_TO_STOP:
                if (handler := signal.getsignal(number)) not in (None, signal.SIG_IGN):
                    undo.callback(signal.signal, number, handler)
                    signal.signal(number, note)
        yield
