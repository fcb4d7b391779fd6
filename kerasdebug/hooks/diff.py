"""`DiffHook`: compares a target with the reference while a session trains."""

import os
from collections.abc import Iterable
from typing import Any

from kerasdebug.arguments import positive_tolerance, whole_number
from kerasdebug.callbacks import terminal
from kerasdebug.callbacks.console import ConsoleReporter
from kerasdebug.callbacks.schedule import Schedule
from kerasdebug.diff.judging.causes import RAISES
from kerasdebug.diff.names import as_patterns
from kerasdebug.diff.report import Report
from kerasdebug.diff.selection import IndexSelection
from kerasdebug.errors import UsageError
from kerasdebug.events.writer import LazyTimeline
from kerasdebug.hooks.base import WatchingHook
from kerasdebug.sessions.checker import SessionChecker
from kerasdebug.sessions.forward import Forward
from kerasdebug.sessions.losses import find_losses
from kerasdebug.sessions.places import parse_target, place_in
from kerasdebug.sessions.runs import Capture, Run, Values
from kerasdebug.sessions.summaries import graph_tensors


class DiffHook(WatchingHook[SessionChecker]):
    """Finds the operation that gives other numbers on a target, and the step.

    Example:
        hook = DiffHook("logs", target="xla")
        with tf.compat.v1.train.MonitoredTrainingSession(hooks=[hook]) as session:
            session.run(train_op)  # tensorboard --logdir logs

    It checks the first step, the steps that are due, and the final weights, against
    "cpu+eager+float32".

    Args:
        log_dir: Where the timeline goes, under `diff/`.
        target: Words such as "gpu+xla+mixed_float16". Parts left out are the session's first
            accelerator or else its CPU, "graph", and each operation's own dtype.
        every_steps: Check every so many steps.
        every_secs: Check every so many seconds. With neither, as often as fits in 5% of the time.
        loss: The tensor, or list of tensors, where the forward pass ends. The default is what
            the run minimizes.
        tolerance: Multiplies every limit.
        keep_float32: Globs of the operations or scopes that run in float32 whatever the precision.
        tensors: The rows whose values are stored, as in "0-9,faults". These are training data:
            None stores none.
        max_bytes: The most that stored values may take.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] = "logs",
        *,
        target: str | None = None,
        every_steps: int | None = None,
        every_secs: float | None = None,
        loss: Any = None,
        tolerance: float = 1.0,
        keep_float32: str | Iterable[str] = (),
        tensors: str | None = "0-9,faults",
        max_bytes: int = 10**9,
    ) -> None:
        self._losses = [] if loss is None else graph_tensors(loss, "loss")
        super().__init__(log_dir, Schedule(every_steps, every_secs), self._losses)
        self._target = parse_target(target)
        self._tolerance = positive_tolerance(tolerance)
        self._keep_float32 = as_patterns(keep_float32, "keep_float32")
        self._tensors = IndexSelection.parse(tensors)
        self._max_bytes = whole_number(max_bytes, "max_bytes", least=0) or 0

    def _begin(self) -> None:
        self._reporter = ConsoleReporter()
        self._writer = LazyTimeline(self._folder, self._tensors, self._max_bytes)
        self._last: tuple[SessionChecker, Values, int] | None = None

    def _plan(self, run: Run, session: Any) -> SessionChecker:
        place = place_in(session, self._target)
        losses = self._losses or find_losses(run)
        if not losses:
            raise UsageError("DiffHook found no loss behind the training run. Pass it as loss=.")
        return SessionChecker(Forward(run, losses), place, self._keep_float32, self._tolerance)

    def _capture(self, plan: SessionChecker) -> Capture:
        return plan.capture

    def _look(self, plan: SessionChecker, sources: Values, step: int) -> None:
        if not self._has_looked:
            terminal.say(
                f"checking {plan.target} against {plan.reference}. "
                f"To see it: {terminal.tensorboard_command(self._folder)}"
            )
        self._check(plan, sources, step, closing=False)
        self._last = plan, sources, step

    def _finish(self, session: Any) -> None:
        if self._last is not None:
            (plan, sources, checked), self._last = self._last, None
            with self._guard("look", "The final weights could not be checked"):
                step = int(session.run(self._global_step))
                # What a loop or a lookup gave follows from the old weights, but is still an input
                # that both sides can be fed.
                if step > checked:
                    self._check(plan, sources | plan.capture.read_variables(session), step, True)
        terminal.say(self._reporter.summary())

    def _check(self, plan: SessionChecker, sources: Values, step: int, closing: bool) -> None:
        with self._reporter.checking(step):
            self._reporter.failed += 1
            report = plan.check(sources)
            self._reporter.failed -= 1
            self._store(step, report, closing)
        for line in self._reporter.add(step, report):
            terminal.say(line)
        for row in report.unchecked:
            if row.symptom == RAISES:
                message = f"{row.name} is unchecked on {report.target}: {row.cause}"
                self._warn_once("raises", f"{message} Training goes on.")

    def _store(self, step: int, report: Report, closing: bool) -> None:
        self._reporter.unstored += 1
        what = f"The check at step {step} could not be stored in {self._folder}"
        with self._guard("store", what):
            self._writer.write(step, report, closing=closing)
            self._reporter.unstored -= 1
