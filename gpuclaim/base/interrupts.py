"""Keeps Ctrl-C from coming between starting something and taking note of it."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

_REQUESTS_TO_STOP = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def postponed() -> Iterator[None]:
    """Delays Python's handlers of SIGINT, SIGTERM and SIGHUP until the block ends.

    A second Ctrl-C runs them at once. Blocking the signals would not do: children would inherit
    that, and other threads would still get them.
    """
    handlers: dict[int, Callable[[int, FrameType | None], object]] = {}
    asked = False

    def note(number: int, frame: FrameType | None) -> None:
        nonlocal asked
        pending.callback(handlers[number], number, frame)
        if asked and number == signal.SIGINT:
            undo.close()
        asked = True

    with contextlib.ExitStack() as undo:
        pending = undo.enter_context(contextlib.ExitStack())
        if threading.current_thread() is threading.main_thread():
            for number in _REQUESTS_TO_STOP:
                # What Python takes for the default may be a library's handler, set from C.
                handler = signal.getsignal(number)
                if callable(handler):
                    handlers[number] = handler
                    undo.callback(signal.signal, number, handler)
                    signal.signal(number, note)
        yield


def raise_on_any_request_to_stop() -> None:
    """Makes SIGTERM and SIGHUP raise KeyboardInterrupt, as Ctrl-C does.

    After the first request only Ctrl-C raises again, because a hang-up can come twice. A signal
    that is ignored stays so.
    """
    asked = False

    def stop(number: int, _: object) -> None:
        nonlocal asked
        if not asked or number == signal.SIGINT:
            asked = True
            raise KeyboardInterrupt

    for number in _REQUESTS_TO_STOP:
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, stop)
