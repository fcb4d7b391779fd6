"""Lets the chief's schedule decide for every worker, without a word at most steps."""

import math

from kerasdebug.callbacks.schedule import Schedule
from kerasdebug.distributed.team import Team


class SharedSchedule:
    """Whenever the workers ask, the chief says how many steps will pass before they ask again."""

    def __init__(self, schedule: Schedule, team: Team) -> None:
        self._schedule, self._team = schedule, team
        self._ask_at = 0
        self._asked: tuple[int, float] | None = None

    def may_be_due(self, trained: int) -> bool:
        """The same on every worker, and free."""
        return trained >= self._ask_at and not self._team.is_lost

    def is_due(self, trained: int, step: int, now: float, is_held: bool) -> bool:
        """For a step that `may_be_due`, after this `fit` has `trained` so many batches."""
        then, since = self._asked or (trained, now)
        pace = (now - since) / (trained - then) if trained > then else math.inf
        ours = self._schedule.steps_to_wait(step, now, pace)
        wait = self._team.gather(max(ours, 1) if is_held else ours)[0]
        self._ask_at, self._asked = trained + wait, (trained, now)
        return wait == 0
