"""`DiffCallback`: compares a target with a reference while a model trains."""

import functools
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from kerasdebug.arguments import whole_number
from kerasdebug.callbacks import terminal
from kerasdebug.callbacks.base import WatchingCallback
from kerasdebug.callbacks.schedule import MAX_FAILURES, Schedule
from kerasdebug.callbacks.story import Story
from kerasdebug.callbacks.tap import Moment
from kerasdebug.capture import entries
from kerasdebug.capture.backend import load_backend
from kerasdebug.capture.calls import Tensor
from kerasdebug.capture.objective import objective_of_batch
from kerasdebug.capture.subject import Subject
from kerasdebug.checker.checker import Checker
from kerasdebug.checker.options import LayerChoice, Options
from kerasdebug.checker.sides import Place, ReferenceFailed, places_of
from kerasdebug.checker.smaller import FittingBatch, first_examples
from kerasdebug.diff.records import FAULTS
from kerasdebug.diff.report import Report
from kerasdebug.diff.selection import IndexSelection
from kerasdebug.diff.verdicts import RAISES
from kerasdebug.errors import UsageError
from kerasdebug.events.writer import LazyTimeline
from kerasdebug.targets.request import Request, training_defaults
from kerasdebug.targets.second_model import transplant


@dataclass
class _Track:
    """One target in one `fit`."""

    places: tuple[Place, Place]
    writer: LazyTimeline
    training: bool
    gradients: bool
    checker: Checker | None = None
    story: Story = field(default_factory=Story)
    fitting: FittingBatch = field(default_factory=FittingBatch)
    failures_in_a_row: int = 0


class DiffCallback(WatchingCallback):
    """Finds the layer that gives other numbers on a target than on a reference, and the step.

    Example:
        model.fit(x, y, callbacks=[kerasdebug.DiffCallback()])  # tensorboard --logdir logs

    Training is bit-identical with and without it. It checks the first step, the steps that are
    due, and the final weights.

    Args:
        log_dir: Where the timeline goes, under `diff/`.
        target: Words such as "xla+mixed_float16", "torch" or "litert:int8", a second Keras model
            or the path of a `.keras` file; or a list of these. Parts left out come from the way
            the model is training. A second model is given the weights of the one that trains.
        reference: Written like one target. Parts left out come from "cpu+eager+float32".
        every_steps: Check every so many steps.
        every_secs: Check every so many seconds. With neither, checks take 5% of the time.
        data: One batch, `x` or `(x, y)`, to check in place of the live ones.
        max_examples: Check only the first examples of each batch.
        layers: Globs over layer paths, or a predicate of the layer. The default is every layer.
        training: Whether layers run in training mode. Dropout gets one mask for both sides.
        gradients: Whether to compare each layer's gradients too, from the real loss and loss
            scale. The default follows `training`. LiteRT and ONNX have neither.
        tolerance: Multiplies every limit.
        keep_float32: Like `layers`: the layers that run in float32 whatever the precision.
        tensors: The layers whose values are stored, as in "0-9,faults". These are training data:
            None stores none.
        max_bytes: The most that stored values may take, for each target.
        stop_on_fault: Whether to end training after the step at which a fault is found.
        initial_step: The first step's number. The default follows the optimizer.
        max_memory: The bytes of tensors that a check holds in memory. The rest goes to a
            temporary file. The default is a quarter of the machine's memory.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] = "logs",
        *,
        target: Any = None,
        reference: Any = None,
        every_steps: int | None = None,
        every_secs: float | None = None,
        data: Any = None,
        max_examples: int | None = None,
        layers: LayerChoice = None,
        training: bool = True,
        gradients: bool | None = None,
        tolerance: float = 1.0,
        keep_float32: LayerChoice = (),
        tensors: str | None = "0-9,faults",
        max_bytes: int = 10**9,
        stop_on_fault: bool = False,
        initial_step: int | None = None,
        max_memory: int | None = None,
    ) -> None:
        super().__init__(log_dir, Schedule(every_steps, every_secs), initial_step)
        targets = list(target) if isinstance(target, list | tuple) else [target]
        if not targets:
            raise UsageError("target=[] names no target. Leave it out to check the training setup.")
        self._targets = [Request.parse(each, "target") for each in targets]
        if files := [request.file for request in self._targets if request.file]:
            raise UsageError(
                f"{files[0]} keeps the weights that it was exported with, so it can't follow the "
                "training. Name its runtime, as in target='litert', or use kerasdebug.compare."
            )
        self._reference = Request.parse(reference, "reference")
        self._is_bare = target is None and reference is None
        self._options = Options.parse(layers, keep_float32, tolerance, gradients, max_memory)
        self._data = data
        self._max_examples = whole_number(max_examples, "max_examples", least=1)
        self._training = bool(training)
        self._tensors = IndexSelection.parse(tensors)
        self._max_bytes = whole_number(max_bytes, "max_bytes", least=0) or 0
        self._stop_on_fault = stop_on_fault
        self._backend = load_backend()

    def _begin(self) -> None:
        defaults = training_defaults(self._backend, self._trainer)
        self._tracks = [
            _Track(
                places_of(self._backend, self._reference, target, defaults, self._trainer),
                LazyTimeline(self._folder, self._tensors, self._max_bytes),
                *self._options.modes(self._training, not target.is_runtime),
            )
            for target in self._targets
        ]
        self._batch = None if self._data is None else entries.as_batch(self._trainer, self._data)

    def _look(self, step: int, moment: Moment) -> None:
        with self._guard("batch", f"Step {step} could not be checked"):
            if not self._has_trained:
                entries.build_for_batch(self._backend, self._trainer, moment.batch)
            if self._data is None:
                self._batch = self._backend.copy_batch(moment.batch)
        self._check_all(step, moment.state, closing=False)

    def _finish(self, step: int) -> None:
        try:
            self._check_all(step, {}, closing=True)
        finally:
            for track in self._tracks:
                if track.checker:
                    track.checker.sides.close()
        for track in self._tracks:
            self._say(track.story.summary())
        self._tracks, self._batch = [], None

    def _check_all(self, step: int, state: Mapping[int, Tensor], closing: bool) -> None:
        reports: list[tuple[_Track, Report]] = []
        for number, track in enumerate(self._tracks):
            if track.failures_in_a_row < MAX_FAILURES:
                track.failures_in_a_row += 1
                with self._guard(f"check {number}", f"The check at step {step} failed"):
                    check = functools.partial(self._check, track, state)
                    batch = first_examples(self._batch, self._max_examples)
                    reports.append((track, track.fitting.check(check, batch)))
                    track.failures_in_a_row = 0
                track.story.failed += track.failures_in_a_row > 0
        if not self._has_trained:
            self._announce()
        for track, report in reports:
            self._tell(track, step, report)
            self._store(track, step, report, closing)

    def _check(self, track: _Track, state: Mapping[int, Tensor], batch: Any) -> Report:
        subject = self._subject(batch, track.training, state)
        objective = None
        if track.gradients:
            objective = objective_of_batch(self._backend, self._trainer, batch, state)
        if track.checker is None:
            reference, target = track.places
            if self._is_bare and target.is_same_as(reference, self._trainer):
                self._say("training is the reference itself, so mixed_float16 is checked instead.")
                target = Place(replace(target.setup, precision="mixed_float16"))
            places = (reference, target)
            track.checker = Checker(self._backend, subject, places, self._options, True)
        try:
            return track.checker.check(subject, objective)
        except ReferenceFailed as error:
            if self._data is None:
                raise
            raise UsageError(f"data= doesn't fit. {error}") from error

    def _subject(self, batch: Any, training: bool, state: Mapping[int, Tensor]) -> Subject:
        subject = entries.subject_of_batch(self._backend, self._trainer, batch, training, state)
        other = self._reference.model
        return subject if other is None else transplant(self._backend, subject, other, True)

    def _announce(self) -> None:
        sides = [track.checker.sides for track in self._tracks if track.checker]
        targets = [str(each.target.side) for each in sides]
        if len(set(targets)) < len(targets):
            raise UsageError(f"target= names one target twice: {', '.join(targets)}.")
        for track in self._tracks:
            if track.checker and len(self._tracks) > 1:
                track.story.label = f"{track.checker.sides.target.side}: "
        if sides:
            self._say(
                f"checking {' and '.join(targets)} against {sides[0].reference.side}. "
                f"To see it: {terminal.tensorboard_command(self._folder)}"
            )

    def _tell(self, track: _Track, step: int, report: Report) -> None:
        for line in track.story.add(step, report):
            self._say(line)
        if report.note:
            self._warn_once("smaller", f"Step {step}: {report.note} Training goes on.")
        for layer in report.unchecked:
            if layer.symptom == RAISES:
                message = f"{layer.name} is unchecked on {report.target}: {layer.cause}"
                self._warn_once(f"raises {report.target}", f"{message} Training goes on.")
        if self._stop_on_fault and (report.faults or report.output.verdict in FAULTS):
            self._trainer.stop_training = True

    def _store(self, track: _Track, step: int, report: Report, closing: bool) -> None:
        track.story.unstored += 1
        with self._guard(
            "store", f"The check at step {step} could not be stored in {self._folder}"
        ):
            track.writer.write(step, report, closing=closing)
            track.story.unstored -= 1
