"""Makes every worker follow the chief's schedule, without an exchange at most steps."""

import math

from kerasdebug.callbacks.schedule import Schedule
from kerasdebug.distributed.team import Team


class SharedSchedule:
    """Whenever the workers ask, the chief says how many steps will pass before they ask again.

    In both methods, `trained` is the number of batches that this `fit` has trained on.
    """

    def __init__(self, schedule: Schedule, team: Team) -> None:
        self._schedule, self._team = schedule, team
        self._ask_at = 0
        self._last_asked: tuple[int, float] | None = None

    def should_ask(self, trained: int) -> bool:
        """Return whether to call `is_due` now. Every worker gets the same answer on its own."""
        return trained >= self._ask_at and not self._team.is_lost

    def is_due(self, trained: int, step: int, now: float, is_reserved: bool) -> bool:
        """Ask the chief, and return whether this step is due. Every worker must call this."""
        trained_then, time_then = self._last_asked or (trained, now)
        steps_since = trained - trained_then
        step_secs = (now - time_then) / steps_since if steps_since > 0 else math.inf
        own_wait = self._schedule.steps_to_wait(step, now, step_secs)
        wait = self._team.gather(max(own_wait, 1) if is_reserved else own_wait)[0]
        self._ask_at, self._last_asked = trained + wait, (trained, now)
        return wait == 0
