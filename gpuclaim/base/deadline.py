"""A point in time that several steps must share."""

import contextlib
import time
from collections.abc import Iterator


class Deadline:
    """The moment `seconds` from now, on the monotonic clock."""

    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds

    @property
    def left(self) -> float:
        """Returns the seconds that remain, or 0 once the deadline has passed."""
        return max(0.0, self._end - time.monotonic())

    def within(self, seconds: float) -> "Deadline":
        """Returns the earlier of this deadline and `seconds` from now."""
        return Deadline(min(seconds, self.left))

    def pause(self, seconds: float) -> bool:
        """Sleeps for `seconds` or until the deadline. Returns False if it had already passed."""
        left = self.left
        time.sleep(min(seconds, left))
        return left > 0

    @contextlib.contextmanager
    def not_counting(self) -> Iterator[None]:
        """Extends the deadline by the time that the block takes."""
        began = time.monotonic()
        try:
            yield
        finally:
            self._end += time.monotonic() - began
