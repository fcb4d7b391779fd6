"""Shows a `NanDetector` the steps of a `fit`, and shares its finding among the workers."""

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
    """A `StepObserver` that asks for a step when the detector needs a checkpoint or the batch.

    Args:
        backend: The running backend.
        engine: How the training is distributed.
        model: The model that trains.
        max_bytes: The callback's `replay_bytes`.
        first_step: Returns the number of this `fit`'s first step, once that step has begun.
        guard: Returns a context that turns a failure into a warning.
        guard_all_workers: The same, for a block in which the workers exchange their findings.
        on_finding: Is called with a finding, and the step after which it was made.

    Attributes:
        detector: Notices the NaN, and finds where it began.
    """

    def __init__(
        self,
        backend: Backend,
        engine: Engine,
        model: Any,
        max_bytes: int | None,
        first_step: Callable[[], int],
        guard: Callable[[], AbstractContextManager[None]],
        guard_all_workers: Callable[[], AbstractContextManager[None]],
        on_finding: Callable[[Finding, int], None],
    ) -> None:
        self.detector = NanDetector(backend, engine, model, max_bytes)
        self._backend, self._engine, self._model = backend, engine, model
        self._first_step, self._on_finding = first_step, on_finding
        self._guard, self._guard_all_workers = guard, guard_all_workers
        self._is_logged_step = self._begins_epoch = self._has_seen_nan_loss = False
        self._are_batches_hidden = False  # Older Keras fetches them inside TensorFlow's graph.
        self._finding: Finding | None = None
        self._step_secs = 0.0

    def begin_epoch(self) -> None:
        """Ask for the next step, since a callback may have changed the learning rate."""
        self._begins_epoch = True

    def before_logged_step(self, step: int, upcoming: UpcomingStep) -> None:
        """Take a checkpoint before a step that `SummaryCallback` logs."""
        self._is_logged_step = True
        self._prepare(step, upcoming, takes_checkpoint=True)

    def is_due(self, trained: int, is_reserved: bool) -> bool:
        # This depends on timing, so several workers would each choose different steps.
        if is_reserved or not self._engine.team.is_alone or self.detector.is_done:
            return False
        recent = self.detector.recent_steps
        needs_batch = self._are_batches_hidden and recent.can_take_each_batch(self._step_secs)
        return self._begins_epoch or needs_batch or recent.needs_checkpoint()

    def before_step(self, upcoming: UpcomingStep) -> None:
        if not self._is_logged_step:
            step = self._first_step() + upcoming.trained
            self._prepare(step, upcoming, self.detector.recent_steps.needs_checkpoint())

    def _prepare(self, step: int, upcoming: UpcomingStep, takes_checkpoint: bool) -> None:
        if not self.detector.is_done:
            with self._guard(), self._engine.apart():
                self.detector.note_learning_rates(upcoming.state)
                if takes_checkpoint:
                    self.detector.before_step(step, upcoming.batch, upcoming.state)

    def on_step_end(self, finished: FinishedStep) -> None:
        """Keep every step's batches, and search for the NaN's origin if there is a sign of one."""
        detector, step = self.detector, self._first_step() + finished.trained
        # Every worker sees the same loss, so they all exchange findings at the same steps.
        is_nan_loss = not math.isfinite(finished.loss)
        workers_exchange = self._is_logged_step or (is_nan_loss and not self._has_seen_nan_loss)
        self._is_logged_step = self._begins_epoch = False
        self._has_seen_nan_loss |= is_nan_loss
        if not detector.is_done:
            detector.after_step(step, finished.fetched, finished.batches, finished.loss)
            self._are_batches_hidden = not finished.fetched.items
            self._step_secs = finished.seconds
        if detector.has_suspicion and not detector.is_done:
            with self._guard(), self._engine.apart():
                state = self._backend.state_in(self._model, finished.result)
                self._finding = detector.investigate(step, state)
        if self._finding if self._engine.team.is_alone else workers_exchange:
            self._share_finding(step)

    def after_step(self) -> None:
        pass

    def after_fit(self, trained: int) -> None:
        pass

    def finish(self, step: int) -> None:
        """Check the final weights: the last update may have made a NaN that no loss has shown."""
        if not self.detector.is_done:
            with self._guard(), self._engine.apart():
                self.detector.check_loss_scale({})
                if self.detector.recent_steps.nonfinite_weights({}):
                    self.detector.suspect("weights")
                if self.detector.has_suspicion:
                    self._finding = self.detector.investigate(step - 1, {})
        self._share_finding(step - 1)
        self.detector.stop()

    def _share_finding(self, step: int) -> None:
        """Report the most exact of the workers' findings.

        Only the worker in whose share of the batch the NaN began can name the place. The findings
        of the others have the general kind "nan".
        """
        team, own, self._finding = self._engine.team, self._finding, None
        with self._guard_all_workers():
            everyone = team.gather(own, Finding)
            found = [(x, worker) for x, worker in zip(everyone, team.names, strict=True) if x]
            if found:
                best, worker = min(found, key=lambda each: (each[0].kind == "nan", each[0].step))
                if best.kind != "nan" and any(x != best for x in everyone):
                    evidence = f"{best.evidence} The batch is {worker}'s share."
                    best = replace(best, evidence=evidence)
                self.detector.stop()
                self._on_finding(best, step)
