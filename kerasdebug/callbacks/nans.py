"""Connects a `NanWatch` to the tap."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from kerasdebug.callbacks.tap import Moment, Outcome
from kerasdebug.capture.backend import Backend
from kerasdebug.nans.watch import NanWatch
from kerasdebug.stats.findings import Finding


class NanObserver:
    """Has the tap open the steps at which the watch needs a checkpoint, or can't see the batch.

    Args:
        origin: Gives the number of this `fit`'s first step, once that has begun.
        guard: Turns a failure into a warning.
        tell: Gets a finding, and the step after which it was made.
    """

    def __init__(
        self,
        backend: Backend,
        model: Any,
        max_bytes: int | None,
        origin: Callable[[], int],
        guard: Callable[[], AbstractContextManager[None]],
        tell: Callable[[Finding, int], None],
    ) -> None:
        self.watch = NanWatch(backend, model, max_bytes)
        self._backend, self._model = backend, model
        self._origin, self._guard, self._tell = origin, guard, tell
        self._is_logged = self._begins_epoch = self._is_blind = False
        self._step_secs = 0.0

    def begin_epoch(self) -> None:
        self._begins_epoch = True

    def before_logged_step(self, step: int, moment: Moment) -> None:
        self._is_logged = True
        self._prepare(step, moment, renews=True)

    def is_due(self, trained: int) -> bool:
        tape = self.watch.tape
        needs_batch = self._is_blind and tape.can_open(self._step_secs)
        return not self.watch.is_done and (self._begins_epoch or needs_batch or tape.is_due())

    def before_step(self, moment: Moment) -> None:
        if not self._is_logged:
            self._prepare(self._origin() + moment.trained, moment, self.watch.tape.is_due())

    def _prepare(self, step: int, moment: Moment, renews: bool) -> None:
        if not self.watch.is_done:
            with self._guard():
                self.watch.note_rates(moment.state)
                if renews:
                    self.watch.before_step(step, moment.batch, moment.state)

    def follow(self, outcome: Outcome) -> None:
        """Runs at every step."""
        watch, step = self.watch, self._origin() + outcome.trained
        self._is_logged = self._begins_epoch = False
        if watch.is_done:
            return
        watch.after_step(step, outcome.glimpse, outcome.batches, outcome.loss)
        if not outcome.batches:
            self._is_blind = not outcome.glimpse.items
        self._step_secs = outcome.seconds
        if watch.is_alarmed:
            with self._guard():
                self._investigate(step, self._backend.state_in(self._model, outcome.result))

    def after_step(self) -> None:
        pass

    def after_fit(self, trained: int) -> None:
        pass

    def finish(self, step: int) -> None:
        """The last steps may have spoilt a weight that no loss has shown yet."""
        if not self.watch.is_done:
            with self._guard():
                self.watch.check_scale({})
                if self.watch.tape.spoilt({}):
                    self.watch.suspect("weights")
                if self.watch.is_alarmed:
                    self._investigate(step - 1, {})
        self.watch.end()

    def _investigate(self, step: int, state: Any) -> None:
        if finding := self.watch.investigate(step, state):
            self._tell(finding, step)
