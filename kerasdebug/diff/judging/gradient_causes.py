"""Names the fault of a gradient that has no excuse, by trying what makes it go away."""

import contextlib
from dataclasses import dataclass

import numpy as np

from kerasdebug.arrays import Array
from kerasdebug.diff.judging.causes import (
    UNTRIED_IN_FLOAT32,
    nonfinite_counts,
    sentence,
    taken_by_one_side,
    to_float32,
)
from kerasdebug.diff.judging.gradient_evidence import GradientEvidence
from kerasdebug.diff.judging.limits import SHORT_SUM_TERMS
from kerasdebug.diff.judging.outcomes import Judgement
from kerasdebug.diff.judging.questions import RerunFailed, Variation
from kerasdebug.diff.measure import Measurement, largest_finite, rms_of
from kerasdebug.text import as_number, as_share, count


@dataclass
class Trials:
    """Whether each change makes a faulty gradient agree. None where it could not be tried."""

    in_float32: bool | None = None
    with_short_sums: bool | None = None
    without_ties: bool | None = None


def run_trials(evidence: GradientEvidence) -> Trials:
    """Return what is learnt by running the row alone on both sides, with one change at a time."""
    row, key, trials = evidence.row, evidence.look.worst, Trials()
    fmt, is_narrow = row.number_format, row.number_format.is_narrow
    with contextlib.suppress(RerunFailed):  # The fault stands, with what was learnt until then.
        wide = row.format_in_float32() if is_narrow else fmt
        if is_narrow:
            trials.in_float32 = not (
                wide and evidence.trial(Variation(is_float32=True), wide).failed
            )
        if trials.in_float32 and row.weight_name(key):
            few = {each: _thinned(gradient) for each, gradient in evidence.upstream.items()}
            look = evidence.trial(Variation(is_rounded=True), fmt, few)
            trials.with_short_sums = key not in look.failed
        if wide and not trials.in_float32:
            untied = evidence.trial(Variation(is_float32=is_narrow, is_untied=True), wide)
            # Running alone must not be what cures it.
            trials.without_ties = not untied.failed and bool(
                is_narrow or evidence.trial(Variation(), wide).failed
            )
    return trials


def explain(evidence: GradientEvidence, trials: Trials) -> Judgement:
    """Return the fault of a row whose gradient failed its second look."""
    row, key = evidence.row, evidence.look.worst
    measured, pair, fmt = evidence.look.measured[key], evidence.look.pair(key), row.number_format
    subject = f"its {row.weight_name(key) or 'input'}'s gradient"
    if sublayer := row.sublayer_name(key):
        subject = f"the gradient that it hands to {sublayer}"
    if not row.forward.is_in_model:
        subject = "its gradient"
    for shortcut in row.forward.shortcuts():
        if found := taken_by_one_side(row.forward, shortcut, trials.in_float32):
            return found
    advice, known = to_float32(row.forward), row.forward.known_difference()
    next_step = known
    if is_tie := trials.without_ties and not known:
        next_step = "look for inputs that are exactly equal or zero, such as padding"
    if measured.nonfinite:
        places = count(measured.nonfinite, "place")
        if not trials.in_float32:
            where = f"{places} of {subject} ({nonfinite_counts(pair)})"
            cause = sentence(f"NaN or Inf differ in {where}", next_step)
            return Judgement("nonfinite", "gives NaN or Inf in its gradient", cause)
        if (largest := largest_finite([pair.reference])) > fmt.largest:
            cause = (
                f"{subject} reaches {as_number(largest)}, past {fmt.name}'s "
                f"{as_number(fmt.largest)}; lower the loss scale, or {advice}."
            )
            return Judgement("nonfinite", f"has a gradient that overflows in {fmt.name}", cause)
        cause = (
            f"{subject} is NaN or Inf in {places} in {fmt.name}, though its values would fit, and "
            f"agrees in float32; {advice}."
        )
        return Judgement("nonfinite", f"gives NaN or Inf in its gradient in {fmt.name}", cause)

    differs = f"{subject} {_difference(measured, rms_of(pair.target))}"
    is_untried = row.is_recorded and fmt.is_narrow and trials.in_float32 is None and not known
    if trials.in_float32 or is_untried:
        symptom = f"loses its gradient's precision in {fmt.name}"
        why = UNTRIED_IN_FLOAT32 if is_untried else "and agrees in float32"
        if trials.with_short_sums:
            why = f"which is too coarse for a sum of {evidence.terms(key):,} terms"
        return Judgement("precision", symptom, f"{differs} in {fmt.name}, {why}; {advice}.")
    if is_tie:
        where = "only at ties or kinks, where each side picks a different slope"
        cause = f"{differs}, but {where}; {next_step}."
        return Judgement("wrong", "has a different gradient at ties or kinks", cause)
    also = ", in float32 too" if trials.in_float32 is False else ""
    cause = sentence(f"{differs}, from the same inputs and output gradient{also}", next_step)
    return Judgement("wrong", "has a different gradient", cause)


def underflow(rms: float, scale: float) -> Judgement:
    """Return the fault of gradients of this size, which vanish in float16 at this loss scale."""
    advice = "wrap the optimizer in LossScaleOptimizer, or use mixed_bfloat16"
    if scale > 1:
        advice = f"a loss scale of {as_number(scale)} is not enough, so use mixed_bfloat16"
    cause = f"its gradients, of size {as_number(rms)}, are too small for float16; {advice}."
    return Judgement("precision", "has gradients that underflow in float16", cause)


def _thinned(gradient: Array) -> Array:
    """Zero in all but a few places, so that a sum over it is short."""
    kept = np.flatnonzero(gradient)
    kept = np.random.default_rng(0).choice(kept, min(len(kept), SHORT_SUM_TERMS), False)
    result = np.zeros(gradient.shape, gradient.dtype)
    result.flat[kept] = gradient.flat[kept]
    return result


def _difference(measured: Measurement, target_rms: float) -> str:
    if not measured.reference_rms:
        return "is zero on the reference alone"
    factor = target_rms / measured.reference_rms
    if not factor:
        return "is zero on the target"
    # Only for the wording: a factor says more, where it accounts for nearly all of the error.
    if abs(factor - 1) > 0.95 * measured.error > 0.01:
        return f"is {factor:.3g} times the reference's"
    return f"differs by {as_share(measured.error)}"
