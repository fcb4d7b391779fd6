"""`SummaryCallback`: activations, gradients, weights and losses for TensorBoard's dashboards."""

import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any

import keras

from kerasdebug.arguments import whole_number
from kerasdebug.callbacks.base import WatchingCallback
from kerasdebug.callbacks.dispatcher import FinishedStep, StepDispatcher, UpcomingStep
from kerasdebug.callbacks.losses import LossTracker
from kerasdebug.callbacks.nan_observer import NanObserver
from kerasdebug.callbacks.profile import ProfileWindow, checked_window
from kerasdebug.callbacks.schedule import MAX_FAILURES, Schedule
from kerasdebug.callbacks.waiting import WaitTracker
from kerasdebug.capture.backend import dtype_of, load_backend
from kerasdebug.capture.calls import Call, Slot, Tensor
from kerasdebug.capture.dry_step import loss_terms
from kerasdebug.capture.entries import build_for_batch, has_custom_step
from kerasdebug.checker.options import LayerChoice, LayerFilter
from kerasdebug.events.graph import encode_graph
from kerasdebug.stats.findings import Finding
from kerasdebug.stats.pictures import looks_like_images
from kerasdebug.summaries import models
from kerasdebug.summaries.graph import graph_of
from kerasdebug.summaries.labels import label_measures
from kerasdebug.summaries.recorder import Recorder, checked_decay
from kerasdebug.summaries.steps import DrySteps, WholeStep

_EVERY_STEPS = 100
_ALL_FROZEN = (
    "The model has no trainable weight, so nothing can learn.",
    "Set trainable=True on the model and on the layers that should, and compile it again.",
)


class SummaryCallback(WatchingCallback):
    """Logs activations, zero fractions, weights, gradients, losses and the graph.

    Example:
        model.fit(x, y, callbacks=[kerasdebug.SummaryCallback()])  # tensorboard --logdir logs

    The values are those of the whole real batch, from before its update. Training is
    bit-identical with and without it. What is wrong with the run, such as dead units or the place
    where a NaN began, is printed once, and `kerasdebug.findings` gives it again.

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
            which our own tab gets each layer's time. Nothing is logged or checked in between.
        initial_step: The first step's number. The default follows the optimizer.
        replay_bytes: The memory for a copy of the variables and the batches since, from which the
            steps before a NaN are trained again. By default it is 12 MB or 0.3 times the
            activations, and keeping them takes under 1% of the time. A number lifts that limit
            on the time, and 0 keeps nothing.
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
        self._profile_steps = checked_window(profile_steps)
        self._layers = LayerFilter.parse(layers, "layers")
        self._activations, self._gradients = activations, gradients
        self._weights, self._losses = weights, losses
        self._images = whole_number(images or 0, "images", least=0) or 0
        self._loss_decay = checked_decay(loss_decay)
        self._replay_bytes = whole_number(replay_bytes, "replay_bytes", least=0)
        load_backend()  # Raises for a backend that is not supported.

    def _shared_settings(self) -> Mapping[str, Any]:
        logged = {"activations": self._activations, "gradients": self._gradients}
        return logged | {"losses": self._losses}

    def _begin(self) -> None:
        self._backend = load_backend()
        if caveat := self._engine.caveat():
            self._warn(caveat)
        choose_slots = self._chosen_slots if self._activations else None
        self._dry_step: DrySteps | None = DrySteps(
            self._backend, self._engine, self._trainer, choose_slots, self._gradients
        )
        earlier = vars(self).get("_recorder")
        self._recorder = Recorder(self._folder, self._loss_decay, earlier)
        self._tracker = LossTracker(
            self._backend, self._team, self._trainer, self._recorder.averages
        )
        self._unfinished: tuple[int, dict[str, float]] | None = None
        self._waiting = WaitTracker()
        self._failures = 0
        self._has_graph = False
        profile_steps = self._profile_steps if self._team.is_chief else None
        self._profile = profile_steps and ProfileWindow(
            profile_steps,
            self._initial_step,
            self._trainer,
            self._recorder.log,
            self._say,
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
            lambda: self._origin or 0,
            functools.partial(self._guard, *failure),
            functools.partial(self._together, *failure),
            self._report,
        )
        self._drift.keep_in(self._folder, self._recorder.report)
        StepDispatcher.join(self._trainer, self._nans, self.params or {}).follow(self._follow)
        if self._profile:
            self._tap.reserve(self._profile)

    def on_train_end(self, logs: Any = None) -> None:
        if self._profile:  # Before the tap has any callback make its closing check.
            self._profile.finish()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._tracker.start_epoch()
        self._nans.begin_epoch()

    def _follow(self, outcome: FinishedStep) -> None:
        """Runs at every step, before a callback that stops at a NaN or changes the weights."""
        self._waiting.add(outcome)
        self._nans.follow(outcome)
        if self._unfinished is not None and self._weights:
            with self._guard("weights", "The update could not be measured"):
                state = self._backend.state_in(self._trainer, outcome.result)
                self._recorder.updated(self._weight_values(state), self._unfinished[0])

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        """Runs at every step, since the average takes in every batch."""
        if self._profile:
            self._profile.after_step()
        tracked = {}
        if self._losses:
            settles = self._team.is_alone or self._unfinished is not None
            guard = self._together if settles else self._guard
            with guard("losses", "The batch's loss could not be read"):
                self._tracker.note_step()
                tracked = self._tracker.settle() if settles else {}
        if self._unfinished is not None:
            (step, raw), self._unfinished = self._unfinished, None
            self._recorder.scalars({"input/wait_fraction": self._waiting.last_share}, step)
            self._recorder.measures({"timing": self._waiting.take()}, step)
            if self._losses:
                self._log_losses(step, raw or ({} if tracked else _loss_entries(logs)), tracked)
            with self._guard("health", f"The health of step {step} could not be judged"):
                self._tell(self._recorder.conclude(step))

    def _report(self, finding: Finding, step: int) -> None:
        self._tell(self._recorder.report(finding, step))

    def _tell(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            self._say(str(finding))

    def _log_losses(self, step: int, raw: dict[str, float], tracked: dict[str, float]) -> None:
        for term in raw.keys() - tracked.keys():
            self._recorder.averages[term].add(raw[term])
        self._recorder.losses(tracked | raw, step)
        if not raw and not tracked:
            message = "No loss is logged: no log entry of train_step has 'loss' in its name."
            self._warn_once("no loss", message)

    def _look(self, step: int, moment: UpcomingStep) -> None:
        raw: dict[str, float] = {}
        is_scaled = False
        with self._guard("batch", f"Step {step} could not be logged"):
            if not self._has_trained:
                build_for_batch(self._backend, self._trainer, moment.batch)
            self._log_images(step, moment.batch)
        if self._dry_step is not None:
            self._failures += 1
            with self._together("dry step", f"Step {step} has no activations or gradients"):
                whole = self._dry_step.run(moment.batch, moment.shares, moment.state)
                self._log_step(step, moment, whole)
                raw, is_scaled = whole.losses, whole.is_scaled
                del whole
                self._team.gather(None)  # Every worker must count the same failures.
                self._failures = 0
            if self._failures == MAX_FAILURES:
                self._dry_step = None
        with self._guard("weights", f"The weights at step {step} could not be logged"):
            if self._weights:
                self._recorder.weights(self._weight_values(moment.state), step)
        self._nans.before_logged_step(step, moment)
        snapshot = self._recorder.snapshot(step)
        if not all(x.is_finite for x in snapshot.weights.values()):
            self._nans.watch.suspect("weights")
        if not is_scaled and not all(x.is_finite for x in snapshot.gradients.values()):
            self._nans.watch.suspect("gradients")
        self._unfinished = (step, raw)
        self._mention_failure()

    def _log_step(self, step: int, moment: UpcomingStep, whole: WholeStep) -> None:
        model, is_first = self._trainer, not self._has_graph
        if is_first:
            if self._layers:
                self._layers.require_matches(whole.calls, model.name)
            nodes = graph_of(whole.calls, model.name, functools.partial(self._device, moment))
            self._recorder.log.add_graph(step, encode_graph(nodes))
            self._nans.watch.tape.allow_for(whole.calls)
            if self._profile:
                self._profile.learn(whole.calls)
            self._has_graph = True
        models.log_rows(self._recorder, model, whole.calls, whole.rows, step)
        if found := label_measures(model, whole.calls, moment.batch):
            self._recorder.measures(found, step)
        tags = ["learning_rate", *(f"learning_rate/{n}" for n in range(2, len(whole.rates) + 1))]
        self._recorder.scalars(dict(zip(tags, whole.rates, strict=False)), step)
        if not model.trainable_weights and not has_custom_step(model):
            if is_first:
                self._report(Finding("no_gradient", None, step, *_ALL_FROZEN), step)
        elif self._gradients:
            self._log_gradients(step, whole)

    def _log_gradients(self, step: int, whole: WholeStep) -> None:
        if not whole.rates:
            self._warn_once(
                "no gradients",
                "No gradients are logged: train_step hands none to a Keras optimizer, or does "
                "so inside a compiled branch.",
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
        for path, leaf in found if self._images else ():
            tag = "/".join(["images", *map(str, path if len(found) > 1 else ())])
            self._recorder.images(tag, leaf[: self._images], step)

    def _finish(self, step: int) -> None:
        self._nans.finish(step)
        self._recorder.log.jobs.wait()
        self._mention_failure()
        self._dry_step = None

    def _mention_failure(self) -> None:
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

    def _device(self, moment: UpcomingStep, call: Call) -> str:
        weights = getattr(call.operation, "trainable_weights", ())
        if not weights or moment.state:
            return self._backend.training_device(self._trainer)
        return self._backend.device_of(self._backend.read(weights[0]))


def _loss_entries(logs: Mapping[str, Any] | None) -> dict[str, float]:
    """The real step's losses. With no running mean behind them, they are the batch's own."""
    return {term: x for term, x in loss_terms(logs or {}).items() if isinstance(x, float)}
