"""What our callbacks share: a schedule, step numbers, and the guard that lets training go on."""

import os
import time
import warnings
from pathlib import Path
from typing import Any

import keras

from kerasdebug.arguments import whole_number
from kerasdebug.callbacks import terminal
from kerasdebug.callbacks.guard import Guarded
from kerasdebug.callbacks.schedule import Schedule
from kerasdebug.callbacks.tap import Moment, Tap
from kerasdebug.checker.sides import ReferenceFailed
from kerasdebug.errors import KerasDebugWarning, UsageError
from kerasdebug.events.folders import prepare_log_dir
from kerasdebug.events.remote.spool import finish_uploads


class WatchingCallback(Guarded, keras.callbacks.Callback):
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

    def on_train_begin(self, logs: Any = None) -> None:
        # Kept, because on JAX each use of `self.model` copies the whole state back.
        self._trainer = self.model
        self._folder: Path = prepare_log_dir(self.log_dir)
        self._begin()
        self._origin = self._initial_step
        self._has_trained = False
        self._warned = set()
        self._warnings: list[str] = []
        self._schedule.reset()
        self._tap = Tap.join(self._trainer, _Observer(self), self.params or {})

    def _begin(self) -> None:
        """Reset the state of one `fit`, and check what can be checked without a batch."""
        raise NotImplementedError

    def _look(self, step: int, moment: Moment) -> None:
        raise NotImplementedError

    def _finish(self, step: int) -> None:
        raise NotImplementedError

    def _say(self, text: str) -> None:
        has_bar = (self.params or {}).get("verbose") in (1, "auto")
        terminal.say(text, over_bar=has_bar and self._tap.is_mid_epoch)

    def _warn(self, message: str) -> None:
        self._warnings.append(message)

    def _may_raise(self, error: UsageError) -> bool:
        return not self._has_trained and not isinstance(error, ReferenceFailed)


class _Observer:
    """A callback as the tap sees it."""

    def __init__(self, callback: WatchingCallback) -> None:
        self._callback = callback

    def is_due(self, trained: int) -> bool:
        callback = self._callback
        return callback._schedule.is_due((callback._origin or 0) + trained, time.monotonic())

    def before_step(self, moment: Moment) -> None:
        callback, start = self._callback, time.monotonic()
        if callback._origin is None:
            callback._origin = moment.origin
        step = callback._origin + moment.trained
        callback._look(step, moment)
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
            callback._finish(callback._origin + trained)
            self.after_step()
            finish_uploads(callback._folder)
