"""`SummaryCallback`: activations, gradients, weights and losses for TensorBoard's dashboards."""

import functools
import os
from collections import deque
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import keras

from kerasdebug.arguments import whole_number
from kerasdebug.callbacks.base import WatchingCallback
from kerasdebug.callbacks.dispatcher import FinishedStep, StepDispatcher, UpcomingStep
from kerasdebug.callbacks.learning_observer import LearningObserver
from kerasdebug.callbacks.losses import LossTracker
from kerasdebug.callbacks.nan_observer import NanObserver
from kerasdebug.callbacks.profile import ProfileWindow, parse_profile_steps
from kerasdebug.callbacks.schedule import MAX_FAILURES, Schedule
from kerasdebug.callbacks.waiting import WaitTracker
from kerasdebug.capture.backend import dtype_of
from kerasdebug.capture.calls import Call, Slot, Tensor
from kerasdebug.capture.dry_step import loss_terms
from kerasdebug.capture.entries import build_for_batch, has_custom_step
from kerasdebug.checker.options import LayerChoice, LayerFilter
from kerasdebug.diagnosing.learning import LEAST_STEPS
from kerasdebug.diagnosing.mismatch import with_earlier_mismatch
from kerasdebug.events.graph import encode_graph
from kerasdebug.progress import progress
from kerasdebug.stats.findings import Finding
from kerasdebug.stats.health.rules import PATIENCE
from kerasdebug.stats.pictures import looks_like_images
from kerasdebug.stats.snapshot import main_term
from kerasdebug.summaries import models
from kerasdebug.summaries.graph import graph_of
from kerasdebug.summaries.labels import label_measures
from kerasdebug.summaries.recorder import Recorder, checked_decay
from kerasdebug.summaries.steps import DrySteps, WholeStep
from kerasdebug.summaries.tensors import arrays_of

_EVERY_STEPS = 100
_LOSSES_BEFORE_A_NAN = 50
_UNREAD_LOSS = "The batch's loss could not be read"
_ALL_FROZEN = (
    "The model has no trainable weight, so nothing can learn.",
    "Set trainable=True on the model and on the layers that should learn, and compile it again.",
)


class SummaryCallback(WatchingCallback):
    """Logs activations, zero fractions, weights, gradients, losses and the graph.

    Example:
        model.fit(x, y, callbacks=[kerasdebug.SummaryCallback()])  # tensorboard --logdir logs

    The values are those of the whole real batch, from before its update. Training is
    bit-identical with and without it. What is wrong with the run, such as dead units or the place
    where a NaN began, is printed once, and `kerasdebug.findings` reads it from the logs.

    Args:
        log_dir: Where the summaries go, under `summaries/`.
        every_steps: Log every so many steps. With neither this nor `every_secs`, it is 100.
        every_secs: Log every so many seconds.
        layers: Globs over layer paths, or a predicate of the layer. The default is every layer.
        activations: Whether to log each layer's histogram and share of zeros.
        gradients: Whether to log each trainable weight's gradient: unscaled, before clipping.
        weights: Whether to log each trainable weight.
        losses: Whether to log each loss term, raw and as a moving average over every batch.
        images: How many input images to log. These are training data: 0 logs none.
        loss_decay: How much of the moving average is kept at each batch.
        profile_steps: The first and the last step of a trace for TensorBoard's Profile tab, from
            which our own tab gets each layer's time. Nothing is logged or checked in those steps.
        initial_step: The first step's number. The default continues the optimizer's count.
        replay_bytes: The memory to use for finding where a NaN began. It holds a copy of the
            variables and the batches since that copy, so that the last steps can be replayed.
            The default is 12 MB or 0.3 times the activations' size, whichever is more, and the
            copies then take under 1% of the training time. With a number, they take as much time
            as they need. 0 keeps nothing.
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] = "logs",
        *,
        every_steps: int | None = None,
        every_secs: float | None = None,
        layers: LayerChoice = None,
        activations: bool = True,
        gradients: bool = True,
        weights: bool = True,
        losses: bool = True,
        images: int = 3,
        loss_decay: float = 0.9,
        profile_steps: tuple[int, int] | None = None,
        initial_step: int | None = None,
        replay_bytes: int | None = None,
    ) -> None:
        if every_steps is None and every_secs is None:
            every_steps = _EVERY_STEPS
        super().__init__(log_dir, Schedule(every_steps, every_secs), initial_step)
        self._profile_steps = parse_profile_steps(profile_steps)
        self._layers = LayerFilter.parse(layers, "layers")
        self._activations, self._gradients = activations, gradients
        self._weights, self._losses = weights, losses
        self._images = whole_number(images or 0, "images", least=0) or 0
        self._loss_decay = checked_decay(loss_decay)
        self._replay_bytes = whole_number(replay_bytes, "replay_bytes", least=0)

    def _shared_settings(self) -> Mapping[str, Any]:
        logged = {"activations": self._activations, "gradients": self._gradients}
        return logged | {"losses": self._losses}

    def _begin(self) -> None:
        if caveat := self._engine.caveat():
            self._warn(caveat)
        choose_slots = self._chosen_slots if self._activations else None
        self._dry_step: DrySteps | None = DrySteps(
            self._backend, self._engine, self._trainer, choose_slots, self._gradients
        )
        earlier = vars(self).get("_recorder")  # The health rules go on from the last `fit`.
        self._recorder = Recorder(self._folder, self._loss_decay, earlier)
        self._loss_tracker = LossTracker(
            self._backend, self._team, self._trainer, self._recorder.averages
        )
        # From a due step's start to its end: its number, and its own loss for each term.
        self._step_being_logged: tuple[int, dict[str, float]] | None = None
        self._last_step = 0
        self._last_losses: deque[tuple[int, float]] = deque(maxlen=_LOSSES_BEFORE_A_NAN)
        self._waiting = WaitTracker()
        self._failures_in_a_row = 0
        self._has_graph = False
        profile_steps = self._profile_steps if self._team.is_chief else None
        self._profile = profile_steps and ProfileWindow(
            profile_steps,
            self._initial_step,
            self._trainer,
            self._recorder.log,
            self._print,
            functools.partial(self._guard, "profile"),
        )

    def on_train_begin(self, logs: Any = None) -> None:
        super().on_train_begin(logs)
        failure = ("nans", "The search for a NaN failed")
        self._nans = NanObserver(
            self._backend,
            self._engine,
            self._trainer,
            self._replay_bytes,
            lambda: self._first_step or 0,
            functools.partial(self._guard, *failure),
            functools.partial(self._guard_all_workers, *failure),
            self._report_nan,
        )
        params = self.params or {}
        self._learning = LearningObserver(
            self._backend,
            self._engine,
            self._trainer,
            self._recorder,
            params,
            functools.partial(self._guard, "learning", "The model could not be examined"),
            self._store_and_print,
        )
        self._drift.add_log_dir(self._folder, self._recorder.report)
        StepDispatcher.join(self._trainer, self._nans, params)
        self._dispatcher.add_listener(self._on_step_end)
        if self._losses:
            self._dispatcher.request_scalars(self._loss_totals)
        if self._profile:
            self._dispatcher.reserve(self._profile)

    def on_train_end(self, logs: Any = None) -> None:
        if self._profile:  # This runs before the closing checks, which must not be traced.
            self._profile.finish()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._loss_tracker.start_epoch()
        self._nans.begin_epoch()

    def _loss_totals(self, result: Any) -> list[Tensor]:
        with self._guard("losses", _UNREAD_LOSS):
            return self._loss_tracker.tensors_to_read(result)
        return []

    def _on_step_end(self, finished: FinishedStep) -> None:
        """Runs after every step, before another callback can stop at a NaN or change weights."""
        self._last_step = (self._first_step or 0) + finished.trained
        self._waiting.add(finished)
        if totals := finished.scalars.get(self._loss_totals):
            self._loss_tracker.record_step(totals)
        self._nans.on_step_end(finished)
        self._learning.on_step_end(finished)
        if self._step_being_logged is not None and self._weights:
            with self._guard("weights", "The update could not be measured"):
                state = self._backend.state_in(self._trainer, finished.result)
                self._recorder.updated(self._weight_values(state), self._step_being_logged[0])

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """Add every batch's loss to the averages, and complete the step that is being logged."""
        if self._profile:
            self._profile.end_if_complete()
        tracked = {}
        # Several workers add up their losses only at the steps that are logged.
        if self._losses and (self._team.is_alone or self._step_being_logged is not None):
            with self._guard_all_workers("losses", _UNREAD_LOSS):
                tracked = self._loss_tracker.update_averages()
        if (loss := main_term(tracked)) is not None:
            self._last_losses.append((self._last_step, loss))
        if self._step_being_logged is not None:
            (step, raw), self._step_being_logged = self._step_being_logged, None
            self._recorder.scalars({"input/wait_fraction": self._waiting.last_share}, step)
            self._recorder.measures({"timing": self._waiting.take()}, step)
            if self._losses:
                self._log_losses(step, raw or ({} if tracked else _loss_entries(logs)), tracked)
            with self._guard("health", f"The health rules failed at step {step}"):
                self._print_findings(self._recorder.conclude(step))

    def _report_nan(self, finding: Finding, step: int) -> None:
        """Keep the last losses with it, since most NaNs begin far from a logged step."""
        before = tuple(pair for pair in self._last_losses if pair[0] < finding.step)
        self._store_and_print(replace(finding, losses=before), step)

    def _store_and_print(self, finding: Finding, step: int) -> None:
        finding = with_earlier_mismatch(finding, self._recorder.findings)
        self._print_findings(self._recorder.report(finding, step))

    def _print_findings(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self._print(str(finding))

    def _log_losses(self, step: int, raw: dict[str, float], tracked: dict[str, float]) -> None:
        """`raw` has the dry step's terms, and `tracked` those that are in the averages already."""
        for term in raw.keys() - tracked.keys():
            self._recorder.averages[term].add(raw[term])
        self._recorder.losses(tracked | raw, step)
        if not raw and not tracked:
            message = "No loss is logged: train_step returns no entry with 'loss' in its name."
            self._warn_once("no loss", message)

    def _on_due_step(self, step: int, upcoming: UpcomingStep) -> None:
        with progress(f"logging step {step}"):
            self._log_due_step(step, upcoming)

    def _log_due_step(self, step: int, upcoming: UpcomingStep) -> None:
        raw: dict[str, float] = {}
        is_scaled = False
        with self._guard("batch", f"Step {step} could not be logged"):
            if not self._has_trained:
                build_for_batch(self._backend, self._trainer, upcoming.batch)
            self._log_images(step, upcoming.batch)
        if self._dry_step is not None:
            self._failures_in_a_row += 1
            with self._guard_all_workers(
                "dry step", f"Step {step} has no activations or gradients"
            ):
                whole = self._dry_step.run(upcoming.batch, upcoming.shares, upcoming.state)
                self._log_step(step, upcoming, whole)
                raw, is_scaled = whole.losses, whole.is_scaled
                del whole
                self._team.gather(None)  # Every worker must count the same failures.
                self._failures_in_a_row = 0
            if self._failures_in_a_row == MAX_FAILURES:
                self._dry_step = None
        with self._guard("weights", f"The weights at step {step} could not be logged"):
            if self._weights:
                self._recorder.weights(self._weight_values(upcoming.state), step)
        self._nans.before_logged_step(step, upcoming)
        snapshot = self._recorder.snapshot(step)
        if not all(x.is_finite for x in snapshot.weights.values()):
            self._nans.detector.suspect("weights")
        if not is_scaled and not all(x.is_finite for x in snapshot.gradients.values()):
            self._nans.detector.suspect("gradients")
        self._learning.before_logged_step(step, upcoming)
        self._step_being_logged = (step, raw)
        self._warn_if_writing_failed()

    def _log_step(self, step: int, upcoming: UpcomingStep, whole: WholeStep) -> None:
        model, is_first = self._trainer, not self._has_graph
        if is_first:
            if self._layers:
                self._layers.require_matches(whole.calls, model.name)
            nodes = graph_of(whole.calls, model.name, functools.partial(self._device, upcoming))
            self._recorder.log.add_graph(step, encode_graph(nodes))
            self._nans.detector.recent_steps.set_default_budget(whole.calls)
            if self._profile:
                self._profile.note_layers(whole.calls)
            self._has_graph = True
        models.log_rows(self._recorder, model, whole.calls, whole.rows, step)
        if found := label_measures(model, whole.calls, upcoming.batch):
            self._recorder.measures(found, step)
        tags = ["learning_rate", *(f"learning_rate/{n}" for n in range(2, len(whole.rates) + 1))]
        self._recorder.scalars(dict(zip(tags, whole.rates, strict=False)), step)
        if not model.trainable_weights and not has_custom_step(model):
            if is_first:
                self._store_and_print(Finding("no_gradient", None, step, *_ALL_FROZEN), step)
        elif self._gradients:
            self._log_gradients(step, whole)

    def _log_gradients(self, step: int, whole: WholeStep) -> None:
        if not whole.rates:
            self._warn_once(
                "no gradients",
                "No gradients are logged: train_step passes none to a Keras optimizer, or does "
                "so only inside a compiled branch such as ops.cond.",
            )
        weights = [x for x in self._chosen_weights() if id(x.variable) in whole.gradients]
        pairs = ((f"{x.tag}/gradients", whole.gradients[id(x.variable)]) for x in weights)
        self._recorder.histograms(pairs, step)
        if has_custom_step(self._trainer) and (
            untrained := models.untrained_on_purpose(self._trainer, whole.calls, whole.gradients)
        ):
            self._recorder.measures({"untrained": {x.tag: 1 for x in untrained}}, step)

    def _log_images(self, step: int, batch: Any) -> None:
        x = batch[0] if isinstance(batch, tuple | list) else batch
        found = [
            (path, leaf)
            for path, leaf in keras.tree.flatten_with_path(x)
            if hasattr(leaf, "dtype") and looks_like_images(tuple(leaf.shape), dtype_of(leaf))
        ]
        shown = arrays_of(leaf[: self._images] for _, leaf in found) if self._images else []
        for (path, _), images in zip(found, shown, strict=False):
            tag = "/".join(["images", *map(str, path if len(found) > 1 else ())])
            self._recorder.images(tag, images, step)

    @progress("examining the trained model")
    def _finish(self, step: int) -> None:
        self._nans.finish(step)
        if LEAST_STEPS <= step - (self._first_step or 0) <= PATIENCE:
            with self._guard("health", "The health rules failed at the end"):
                self._judge_short_fit(step)
        self._learning.finish(step)
        self._recorder.log.jobs.wait()
        self._warn_if_writing_failed()
        self._dry_step = None

    def _judge_short_fit(self, step: int) -> None:
        """Most rules need a second look, which a short `fit` gets only now."""
        dry_step, batches, model = self._dry_step, self._learning.sample.batches, self._trainer
        if dry_step is None or not batches or self._engine.has_replicas or self._recorder.findings:
            return

        def record() -> None:
            # JAX's step is given every value, which its variables hold again by now.
            variables = [*self._backend.variables_of(model), *model.optimizer.variables]
            state = {} if self._backend.is_stateful else {id(x): x.value for x in variables}
            upcoming = UpcomingStep(0, step, batches[0], batches[:1], state, 0.0)
            whole = dry_step.run(upcoming.batch, upcoming.shares, state)
            self._log_step(step, upcoming, whole)
            if self._weights:
                self._recorder.weights(self._weight_values(state), step)
            self._recorder.losses(whole.losses, step)

        for finding in self._recorder.conclude_short_fit(step, record):
            self._store_and_print(finding, step - 1)

    def _warn_if_writing_failed(self) -> None:
        with self._guard("store", f"Summaries could not be stored in {self._folder}"):
            if error := self._recorder.log.jobs.take_error():
                raise error

    def _chosen_slots(self, calls: Mapping[str, Call]) -> set[Slot]:
        rows = models.logged_rows(calls)
        if self._layers:
            rows &= self._layers.select(calls, self._trainer.name)
        return models.logged_slots(calls, rows)

    def _chosen_weights(self) -> list[models.Weight]:
        weights, layers = models.weights_of(self._trainer), self._layers
        name = self._trainer.name
        return [x for x in weights if layers is None or layers.takes(x.row, x.layer, name)]

    def _weight_values(self, state: Mapping[int, Tensor]) -> list[tuple[str, Tensor]]:
        return [(x.tag, state.get(id(x.variable), x.variable)) for x in self._chosen_weights()]

    def _device(self, upcoming: UpcomingStep, call: Call) -> str:
        weights = getattr(call.operation, "trainable_weights", ())
        if not weights or upcoming.state:
            return self._backend.training_device(self._trainer)
        return self._backend.device_of(self._backend.read(weights[0]))


def _loss_entries(logs: Mapping[str, Any] | None) -> dict[str, float]:
    """Return the losses in a custom step's logs. No metric averages them, so they are its own."""
    return {term: x for term, x in loss_terms(logs or {}).items() if isinstance(x, float)}
