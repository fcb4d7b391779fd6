"""`not_learning` and `unscaled_labels`: the loss is no lower than a constant prediction's.

A few steps on a copy of the weights then tell what would help.
"""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import keras
import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.capture.calls import Tensor
from kerasdebug.capture.step.blueprints import state_of
from kerasdebug.diagnosing.baseline import Baseline, baseline_of
from kerasdebug.diagnosing.loss_probe import LossProbe
from kerasdebug.diagnosing.runner import Batch, CannotTell, ModelRunner, Prediction, Weights
from kerasdebug.stats.findings import Finding

# In `Baseline.skill`.
_LITTLE_SKILL = 0.1
_NO_SKILL = 0.03
_FAR_BETTER = 0.2

# A shorter run is a smoke test.
LEAST_STEPS = 30
# A shorter run has not stalled, and is doing well enough if it beats the constant at all.
SHORT_RUN = 200
_LARGE_LABEL = 50.0
_BOLD_STEP = 0.15  # The share of their size by which a trial's first step changes the weights.
# With the passes that measure them, these steps come to fewer than 60.
_STEPS = 50
_STEPS_ON_ONE_BATCH = 10
_STEPS_WITH_SCALED_LABELS = 24
_HELD_OUT = 4


@dataclass(frozen=True)
class Progress:
    """What is known of the training so far.

    Attributes:
        step: The number of the latest step.
        steps: How many it has made.
        rate: The learning rate now.
        fall: How far the loss has fallen in the later half, or None if there are too few steps.
        first_weights: Those that it began with. They are kept only if the labels are large.
    """

    step: int
    steps: int
    rate: float
    fall: float | None = None
    first_weights: Weights | None = None


@dataclass(frozen=True)
class _Trial:
    """Weights and an optimizer's state, after `steps` at `factor` times the rate."""

    weights: Weights
    state: Mapping[str, Tensor]
    factor: float = 1.0
    steps: int = 0
    last_loss: float = math.nan  # That of the latest step's batch, before the update.


class LearningTrials:
    """Looks into one model that may not be learning.

    Args:
        runner: Runs it.
        weights: Its weights now.
        state: On JAX, the values of its optimizer's variables by `id`.
        batches: Some that it trained on, all of one shape.
        real: What it gives for each, in training mode.
        baseline: Theirs.
    """

    def __init__(
        self,
        runner: ModelRunner,
        weights: Weights,
        state: Mapping[int, Tensor],
        batches: Sequence[Batch],
        real: Sequence[Prediction],
        baseline: Baseline,
    ) -> None:
        self._runner, self._batches, self._real, self._baseline = runner, batches, real, baseline
        self._loss = float(np.mean([each.loss for each in real]))
        self._held_out = slice(max(min(_HELD_OUT, len(batches) // 3), 1))
        self._weights, self._state = weights, state

    def finding(self, progress: Progress) -> Finding | None:
        """Return why it doesn't learn, or None if it does, or is only slow for all that we see."""
        skill = self._baseline.skill(self._loss)
        if not skill < (_NO_SKILL if progress.steps < SHORT_RUN else _LITTLE_SKILL):
            return None
        level = "hardly lower" if skill > 0 else "no lower"
        sign = (
            f"After {progress.steps:,} steps the loss is {self._loss:.3g}, which is {level} than "
            f"the {self._baseline.constant.mean():.3g} of the best constant prediction."
        )
        has_stalled = progress.fall is not None and progress.fall < _NO_SKILL * self._baseline.room
        has_stalled = has_stalled and skill < _NO_SKILL and self._baseline.is_steady

        def found(evidence: str, advice: str, kind: str = "not_learning") -> Finding:
            return Finding(kind, None, progress.step, f"{sign} {evidence}".strip(), advice)

        try:
            steps = _STEPS - has_stalled * _STEPS_ON_ONE_BATCH
            if progress.first_weights is not None:
                if texts := self._with_scaled_labels(progress.first_weights, skill):
                    return found(*texts, "unscaled_labels")
                steps -= _STEPS_WITH_SCALED_LABELS + 2
            copy = self._at_a_bold_rate(steps)
            if texts := self._how_it_did(copy, progress.rate):
                return found(*texts)
            return found(*self._on_one_batch(copy.factor)) if has_stalled else None
        except CannotTell:
            if not has_stalled:
                raise
        return found(
            f"The learning rate is now {progress.rate:.2g}.",
            "Check the rate and its schedule, which counts steps and not epochs, and that the "
            "labels belong to the inputs.",
        )

    def _start(self) -> _Trial:
        runner, optimizer = self._runner, self._runner.model.optimizer
        if not isinstance(optimizer, keras.optimizers.Optimizer) or not optimizer.built:
            raise CannotTell("its optimizer can't be copied")
        if getattr(optimizer, "inner_optimizer", optimizer).gradient_accumulation_steps:
            raise CannotTell("a few steps would make too few updates")
        held = {key: each.variable for key, each in state_of(optimizer, runner.trained).items()}
        state = {
            key: self._state[id(x)] if id(x) in self._state else runner.backend.read(x)
            for key, x in held.items()
        }
        return _Trial(self._weights, state)

    def _train(self, copy: _Trial, batches: Sequence[Batch], steps: int) -> _Trial:
        weights, state, loss = copy.weights, copy.state, copy.last_loss
        for batch in itertools.islice(itertools.cycle(batches), copy.steps, copy.steps + steps):
            weights, state, loss = self._runner.train(weights, state, batch, copy.factor)
        return _Trial(weights, state, copy.factor, copy.steps + steps, loss)

    def _mean_loss(self, copy: _Trial, batches: Sequence[Batch]) -> float:
        losses = [self._runner.predict(copy.weights, batch, True).loss for batch in batches]
        return float(np.nan_to_num(np.mean(losses), nan=np.inf))

    def _split(self, batches: Sequence[Batch]) -> tuple[Sequence[Batch], Sequence[Batch]]:
        """Return the batches to train on, and those to measure on. A lone one is both."""
        return batches[self._held_out.stop :] or batches, batches[self._held_out]

    def _at_a_bold_rate(self, steps: int) -> _Trial:
        """Train at the highest rate that doesn't throw the loss up, for so many steps in all."""
        training, start = self._split(self._batches)[0], self._start()
        moved = self._train(start, training, 1).weights
        to_numpy, keys = self._runner.backend.to_numpy, [*map(id, self._runner.trained.values())]
        pairs = [(to_numpy(start.weights[key]), to_numpy(moved[key])) for key in keys]
        size = math.hypot(*(np.linalg.norm(old) for old, _ in pairs))
        change = math.hypot(*(np.linalg.norm(new - old) for old, new in pairs))
        if not 0 < change < math.inf:
            raise CannotTell("a step changes no weight")
        # One of 0.1, 0.3, 1, 3, 10 and so on.
        half_decades = round(2 * math.log10(min(_BOLD_STEP * size / change, 1e4) or 1))
        factor = 10.0 ** (half_decades // 2) * (3 if half_decades % 2 else 1)
        ceiling = max(self._loss, self._baseline.constant.max()) + self._baseline.room
        copy = start
        for _ in range(steps - 1):
            if not copy.steps:
                copy = replace(start, factor=0.1 if math.isclose(factor, 1) else factor)
            copy = self._train(copy, training, 1)
            if not copy.last_loss < ceiling:
                factor, copy = copy.factor / 10, start
        return copy

    def _how_it_did(self, copy: _Trial, rate: float) -> tuple[str, str] | None:
        baseline = self._baseline[self._held_out]
        before = float(np.mean([each.loss for each in self._real[self._held_out]]))
        after = self._mean_loss(copy, self._split(self._batches)[1])
        if not baseline.room > 0 or not _is_far_better(
            baseline.skill(after), baseline.skill(before)
        ):
            return None
        change = "Raise" if copy.factor > 1 else "Lower"
        return (
            f"At a learning rate of {copy.factor * rate:.2g}, a copy gets from {before:.3g} to "
            f"{after:.3g} in {copy.steps} steps.",
            f"{change} the rate from {rate:.2g} towards {copy.factor * rate:.2g}"
            + (", or train for longer." if copy.factor > 1 else "."),
        )

    def _with_scaled_labels(self, first: Weights, skill: float) -> tuple[str, str] | None:
        runner = self._runner
        probes = LossProbe.all_of(runner, self._weights, self._batches[0], self._real[0])
        if (probe := next(filter(has_large_labels, probes), None)) is None:
            return None
        labels = probe.labels.astype(np.float64)
        mean, spread = np.nanmean(labels), np.nanstd(labels) or 1.0

        def scale(values: Array) -> Array:
            return np.asarray((values - mean) / spread, np.float32)

        batches = [probe.relabelled(batch, scale) for batch in self._batches]
        training, held_out = self._split(batches)
        # The optimizer's moments have the old labels' size.
        start = self._start()
        held = state_of(runner.model.optimizer, runner.trained)
        state = {
            k: keras.ops.zeros_like(x) if held[k].weight else x for k, x in start.state.items()
        }
        copy = self._train(_Trial(first, state), training, _STEPS_WITH_SCALED_LABELS)
        real = [runner.predict(copy.weights, batch, True) for batch in held_out]
        baseline = baseline_of(runner, copy.weights, held_out, real)
        gained = baseline.skill(float(np.mean([each.loss for each in real])))
        if not gained > skill + _FAR_BETTER:
            return None
        return (
            f"The labels have a mean of {mean:.3g} and a standard deviation of {spread:.3g}. With "
            f"standardized ones, {copy.steps} steps from the first weights reach "
            f"{1 - gained:.2f} times the constant's loss, where this run is at {1 - skill:.2f}.",
            "Subtract the labels' mean and divide by their standard deviation, and undo that on "
            "the predictions.",
        )

    def _on_one_batch(self, factor: float) -> tuple[str, str]:
        batch, baseline = self._batches[:1], self._baseline[:1]
        tried = "A copy did little better at another learning rate."
        # Inference mode, since dropout would make equal examples differ.
        outputs = self._runner.predict(self._weights, batch[0], False).outputs
        if all(x.ndim and len(x) > 1 and np.allclose(x, x[0], 1e-6, 0) for x in outputs):
            return (
                f"{tried} The model gives the same output for every example of a batch.",
                "Check that the examples still differ after the preprocessing, and after each "
                "layer. A vocabulary that was adapted to the wrong text makes them all alike.",
            )
        start = replace(self._start(), factor=factor)
        loss = self._mean_loss(self._train(start, batch, _STEPS_ON_ONE_BATCH), batch)
        before = baseline.skill(self._real[0].loss)
        if baseline.room > 0 and baseline.skill(loss) > max(before, 0) + _LITTLE_SKILL:
            return (
                f"{tried} It begins to learn one batch by heart, down to a loss of {loss:.3g}.",
                "So the inputs may say nothing about the labels. Check that both are shuffled in "
                "the same way, and that the preprocessing keeps what matters.",
            )
        return (
            f"{tried} Even on one batch alone, {_STEPS_ON_ONE_BATCH} steps gain next to nothing.",
            "Make it fit one batch first: try relu with the default initializer, Adam, fewer "
            "layers, less regularization, a cross-entropy for classes, and a mask for padded "
            "sequences. Then check the labels.",
        )


def has_large_labels(probe: LossProbe) -> bool:
    """Return whether an output's labels are quantities, most of which are far from 1."""
    is_quantity = probe.targets is not None and not probe.has_class_numbers
    return is_quantity and bool(np.nanmedian(np.abs(probe.labels)) > _LARGE_LABEL)


def _is_far_better(skill: float, before: float) -> bool:
    return skill > max(before + _FAR_BETTER, _LITTLE_SKILL)
