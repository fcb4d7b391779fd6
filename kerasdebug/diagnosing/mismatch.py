"""`output_mismatch`: the last activation, the loss and the labels don't fit together.

Each test goes by values and behaviour, so it holds for layers and losses that users wrote.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.capture.calls import Call, Trace
from kerasdebug.capture.subject import is_keras_code
from kerasdebug.diagnosing.loss_probe import LossProbe
from kerasdebug.diagnosing.runner import Batch, ModelRunner, Prediction, Weights
from kerasdebug.stats.findings import Finding

KIND = "output_mismatch"
_SLACK = 0.01  # How far 16 bits may round a probability, or a sum of them.
_MANY = 0.2
_NOISE = 3.0  # Added to the last weights, it takes the outputs to the ends of their range.


@dataclass
class Suspect:
    """One output of the model.

    Attributes:
        name: That of the layer which computes it.
        probe: Its loss and its labels.
        with_other_weights: Returns what it is for two sets of random weights in its last layer.
        is_all_of_the_loss: Whether only the compiled loss of this one output trains the model.
        uses_hidden_logits: Whether the loss finds the logits behind it, as TensorFlow's do.
        stock_loss: The model's one loss, if it has only one and that is Keras's own.
    """

    name: str
    probe: LossProbe
    with_other_weights: Callable[[], list[Array]]
    is_all_of_the_loss: bool
    uses_hidden_logits: Callable[[], bool]
    stock_loss: Any

    @functools.cached_property
    def reach(self) -> Array:
        """Its values under the real weights and under the random ones, on a new first axis."""
        return np.asarray(np.nan_to_num([self.probe.outputs, *self.with_other_weights()]))

    @property
    def sums_to_one(self) -> bool:
        real = self.probe.outputs
        is_wide = real.ndim > 1 and real.shape[-1] > 1
        return is_wide and real.min() >= 0 and np.allclose(real.sum(axis=-1), 1, atol=_SLACK)


Texts = tuple[str, str] | None  # The evidence and the advice, if the test finds something.


def constant_outputs(output: Suspect) -> Texts:
    """No weights can make the outputs vary."""
    first = output.probe.outputs.flat[0]
    if (output.probe.outputs != first).any() or (output.reach != first).any():
        return None
    if not np.ptp(output.probe.labels.astype(float)) and not output.is_all_of_the_loss:
        return None  # It may be a placeholder that no loss uses.
    return (
        f"{output.name} gives {first:.3g} for every example, whatever the weights are.",
        "A softmax over one unit always gives 1. Use a sigmoid for two classes, one unit for each "
        "class under a softmax, or no activation for a regression.",
    )


def ignored_outputs(output: Suspect) -> Texts:
    """The loss doesn't depend on the outputs."""
    probe = output.probe
    if not output.is_all_of_the_loss or probe.targets is None or probe.has_sample_weights:
        return None
    has_differing_labels = np.ptp(probe.labels.astype(float)) > 0
    tried = (probe.usual, probe.outputs, 10 * probe.usual - 5)
    if not has_differing_labels or any((probe.gradient(x) != 0).any() for x in tried):
        return None
    return (
        f"The loss has no gradient at the outputs of {output.name}, whatever they are.",
        "A categorical loss needs one unit for each class, so use binary_crossentropy for a single "
        "unit. In a loss of your own, look for an argmax, a rounding, a cast to integers, or a "
        "mask that leaves out all of these labels.",
    )


def unpaired_labels(output: Suspect) -> Texts:
    """The loss uses the labels, but not the example that each belongs to."""
    probe, labels = output.probe, output.probe.labels
    if probe.targets is None or probe.has_class_numbers or probe.has_sample_weights:
        return None
    shuffled = labels[np.random.default_rng(0).permutation(len(labels))]
    if len(labels) < 4 or (shuffled == labels).all():
        return None
    right = probe.loss(probe.targets)
    by_order = abs(probe.loss(probe.targets, shuffled) - right)
    if not by_order <= 1e-5 * abs(right):
        return None
    alike = (np.broadcast_to(labels[at], labels.shape) for at in (labels.argmax(0).flat[0], 0, -1))
    if not any(abs(probe.loss(probe.targets, x) - right) > 1e-3 * abs(right) > 0 for x in alike):
        return None
    return (
        "The loss stays the same when the labels are shuffled among the examples. The labels "
        f"have the shape {labels.shape}, and the outputs of {output.name} {probe.outputs.shape}.",
        "Such shapes broadcast, so that each output is compared with every label. Give both the "
        "same shape, and reduce over the batch only after comparing them.",
    )


def missing_classes(output: Suspect) -> Texts:
    """A label under a sparse loss is not the number of a unit."""
    probe, loss = output.probe, output.stock_loss
    name = getattr(loss, "__name__", type(loss).__name__).lower().replace("_", "")
    ignored = loss.get_config().get("ignore_class") if hasattr(loss, "get_config") else None
    if not name.startswith("sparse") or probe.has_sample_weights:
        return None
    labels, units = probe.labels[probe.labels != ignored], probe.outputs.shape[-1]
    if not labels.size or not np.isfinite(labels).all():
        return None
    if (labels % 1).any():
        return (
            f"The loss takes the labels for class numbers, but they are fractions from "
            f"{labels.min():.3g} to {labels.max():.3g}.",
            "Give it whole numbers, and check that the labels were not scaled with the inputs.",
        )
    if 0 <= labels.min() <= labels.max() < units:
        return None
    return (
        f"The labels go from {labels.min():.0f} to {labels.max():.0f}, but {output.name} has units "
        f"for the classes 0 to {units - 1}.",
        "Number the classes from 0, give it a unit for each, or pass ignore_class= to the loss.",
    )


def not_probabilities(output: Suspect) -> Texts:
    """The loss takes a logarithm of outputs that leave its domain."""
    if output.sums_to_one or (domain := output.probe.domain) is None:
        return None
    reach = output.reach.reshape(len(output.reach), -1, len(domain.columns))[..., domain.columns]
    is_outside = (reach < -_SLACK) | ((reach > 1 + _SLACK) & domain.ends_at_one)
    is_cut_off = domain.fails_at_zero and np.mean(reach == 0) > _MANY and reach.max() > 1 + _SLACK
    if not (is_outside.any() or is_cut_off):
        return None
    real = output.probe.outputs
    evidence = (
        f"The loss expects probabilities or rates from {output.name}, and has no usable gradient "
        "outside their range. But the outputs go from "
        f"{real.min():.3g} to {real.max():.3g}"
    )
    if not is_outside[0].any() and not (is_cut_off and real.min() == 0):
        evidence += f", and from {reach.min():.3g} to {reach.max():.3g} with other weights"
    return f"{evidence}.", (
        "End the model with a softmax or a sigmoid, or with no activation and pass "
        "from_logits=True to the loss. If it predicts a rate or a variance, end it with a softplus."
    )


def not_logits(output: Suspect) -> Texts:
    """The loss takes probabilities for logits, so it can never fall far."""
    probe, targets = output.probe, output.probe.targets
    if targets is None or probe.outputs.min() < 0 or not probe.takes_logits:
        return None
    targets = np.clip(targets, 0, 1)
    free = min(probe.loss(size * (2 * targets - 1)) for size in (1, 2, 3, 5, 10))
    held = probe.loss(targets)
    if not held - free > 0.3 * (probe.loss(np.full_like(targets, 0.5)) - free) > 0:
        return None
    if output.reach.min() < 0 or output.reach.max() > 1 + _SLACK or output.uses_hidden_logits():
        return None
    return (
        f"The loss takes the outputs of {output.name} for logits, but they stay between 0 and 1. "
        f"Even perfect ones would leave a loss of {held:.3g}, where logits reach {free:.2g}.",
        "Take the last activation off, or pass from_logits=False to the loss.",
    )


def labels_past_one(output: Suspect) -> Texts:
    """A cross-entropy has no minimum for labels that are no probabilities."""
    probe, targets = output.probe, output.probe.targets
    if targets is None or not ((targets < -_SLACK) | (targets > 1 + _SLACK)).any():
        return None
    if probe.takes_logits:
        signs = np.sign(np.clip(targets, 0, 1) - 0.5)
        is_endless = probe.loss(40 * signs) < 1.5 * probe.loss(20 * signs) < 0
    else:
        is_binary = probe.domain is not None and probe.domain.ends_at_one
        is_endless = is_binary and probe.loss(np.clip(targets, 0, 1)) < 0
    if not is_endless:
        return None
    return (
        f"The loss takes the labels for probabilities, but they go from {np.nanmin(targets):.3g} "
        f"to {np.nanmax(targets):.3g}. So it falls below 0 as the outputs of {output.name} grow.",
        "Give it labels from 0 to 1. Class numbers need a sparse categorical loss and a unit for "
        "each class, and quantities a loss such as mse.",
    )


def several_true_classes(output: Suspect) -> Texts:
    """The outputs or the loss allow one class for each example, and the labels have several."""
    probe, targets = output.probe, output.probe.targets
    if targets is None or targets.ndim < 2 or targets.min() < 0 or targets.max() > 1:
        return None
    shares = [np.mean(targets.sum(axis=axis) > 1.5) for axis in range(1, targets.ndim)]
    if not min(shares) > _MANY:
        return None
    if output.sums_to_one:
        cause = f"the outputs of {output.name} add up to 1"
    elif probe.is_cross_entropy:
        # A categorical loss sees only how the outputs of one example compare with each other.
        moved = probe.usual + 1 if probe.takes_logits else probe.usual / 2
        if not np.isclose(probe.loss(moved), probe.loss(probe.usual), rtol=1e-4):
            return None
        cause = f"the loss makes the outputs of {output.name} compete for one"
    else:
        return None
    return (
        f"The labels of {shares[-1]:.0%} of the examples add up to more than 1, but {cause}.",
        "For several true labels, use a sigmoid and binary_crossentropy. For quantities, use no "
        "activation and a loss such as mse.",
    )


def one_label_for_all_units(output: Suspect) -> Texts:
    """One label for each example is broadcast over several outputs."""
    probe, labels = output.probe, output.probe.labels
    if not labels.size == len(probe.outputs) < probe.outputs.size or output.stock_loss is None:
        return None
    spread = labels.astype(np.float32).reshape(-1, *[1] * (probe.outputs.ndim - 1))
    if not np.ptp(spread) or np.abs(probe.gradient(spread)).max() > 0:
        return None
    if probe.is_cross_entropy or not probe.loss(spread) < 1e-3 * probe.loss(spread + 1):
        return None
    return (
        f"The loss compares each example's one label with all {probe.outputs[0].size:,} of its "
        f"outputs: the labels have the shape {labels.shape}, and {output.name} gives "
        f"{probe.outputs.shape}.",
        "For class numbers use sparse_categorical_crossentropy. For a quantity, end the model with "
        "one unit, after flattening or pooling.",
    )


# The first that finds something is told. Those that would be fooled by another's fault come later.
TESTS = (
    constant_outputs,
    missing_classes,
    ignored_outputs,
    not_probabilities,
    labels_past_one,
    not_logits,
    several_true_classes,
    unpaired_labels,
    one_label_for_all_units,
)
# `unreachable_labels` tells of labels outside an activation's range.
TESTS_BUT_FOR_RANGE = [x for x in TESTS if x not in (labels_past_one, one_label_for_all_units)]
TESTS_WITHOUT_THE_LOSS = (missing_classes,)


def find_mismatch(
    runner: ModelRunner,
    weights: Weights,
    batch: Batch,
    real: Prediction,
    step: int,
    tests: Sequence[Callable[[Suspect], Texts]],
) -> Finding | None:
    """Return the first mismatch of any output, given what the model gives in training mode."""
    model, losses = runner.model, runner.losses
    is_stock = is_keras_code(model.compute_loss)
    adds_loss = any(call.slots("loss") for call in real.calls.values())

    def with_other_weights(position: int) -> list[Array]:
        last = _last_weights(real.calls, real.maker(position)) or model.trainable_weights
        others = (_with_noise(runner, weights, last, seed) for seed in (0, 1))
        return [runner.predict(other, batch, True).outputs[position] for other in others]

    def suspect(probe: LossProbe) -> Suspect:
        return Suspect(
            real.maker(probe.position) or model.name,
            probe,
            functools.partial(with_other_weights, probe.position),
            is_stock and len(real.outputs) == 1 and not adds_loss,
            lambda: not np.isclose(probe.loss(probe.outputs), real.loss, rtol=1e-3),
            losses[0] if is_stock and len(losses) == 1 and is_keras_code(losses[0]) else None,
        )

    for output in map(suspect, LossProbe.all_of(runner, weights, batch, real)):
        if np.isfinite(output.probe.outputs).all():  # The search for a NaN has the better answer.
            for texts in filter(None, (test(output) for test in tests)):
                return Finding(KIND, output.name, step, *texts)
    return None


def with_earlier_mismatch(finding: Finding, earlier: Sequence[Finding]) -> Finding:
    """Return a finding about a NaN that training made, with the mismatch that came before it."""
    mismatch = next((x for x in earlier if x.kind == KIND), None)
    if mismatch is None or finding.kind not in ("nan", "nan_loss", "nan_gradient", "nan_update"):
        return finding
    evidence = (
        f"{finding.evidence} It follows the mismatch at {mismatch.layer}: {mismatch.evidence}"
    )
    return replace(finding, evidence=evidence, advice=mismatch.advice)


def _last_weights(calls: Mapping[str, Call], row: str) -> list[Any]:
    """Return the trainable weights of a row, or else those of the nearest rows that feed it."""
    origin, pending = Trace(calls, {}).origin, {row}
    found: list[Any] = []
    for name, call in reversed([*calls.items()]):
        if name in pending:
            found += (own := getattr(call.operation, "trainable_weights", []))
            pending |= set() if own else {origin(slot).row for slot in call.slots("in")}
    return found


def _with_noise(runner: ModelRunner, weights: Weights, moved: Sequence[Any], seed: int) -> Weights:
    """Return the weights, with some of them moved far at random."""
    random, changed = np.random.default_rng(seed), dict(weights)
    for variable in moved:
        noise = _NOISE * random.standard_normal(tuple(variable.shape), np.float32)
        changed[id(variable)] = weights[id(variable)] + keras.ops.cast(noise, variable.dtype)
    return changed
