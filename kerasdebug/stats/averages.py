"""Moving averages of losses."""

import math
from collections import deque
from dataclasses import dataclass, field

# What is added to a float32 total is known to 1% only if it is at least this share of it.
_LEAST_SHARE = 100 * 2.0**-24
RECENT_STEPS = 100


@dataclass
class MovingAverage:
    """An exponential average, debiased: its first value is the first loss, not a tenth of it.

    Attributes:
        recent: The last values that it took in.
    """

    decay: float
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=RECENT_STEPS))
    _total: float = 0.0
    _weight: float = 0.0

    def add(self, value: float) -> None:
        """Take in a value. NaN and Inf are passed over, since they would never fade."""
        if math.isfinite(value):
            self.recent.append(value)
            self._total = self.decay * self._total + (1 - self.decay) * value
            self._weight = self.decay * self._weight + (1 - self.decay)

    @property
    def value(self) -> float:
        return self._total / self._weight if self._weight else math.nan


@dataclass
class RunningMean:
    """Follows a mean that is kept as a total and a count, to recover what each step added."""

    _total: float = 0.0
    _count: float = 0.0

    def advance(self, total: float, count: float) -> float | None:
        """The mean of what was added since the last call, or None if that can't be told.

        The total is a float32. After a huge loss it no longer moves, until the epoch ends.
        """
        added, weight = total - self._total, count - self._count
        self._total, self._count = total, count
        is_resolved = math.isfinite(added) and abs(added) >= _LEAST_SHARE * abs(total)
        return added / weight if weight > 0 and is_resolved else None
