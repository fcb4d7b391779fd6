"""Decides which steps are due. It is told the step and the time, and reads no clock."""

import math
import numbers

from kerasdebug.arguments import whole_number
from kerasdebug.errors import UsageError

# What fails this often in a row is given up, since each try may compile for minutes.
MAX_FAILURES = 3
_TIME_SHARE = 0.05
# The first run also compiles. Until a second is timed, take it to cost this share of the first.
_LATER_RUN_GUESS = 0.1
_LONGEST_GUESS = 500


class Schedule:
    """Every so many steps or seconds, or else as often as fits in 5% of the training time.

    The first step is always due.
    """

    def __init__(self, every_steps: int | None = None, every_secs: float | None = None) -> None:
        if every_steps is not None and every_secs is not None:
            raise UsageError("Give every_steps or every_secs, not both.")
        self._every_steps = whole_number(every_steps, "every_steps", least=1)
        is_time = isinstance(every_secs, numbers.Real) and not isinstance(every_secs, bool)
        if every_secs is not None and not (is_time and 0 < every_secs < math.inf):
            raise UsageError(f"every_secs={every_secs!r} must be a positive number of seconds.")
        self._every_secs = every_secs
        self.reset()

    def reset(self) -> None:
        self._next_step = 0
        self._next_time = -math.inf
        self._paid_until: float | None = None

    def is_due(self, step: int, now: float) -> bool:
        return step >= self._next_step and now >= self._next_time

    def steps_to_wait(self, step: int, now: float, pace: float) -> int:
        """How long to wait before asking again, at `pace` seconds a step. 0 if this one is due."""
        if self.is_due(step, now):
            return 0
        # Half of the time that is left, since the pace changes.
        timed = max(self._next_time - now, 0) / 2 / pace if pace > 0 else 0
        return max(self._next_step - step, int(min(timed, _LONGEST_GUESS)), 1)

    def mark_done(self, step: int, now: float, cost: float = 0.0) -> None:
        """Note a run that ended at `now` and took `cost` seconds."""
        if self._every_steps is not None:
            # A threshold, because steps may come in groups that jump over a multiple.
            self._next_step = (step // self._every_steps + 1) * self._every_steps
        elif self._every_secs is not None:
            self._next_time = now + self._every_secs
        elif self._paid_until is None:
            self._paid_until = now
            self._next_time = now + _LATER_RUN_GUESS * cost / _TIME_SHARE
        else:
            # Training pays for each run before it starts, and makes up for one that ran over.
            self._paid_until = max(now, self._paid_until + cost + cost / _TIME_SHARE)
            self._next_time = self._paid_until + cost / _TIME_SHARE
