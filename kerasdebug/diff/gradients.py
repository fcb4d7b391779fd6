"""The arithmetic of judging a layer's gradients, and the words for its faults."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.diff.judging import limits
from kerasdebug.diff.judging.causes import TO_FLOAT32, Judgement, RowType, as_number, as_share
from kerasdebug.diff.judging.limits import NumberFormat
from kerasdebug.diff.measure import Measurement, relative_error
from kerasdebug.diff.rounding import rounded
from kerasdebug.text import count

# A jitter that moves a gradient this many times more than the others has flipped a decision.
_FLIP = 16.0


def rms_of(values: Array) -> float:
    """Of the finite values, with the others as zeros."""
    with np.errstate(all="ignore"):
        squares = np.square(values, dtype=np.float64)
    return math.sqrt(np.sum(squares, where=np.isfinite(squares)) / max(values.size, 1))


def largest_of(arrays: Iterable[Array]) -> float:
    """The largest magnitude, or NaN if a value is NaN."""
    ends = [end for values in arrays if values.size for end in (values.max(), -values.min())]
    return float(np.max(ends, initial=0))


def typical_noise(changes: Sequence[float]) -> float:
    """The rms over several jitters' changes, without any that stands far above the rest."""
    middle = sorted(changes)[(len(changes) - 1) // 2]
    kept = [change for change in changes if change <= _FLIP * middle or not middle]
    return math.sqrt(sum(change**2 for change in kept) / len(kept))


def with_noise(
    measured: Measurement, fmt: NumberFormat, noise: float, flips: float = 0.0
) -> Measurement:
    """Widen the allowance by `noise`, and by `flips`, which is the noise of flipped decisions.

    Flips are scattered, so in a large tensor they hardly excuse a wrong scale.
    """
    rms = measured.reference_rms
    before = fmt.step * rms + fmt.floor
    coherent = min(1.0, max(flips / rms if rms else 1.0, 16 / math.sqrt(measured.size or 1)))
    wider, scale_wider = (1 + max(noise, flips * part) / before for part in (1.0, coherent))
    return replace(
        measured,
        limit=measured.limit * wider,
        rms_ratio=measured.rms_ratio / wider,
        scale_ratio=measured.scale_ratio / scale_wider,
    )


def as_a_sum(measured: Measurement, terms: int, true_rms: float) -> Measurement:
    """Correct what noise allows a weight's gradient in 16 bits.

    One that is zero in theory does no harm, however it is added up. But the noise of a long sum
    would excuse the very loss of digits that it measures. `true_rms` is its size before any
    output gradient was zeroed.
    """
    if 0 < measured.limit * measured.reference_rms >= min(true_rms, measured.reference_rms):
        return replace(measured, rms_ratio=min(measured.rms_ratio, 1.0), scale_ratio=0.0)
    if terms >= limits.LONG_SUM and measured.limit > limits.MAX_ROUNDING_SHIFT:
        limit = limits.MAX_ROUNDING_SHIFT
        return replace(measured, limit=limit, rms_ratio=measured.error / limit)
    return measured


def undecided(reference: Array, target: Array, fmt: NumberFormat) -> Array | None:
    """Where the sides' outputs leave a layer's slope open, or None if that is nowhere.

    Those are the outputs that differ in sign or in having reached a cap, and in 16 bits those of
    a bounded function that are nearly saturated.
    """
    if reference.shape != target.shape or not reference.size:
        return None
    with np.errstate(invalid="ignore"):
        places = np.asarray(((reference > 0) != (target > 0)) | ((reference < 0) != (target < 0)))
        low, high = reference.min(), reference.max()
        for cap in {float(low), float(high)} - {0.0}:
            if cap.is_integer():
                places |= (reference == cap) != (target == cap)
        if fmt.is_half and low >= -1 and high <= 1:
            places |= np.abs(reference) > limits.SATURATED
    return places if places.any() else None


def is_lost(gradient: Array, dtype: str | None) -> bool:
    """Whether a gradient is too small or too large for a dtype."""
    if dtype != "float16":
        return False
    return relative_error(gradient, rounded(gradient, [dtype])) > limits.MAX_ROUNDING_SHIFT


def thinned(gradient: Array) -> Array:
    """Zero in all but a few places, so that a sum over it is short."""
    kept = np.flatnonzero(gradient)
    kept = np.random.default_rng(0).choice(kept, min(len(kept), limits.SPARSE_PLACES), False)
    result = np.zeros(gradient.shape, gradient.dtype)
    result.flat[kept] = gradient.flat[kept]
    return result


def untied(values: Array, seed: int) -> Array:
    """Move each float a little, so that no two are equal and none is at a kink."""
    if values.dtype.kind != "f":
        return values
    noise = np.random.default_rng(seed).standard_normal(values.shape)
    return np.asarray(values + 2.0**-6 * (rms_of(values) or 1.0) * noise, values.dtype)


@dataclass(frozen=True)
class Trials:
    """Which changes make a faulty gradient agree with the reference."""

    in_float32: bool = False
    with_short_sums: bool = False
    without_ties: bool = False


@dataclass(frozen=True)
class GradientEvidence:
    """What is known of a gradient that differs.

    Attributes:
        row_type: What the advice can be applied to.
        subject: Names the gradient, as in "its kernel's gradient".
        number_format: The coarser side's.
        measured: The difference.
        trials: What makes it go away.
        target_rms: The size of the target's gradient.
        largest: The largest finite element of the reference's.
        terms: Output gradients for each of its elements.
        nonfinite_counts: Elements that are not finite: the reference's, the target's.
        known_difference: How the two sides' layers are known to differ.
    """

    row_type: RowType
    subject: str
    number_format: NumberFormat
    measured: Measurement
    trials: Trials
    target_rms: float
    largest: float
    terms: int
    nonfinite_counts: tuple[int, int]
    known_difference: str | None


def judge_gradient(evidence: GradientEvidence) -> Judgement:
    """Name the fault."""
    measured, fmt, subject = evidence.measured, evidence.number_format, evidence.subject
    to_float32 = TO_FLOAT32[evidence.row_type]
    next_step = evidence.known_difference or "compare each side with a finite difference"
    is_tie = evidence.trials.without_ties and not evidence.known_difference
    if is_tie:
        next_step = "look for inputs that are exactly equal or zero, such as padding"
    if measured.nonfinite:
        places = count(measured.nonfinite, "place")
        if not evidence.trials.in_float32:
            ours, theirs = evidence.nonfinite_counts
            cause = (
                f"NaN or Inf differ in {places} of {subject} (the reference has {ours:,} and the "
                f"target {theirs:,}); {next_step}."
            )
            return Judgement("nonfinite", "gives NaN or Inf in its gradient", cause)
        if evidence.largest > fmt.largest:
            cause = (
                f"{subject} reaches {as_number(evidence.largest)}, past {fmt.name}'s "
                f"{as_number(fmt.largest)}; lower the loss scale, or {to_float32}."
            )
            return Judgement("nonfinite", f"has a gradient that overflows in {fmt.name}", cause)
        cause = (
            f"{subject} is NaN or Inf in {places} in {fmt.name}, though its values would fit, and "
            f"agrees in float32; {to_float32}."
        )
        return Judgement("nonfinite", f"gives NaN or Inf in its gradient in {fmt.name}", cause)

    differs = f"{subject} {_difference(measured, evidence.target_rms)}"
    if evidence.trials.in_float32:
        symptom = f"loses its gradient's precision in {fmt.name}"
        why = "and agrees in float32"
        if evidence.trials.with_short_sums:
            why = f"which is too coarse for a sum of {evidence.terms:,} terms"
        return Judgement("precision", symptom, f"{differs} in {fmt.name}, {why}; {to_float32}.")
    if is_tie:
        where = "only at ties or kinks, where each side picks another slope"
        cause = f"{differs}, but {where}; {next_step}."
        return Judgement("wrong", "has another gradient at ties or kinks", cause)
    also = ", in float32 too" if fmt.is_half else ""
    cause = f"{differs}, from the same inputs and output gradient{also}; {next_step}."
    return Judgement("wrong", "has another gradient", cause)


def underflow(rms: float, scale: float) -> Judgement:
    advice = "wrap the optimizer in LossScaleOptimizer, or use mixed_bfloat16"
    if scale > 1:
        advice = f"a loss scale of {as_number(scale)} is not enough, so use mixed_bfloat16"
    cause = f"its gradients, of size {as_number(rms)}, are too small for float16; {advice}."
    return Judgement("precision", "has gradients that underflow in float16", cause)


def _difference(measured: Measurement, target_rms: float) -> str:
    if not measured.reference_rms:
        return "is zero on the reference alone"
    factor = target_rms / measured.reference_rms
    if not factor:
        return "is zero on the target"
    if abs(factor - 1) > 0.95 * measured.error > 0.01:
        return f"is {factor:.3g} times the reference's"
    return f"differs by {as_share(measured.error)}"
