"""Connects a `NanDetector` to the tap."""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

from kerasdebug.callbacks.dispatcher import FinishedStep, UpcomingStep
from kerasdebug.capture.backend import Backend
from kerasdebug.distributed.engine import Engine
from kerasdebug.nans.detector import NanDetector
from kerasdebug.stats.findings import Finding


class NanObserver:
    """Has the tap open the steps at which the watch needs a checkpoint, or can't see the batch.

    Args:
        origin: Gives the number of this `fit`'s first step, once that has begun.
        guard: Turns a failure into a warning.
        together: Likewise, for a block in which the workers exchange what they found.
        tell: Gets a finding, and the step after which it was made.
    """

    def __init__(
        self,
        backend: Backend,
        engine: Engine,
        model: Any,
        max_bytes: int | None,
        origin: Callable[[], int],
        guard: Callable[[], AbstractContextManager[None]],
        together: Callable[[], AbstractContextManager[None]],
        tell: Callable[[Finding, int], None],
    ) -> None:
        self.watch = NanDetector(backend, engine, model, max_bytes)
        self._backend, self._engine, self._model = backend, engine, model
        self._origin, self._guard, self._together, self._tell = origin, guard, together, tell
        self._is_logged = self._begins_epoch = self._is_blind = self._has_lost = False
        self._found: Finding | None = None
        self._step_secs = 0.0

    def begin_epoch(self) -> None:
        self._begins_epoch = True

    def before_logged_step(self, step: int, moment: UpcomingStep) -> None:
        self._is_logged = True
        self._prepare(step, moment, renews=True)

    def is_due(self, trained: int, is_held: bool) -> bool:
        if is_held or not self._engine.team.is_alone:  # Each worker would open other steps.
            return False
        tape = self.watch.tape
        needs_batch = self._is_blind and tape.can_open(self._step_secs)
        return not self.watch.is_done and (self._begins_epoch or needs_batch or tape.is_due())

    def before_step(self, moment: UpcomingStep) -> None:
        if not self._is_logged:
            self._prepare(self._origin() + moment.trained, moment, self.watch.tape.is_due())

    def _prepare(self, step: int, moment: UpcomingStep, renews: bool) -> None:
        if not self.watch.is_done:
            with self._guard(), self._engine.apart():
                self.watch.note_rates(moment.state)
                if renews:
                    self.watch.before_step(step, moment.batch, moment.state)

    def follow(self, outcome: FinishedStep) -> None:
        """Runs at every step."""
        watch, step = self.watch, self._origin() + outcome.trained
        # Every worker sees the same loss, so they all confer at the same steps.
        is_lost = not math.isfinite(outcome.loss)
        confers = self._is_logged or (is_lost and not self._has_lost)
        self._is_logged = self._begins_epoch = False
        self._has_lost |= is_lost
        if not watch.is_done:
            watch.after_step(step, outcome.glimpse, outcome.batches, outcome.loss)
            self._is_blind = not outcome.glimpse.items
            self._step_secs = outcome.seconds
        if watch.is_alarmed and not watch.is_done:
            with self._guard(), self._engine.apart():
                state = self._backend.state_in(self._model, outcome.result)
                self._found = watch.investigate(step, state)
        if self._found if self._engine.team.is_alone else confers:
            self._confer(step)

    def after_step(self) -> None:
        pass

    def after_fit(self, trained: int) -> None:
        pass

    def finish(self, step: int) -> None:
        """The last steps may have spoilt a weight that no loss has shown yet."""
        if not self.watch.is_done:
            with self._guard(), self._engine.apart():
                self.watch.check_scale({})
                if self.watch.tape.spoilt({}):
                    self.watch.suspect("weights")
                if self.watch.is_alarmed:
                    self._found = self.watch.investigate(step - 1, {})
        self._confer(step - 1)
        self.watch.end()

    def _confer(self, step: int) -> None:
        """Only the worker whose share began it can tell the place. The others find "nan"."""
        team, ours, self._found = self._engine.team, self._found, None
        with self._together():
            everyone = team.gather(ours, Finding)
            found = [(x, name) for x, name in zip(everyone, team.names, strict=True) if x]
            if found:
                first, name = min(found, key=lambda each: (each[0].kind == "nan", each[0].step))
                if first.kind != "nan" and any(x != first for x in everyone):
                    first = replace(
                        first, evidence=f"{first.evidence} The batch is {name}'s share."
                    )
                self.watch.end()
                self._tell(first, step)
