"""`profile_steps`: decides when a trace begins and ends, and tells what it shows."""

import contextlib
import math
import threading
from collections.abc import Callable, Mapping
from typing import Any

import keras

from kerasdebug.arguments import whole_number
from kerasdebug.callbacks.dispatcher import FinishedStep
from kerasdebug.callbacks.fit_exit import if_fit_raises
from kerasdebug.capture.backend import Function
from kerasdebug.capture.calls import Call
from kerasdebug.errors import UsageError
from kerasdebug.events import times
from kerasdebug.events.summary_log import SummaryLog
from kerasdebug.profiling.layers import layer_times
from kerasdebug.profiling.profilers import PROFILERS
from kerasdebug.profiling.recording import Recording
from kerasdebug.profiling.scopes import LayerScope
from kerasdebug.profiling.trace import read_operations

_NOTABLE_SHARE = 0.2


def checked_window(steps: Any) -> tuple[int, int] | None:
    if steps is None:
        return None
    first = last = None
    if isinstance(steps, tuple | list) and len(steps) == 2:
        with contextlib.suppress(UsageError):
            first, last = (whole_number(step, "profile_steps", least=0) for step in steps)
    if first is None or last is None or first > last:
        raise UsageError(
            f"profile_steps={steps!r} must be the first and the last step to record, "
            "such as (10, 20)."
        )
    if (backend := keras.backend.backend()) not in PROFILERS:
        raise UsageError(
            f"profile_steps= is not supported on the {backend} backend, only on "
            f"{' and '.join(PROFILERS)}. Leave it out, and use {backend}'s own profiler."
        )
    return first, last


class ProfileWindow:
    """Records one trace in one `fit`. To the tap, it is a `ReservedSteps`.

    Args:
        steps: The first and the last step to record.
        initial_step: The number of the `fit`'s first step, if the user gave one.
        say: Prints a line.
        guard: Turns a failure into a warning that begins with these words.
    """

    def __init__(
        self,
        steps: tuple[int, int],
        initial_step: int | None,
        model: Any,
        log: SummaryLog,
        say: Callable[[str], None],
        guard: Callable[[str], contextlib.AbstractContextManager[None]],
    ) -> None:
        self._steps, self._initial_step = steps, initial_step
        self._model, self._log, self._say, self._guard = model, log, say, guard
        self._profiler = PROFILERS[keras.backend.backend()]()
        self._rows: list[LayerScope] = []
        self._origin = self._step = self._size = 0
        self._has_tried = False
        self._sizes: dict[int, int] = {}
        self._recording: Recording | None = None
        self._watching = contextlib.ExitStack()
        self._ending = threading.Lock()

    def learn(self, calls: Mapping[str, Call]) -> None:
        """Take the rows from a dry step."""
        for call in calls.values():
            is_layer = isinstance(call.operation, keras.layers.Layer)
            scope = call.operation.name if is_layer else type(call.operation).__name__
            self._rows.append(LayerScope(call.name, call.parent, scope, is_layer))

    def takes(self, trained: int, origin: int, size: int) -> bool:
        first, last = self._steps
        self._origin = origin if self._initial_step is None else self._initial_step
        self._step, self._size = self._origin + trained, size
        # A fit's first call compiles, and is always logged. A window in it gets the next one.
        if not self._has_tried and trained and self._origin <= last and first < self._step + size:
            self._has_tried = True
            with self._guard(f"No trace is recorded from step {self._step}"):
                self._begin()
        return self._recording is not None

    def _begin(self) -> None:
        folder = self._log.written_folder()
        with contextlib.ExitStack() as undo:
            undo.enter_context(if_fit_raises(self._abandon))
            self._recording = Recording(self._profiler, folder)
            self._watching = undo.pop_all()

    def run(self, call: Function, *arguments: Any) -> Any:
        try:
            with self._profiler.mark(self._step):
                return call(*arguments)
        except BaseException as error:
            if not self._profiler.is_end_of_data(error):
                self._abandon()
            raise

    def follow(self, outcome: FinishedStep) -> None:
        if self._recording is None:
            return
        if math.isfinite(outcome.loss):
            self._sizes[self._step] = len(outcome.batches) or self._size
        else:  # The search for the NaN is about to begin, and must stay out of the trace.
            self._end()

    def after_step(self) -> None:
        if self._step + self._sizes.get(self._step, 0) > self._steps[1]:
            self._end()

    def finish(self) -> None:
        self._end()
        if not self._has_tried:
            self._say(
                f"no trace was recorded: profile_steps={self._steps} holds no step of this fit, "
                f"which began at step {self._origin}, other than its first."
            )

    def _take_recording(self) -> Recording | None:
        with self._ending:
            recording, self._recording = self._recording, None
            self._watching.close()
        return recording

    def _abandon(self) -> None:
        """Keep what was recorded, and let the user's exception be the only one."""
        if recording := self._take_recording():
            with contextlib.suppress(Exception), recording.stopped():
                pass

    def _end(self) -> None:
        if (recording := self._take_recording()) is None:
            return
        with self._guard("The trace could not be stored"), recording.stopped() as trace:
            if not self._sizes:
                self._say(f"the trace ended at step {self._step}, before it held a whole step.")
                return
            first, last = min(self._sizes), max(x + n - 1 for x, n in self._sizes.items())
            found = times.LayerTimes(first, last, note="The trace could not be read.")
            with self._guard("The trace is stored, but the layers' times could not be read"):
                numbered = self._profiler.numbers_scopes
                operations = read_operations(trace)
                found = layer_times(operations, self._sizes, self._rows, numbered, self._why())
            self._log.add(last, lambda: [times.encode(found)])
            self._say(f"steps {first} to {last} are in the Profile tab. {_verdict(found)}")

    def _why(self) -> str:
        """Why no operation may carry a layer's name."""
        if not self._rows:
            return "There are no times per layer, because the model's layers could not be watched."
        if self._model.run_eagerly or not (
            self._model.jit_compile or self._profiler.numbers_scopes
        ):
            return (
                "There are no times per layer, because eager operations carry no layer's name. "
                "Compile the model without run_eagerly=True or, on JAX, jit_compile=False."
            )
        remedy = (
            "Compile the model with jit_compile=False."
            if self._profiler.numbers_scopes
            else "Older releases of Keras and JAX never do."
        )
        return (
            "There are no times per layer, because the compiler left no layer's name in the "
            f"trace. {remedy}"
        )


def _verdict(found: times.LayerTimes) -> str:
    if found.note:
        return found.note
    phases = found.forward, found.backward
    totals = {row: sum(phase.get(row, 0) for phase in phases) for row in {*phases[0], *phases[1]}}
    slowest = max(totals, key=totals.__getitem__)
    total = sum(totals.values()) + found.other + found.unnamed
    text = (
        f"The slowest layer is {slowest}: {totals[slowest] * 1e3:.3g} ms a step, or "
        f"{totals[slowest] / total:.0%} of all operations' time."
    )
    if found.unnamed > _NOTABLE_SHARE * total:
        text += f" The compiler left no name on {found.unnamed / total:.0%} of that time."
    return text
