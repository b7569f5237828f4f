"""How a prolog's time is shared out."""

from gpuclaim.base.deadline import Deadline
from gpuclaim.config import Config

# The rest is kept for saying what went wrong.
_SHARE_FOR_WORK = 0.8
# One step that hangs must leave time for the others.
_STEP_SHARE_OF_WHOLE, _STEP_SHARE_OF_REST = 0.5, 0.75
_SHARE_FOR_LAST_TRY = 0.25


class Budget:
    """The deadlines of a prolog that has to be over by `end`."""

    def __init__(self, config: Config, end: Deadline) -> None:
        self._config, self.end = config, end
        self.work = end.within(_SHARE_FOR_WORK * end.left)

    def step(self) -> Deadline:
        """Returns the deadline for one question to the scheduler or the driver."""
        most = _STEP_SHARE_OF_WHOLE * self._config.deadline
        return self.work.within(min(most, _STEP_SHARE_OF_REST * self.work.left))

    def retries(self) -> Deadline:
        """Returns until when it is worth trying again."""
        last_try = _SHARE_FOR_LAST_TRY * self._config.deadline
        return Deadline(min(self._config.wait, self.work.left - last_try))
