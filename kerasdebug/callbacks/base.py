"""What our callbacks share: a schedule, step numbers, and the guard that lets training go on."""

import contextlib
import os
import time
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import keras

from kerasdebug.arguments import whole_number
from kerasdebug.callbacks import terminal
from kerasdebug.callbacks.dispatcher import StepDispatcher, UpcomingStep
from kerasdebug.callbacks.guard import FailureGuard
from kerasdebug.callbacks.replicas import DriftDetector
from kerasdebug.callbacks.schedule import Schedule
from kerasdebug.callbacks.shared_schedule import SharedSchedule
from kerasdebug.capture.backend import load_backend
from kerasdebug.capture.calls import Tensor
from kerasdebug.checker.sides import ReferenceFailed
from kerasdebug.distributed.engine import engine_of
from kerasdebug.distributed.team import WorkerFailed
from kerasdebug.errors import KerasDebugWarning, UsageError
from kerasdebug.events.folders import prepare_log_dir
from kerasdebug.events.remote.spool import finish_uploads


class WatchingCallback(FailureGuard, keras.callbacks.Callback):
    """A callback that looks at the steps that are due."""

    def __init__(
        self, log_dir: str | os.PathLike[str], schedule: Schedule, initial_step: int | None
    ) -> None:
        super().__init__()
        if not isinstance(log_dir, str | os.PathLike):
            raise UsageError(f"log_dir={log_dir!r} must be a string or a Path.")
        self.log_dir = log_dir
        self._schedule = schedule
        self._initial_step = whole_number(initial_step, "initial_step", least=0)
        self._setting_names: list[str] = []

    def __getstate__(self) -> dict[str, Any]:
        """Return what a copy or a pickle holds: the settings, and nothing of an earlier `fit`."""
        settings = {name: vars(self)[name] for name in self._setting_names or vars(self)}
        return settings | vars(keras.callbacks.Callback())

    def on_train_begin(self, logs: Any = None) -> None:
        self._setting_names = self._setting_names or list(vars(self))
        # SavedCall, because on JAX each use of `self.model` copies the whole state back.
        self._trainer = self.model
        self._engine = engine_of(load_backend(), self._trainer)
        self._team = team = self._engine.team
        self._origin = self._initial_step
        self._has_trained = False
        self._warned = set()
        self._warnings: list[str] = []
        team.call_the_roll(type(self).__name__)
        with team.together(lambda error: True):
            team.require_same(self._shared_settings())
            self._folder = prepare_log_dir(self.log_dir) if team.is_chief else None
            self._begin()
        self._schedule.reset()
        self._tap = StepDispatcher.join(self._trainer, _CallbackObserver(self), self.params or {})
        self._drift = DriftDetector.of(self._tap)
        self._drift.keep_in(self._folder)

    def _shared_settings(self) -> Mapping[str, Any]:
        """What must be the same on every worker, for them to meet at the same points."""
        raise NotImplementedError

    def _begin(self) -> None:
        """Reset the state of one `fit`, and check what can be checked without a batch."""
        raise NotImplementedError

    def _look(self, step: int, moment: UpcomingStep) -> None:
        raise NotImplementedError

    def _finish(self, step: int) -> None:
        raise NotImplementedError

    def _say(self, text: str) -> None:
        has_bar = (self.params or {}).get("verbose") in (1, "auto")
        if self._team.is_chief:
            terminal.say(text, over_bar=has_bar and self._tap.is_mid_epoch)

    @contextlib.contextmanager
    def _together(self, topic: str, what: str) -> Iterator[None]:
        """A guard for a block with exchanges: a failure on one worker ends it on all."""
        with self._guard(topic, what):
            try:
                with self._team.together(self._is_fatal):
                    yield
            except WorkerFailed as error:
                self._warn_once(topic, f"{what}: {str(error).rstrip('.')}. Training goes on.")

    def _is_fatal(self, error: Exception) -> bool:
        return isinstance(error, UsageError) and self._may_raise(error)

    def _watch_replicas(self, trained: int, step: int, state: Mapping[int, Tensor]) -> None:
        if not self._engine.has_replicas:
            return
        with self._together("drift", f"The replicas could not be compared at step {step}"):
            if finding := self._drift.look(self._engine, self._trainer, state, trained, step):
                self._say(str(finding))
        with self._guard("store", "The replicas' drift could not be stored"):
            self._drift.store()

    def _warn(self, message: str) -> None:
        self._warnings.append(message)

    def _may_raise(self, error: UsageError) -> bool:
        return not self._has_trained and not isinstance(error, ReferenceFailed)


class _CallbackObserver:
    """A callback as the tap sees it."""

    def __init__(self, callback: WatchingCallback) -> None:
        self._callback = callback
        self._agreement = SharedSchedule(callback._schedule, callback._team)

    def is_due(self, trained: int, is_held: bool) -> bool:
        callback = self._callback
        step = (callback._origin or 0) + trained
        if callback._team.is_alone:
            return not is_held and callback._schedule.is_due(step, time.monotonic())
        if self._agreement.may_be_due(trained):
            with callback._guard("team", f"Nothing is watched from step {step} on"):
                return self._agreement.is_due(trained, step, time.monotonic(), is_held)
        return False

    def before_step(self, moment: UpcomingStep) -> None:
        callback, start = self._callback, time.monotonic()
        if callback._origin is None:
            callback._origin = moment.origin
        step = callback._origin + moment.trained
        # A bad argument that only one worker meets must raise on all.
        with contextlib.suppress(WorkerFailed), callback._team.together(callback._is_fatal):
            callback._look(step, moment)
            callback._watch_replicas(moment.trained, step, moment.state)
        now = time.monotonic()
        callback._schedule.mark_done(step, now, now - start)

    def after_step(self) -> None:
        # Warnings wait for the step: if the model can't run at all, Keras's error says it better.
        callback = self._callback
        callback._has_trained = True
        while callback._warnings:
            warnings.warn(callback._warnings.pop(0), KerasDebugWarning, stacklevel=2)

    def after_fit(self, trained: int) -> None:
        callback = self._callback
        if callback._has_trained and callback._origin is not None:
            callback._watch_replicas(trained, callback._origin + trained, {})
            callback._finish(callback._origin + trained)
            self.after_step()
            if callback._folder:
                finish_uploads(callback._folder)
