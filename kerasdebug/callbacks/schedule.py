"""Decides which steps are due. It is told the step and the time, and reads no clock."""

import math
import numbers

from kerasdebug.arguments import whole_number
from kerasdebug.errors import UsageError

# A check that fails this many times in a row is given up, since each try may compile for minutes.
MAX_FAILURES = 3
_TIME_SHARE = 0.05
# The first check also compiles. Until a second one is timed, it is taken to cost this share of it.
_SECOND_CHECK_SHARE = 0.25
_MAX_STEPS_TO_WAIT = 500


class Schedule:
    """Makes a step due every so many steps or seconds, or as often as fits in 5% of the time.

    The first step is always due. The 5% count its check, and keep room for the one that ends a run.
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
        """Start over, so that the next step is due."""
        self._next_step = 0
        self._next_time = -math.inf
        self._paid_until: float | None = None

    def is_due(self, step: int, now: float) -> bool:
        """Return whether this step, which begins at the time `now`, is due."""
        return step >= self._next_step and now >= self._next_time

    def steps_to_wait(self, step: int, now: float, step_secs: float) -> int:
        """Return how many steps to wait before asking again, or 0 if this step is due."""
        if self.is_due(step, now):
            return 0
        # Wait for only half of the time that is left, since steps may become slower.
        timed = max(self._next_time - now, 0) / 2 / step_secs if step_secs > 0 else 0
        return max(self._next_step - step, int(min(timed, _MAX_STEPS_TO_WAIT)), 1)

    def mark_done(self, step: int, now: float, cost: float = 0.0) -> None:
        """Note that this step's check ended at the time `now`, and took `cost` seconds."""
        if self._every_steps is not None:
            # A threshold, because steps may come in groups that jump over a multiple.
            self._next_step = (step // self._every_steps + 1) * self._every_steps
        elif self._every_secs is not None:
            self._next_time = now + self._every_secs
        else:
            expected = cost
            if self._paid_until is None:
                self._paid_until, expected = now - cost, _SECOND_CHECK_SHARE * cost
            # A check is paid for once training has run for 20 times its cost. The next one waits
            # until it and the closing check are paid for too, since the run may end at any step.
            self._paid_until += cost + cost / _TIME_SHARE
            self._next_time = self._paid_until + 2 * expected / _TIME_SHARE
